//! The checked all-reduce.

use std::ffi::c_int;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use symfuse_kernels::Element;
use symfuse_kernels::entries::{AllReduceArgs, find_all_reduce};

use crate::error::require;
use crate::rank::Rank;
use crate::{
    Backend, Communicator, DeviceCommunicator, Error, Function, Grid, READY_MADE_PTX, Requirements, Result, SymView,
    SymViewMut, nccl,
};

/// Between GPUs the links limit the rate, and this many blocks fill them.
const BLOCKS_FOR_LINKS: u32 = 32;
/// More blocks only slow the CPU back end down.
const BLOCKS_FOR_CPU: u32 = 2;

/// How an all-reduce combines the ranks' values. `symfuse_kernels` says what each does with NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    #[default]
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The smallest value.
    Min,
    /// The largest value.
    Max,
}

/// Which kernel does an all-reduce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Loads and stores to the peers. Ranks are folded in order, so the bits never depend on the
    /// size, the grid or the rank.
    #[default]
    Lsa,
    /// The NVLink switch adds and copies. It only sums, in no stated order.
    Multimem,
    /// `ncclAllReduce` on the same buffers, with NCCL's rounding, grid and lack of a timeout. It
    /// may wait on the host, so each rank needs a thread of its own.
    Nccl,
}

/// The settings of an [`AllReduce`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AllReduceOptions {
    op: ReduceOp,
    algorithm: Algorithm,
    blocks: Option<u32>,
    threads: u32,
}

impl AllReduceOptions {
    /// An LSA sum, on as many blocks of 512 threads as each call's size can use.
    pub fn new() -> Self {
        Self { op: ReduceOp::Sum, algorithm: Algorithm::Lsa, blocks: None, threads: 512 }
    }

    /// The operator.
    pub fn op(self, op: ReduceOp) -> Self {
        Self { op, ..self }
    }

    /// The kernel.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Launches this many blocks on each rank, whatever the size.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// The threads per block, from 1 to 1024. Above 512 there are too few registers for full speed.
    pub fn block_threads(self, threads: u32) -> Self {
        Self { threads, ..self }
    }
}

impl Default for AllReduceOptions {
    fn default() -> Self {
        Self::new()
    }
}

enum Engine {
    Kernel { function: Function<AllReduceArgs>, dev_comm: Box<DeviceCommunicator>, max_blocks: u32 },
    Nccl { data_type: c_int, op: c_int },
}

/// An all-reduce of `T`s that is ready to run on one rank.
///
/// All ranks run it in the same order, on the same parts of the same buffers. Calls only enqueue,
/// and can be [captured](Communicator::capture).
pub struct AllReduce<T> {
    engine: Engine,
    options: AllReduceOptions,
    rank: Arc<Rank>,
    element: PhantomData<T>,
}

impl<T: Element> AllReduce<T> {
    /// Loads the kernel and creates its barriers. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If the algorithm cannot do this type and operator here, the blocks cannot be resident
    /// together, or the ranks' options differ.
    pub fn new(comm: &Communicator, options: &AllReduceOptions) -> Result<Self> {
        const CALL: &str = "AllReduce::new";
        let rank = &comm.rank;
        let element = T::NAME.bytes().fold(0, |code, byte| code << 8 | u64::from(byte));
        rank.begin_set_up(CALL, "the element type's code", Ok(element))?;
        rank.agree(CALL, "the operator's code", Ok(options.op as u64))?;
        rank.agree(CALL, "the algorithm's code", Ok(options.algorithm as u64))?;
        rank.agree(CALL, "the number of blocks", Ok(options.blocks.unwrap_or(0).into()))?;
        rank.agree(CALL, "the number of threads per block", Ok(options.threads.into()))?;
        let engine = match options.algorithm {
            Algorithm::Nccl => nccl_engine(rank, T::NAME, options.op),
            Algorithm::Lsa | Algorithm::Multimem => kernel_engine(comm, T::NAME, options),
        };
        Ok(Self {
            engine: rank.all_succeed(CALL, engine)?,
            options: *options,
            rank: rank.clone(),
            element: PhantomData,
        })
    }

    /// Enqueues the reduction of all ranks' `send` into all ranks' `recv`.
    ///
    /// # Errors
    ///
    /// Nothing is launched if the lengths differ, a buffer is another rank's, or an earlier kernel has failed.
    pub fn run<'a>(&mut self, send: impl Into<SymView<'a, T>>, recv: impl Into<SymViewMut<'a, T>>) -> Result<()> {
        self.enqueue(send.into(), recv.into().0)
    }

    /// Enqueues the reduction of all ranks' `data` into itself.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    pub fn run_in_place<'a>(&mut self, data: impl Into<SymViewMut<'a, T>>) -> Result<()> {
        let data = data.into().0;
        self.enqueue(data, data)
    }

    fn enqueue(&self, send: SymView<'_, T>, recv: SymView<'_, T>) -> Result<()> {
        let count = send.len();
        require!(recv.len() == count, "`send` has {count} elements and `recv` has {}; they must match", recv.len());
        send.belongs_to(&self.rank, "`send`")?;
        recv.belongs_to(&self.rank, "`recv`")?;
        match &self.engine {
            Engine::Kernel { function, dev_comm, max_blocks } => {
                let grid = Grid::new(self.blocks_for(count, *max_blocks), self.options.threads);
                let [send, recv] = [send, recv].map(|view| bytemuck::must_cast(view.sym_ptr()));
                // SAFETY: the borrows make the views the same or disjoint, and the grid depends only
                // on what all ranks share. Buffers are released only after their kernels.
                unsafe { function.launch(dev_comm, grid, (send, recv, count as u64)) }
            }
            // SAFETY: the same holds.
            &Engine::Nccl { data_type, op } => unsafe {
                self.rank.check_health()?;
                self.rank.gpu("NCCL")?.nccl_all_reduce([send.address(), recv.address()], count, data_type, op)
            },
        }
    }

    /// Unless the caller chose, enough blocks to give each thread one pack.
    fn blocks_for(&self, count: usize, max_blocks: u32) -> u32 {
        let bytes_per_block = 16 * self.options.threads as usize * self.rank.properties.size as usize;
        let useful = (count * size_of::<T>()).div_ceil(bytes_per_block).clamp(1, max_blocks as usize);
        self.options.blocks.unwrap_or(useful as u32)
    }
}

fn nccl_engine(rank: &Rank, element: &str, op: ReduceOp) -> Result<Engine> {
    rank.gpu("`ncclAllReduce`")?;
    let missing = || Error::Unsupported(format!("`ncclAllReduce` has no {element}; use the LSA algorithm"));
    let op = match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
    };
    Ok(Engine::Nccl { data_type: nccl::sys::data_type(element).ok_or_else(missing)?, op })
}

fn kernel_engine(comm: &Communicator, element: &str, options: &AllReduceOptions) -> Result<Engine> {
    let (properties, threads) = (comm.properties(), options.threads);
    let multimem = options.algorithm == Algorithm::Multimem;
    Grid::new(options.blocks.unwrap_or(1), threads).totals()?;
    comm.rank.require_device_api()?;
    if multimem && !properties.multimem {
        return Err(Error::NoMultimem);
    }
    if properties.lsa_size != properties.size {
        return Err(Error::Unsupported(format!(
            "only {} of the {} ranks can reach each other's memory; use `Algorithm::Nccl`",
            properties.lsa_size, properties.size,
        )));
    }

    // Wrapping sums and products have the same bits whatever the sign, so they share kernels.
    let unsigned = element.replace('i', "u");
    let (family, entry_type) = match options.op {
        ReduceOp::Sum => (if multimem { "multimem" } else { "sum" }, &*unsigned),
        _ if multimem => return Err(Error::Unsupported("the switch only sums; use the LSA algorithm".to_owned())),
        ReduceOp::Product => ("product", &*unsigned),
        ReduceOp::Min => ("min", element),
        ReduceOp::Max => ("max", element),
    };
    let kernel = find_all_reduce(&format!("symfuse_all_reduce_{family}_{entry_type}"))
        .ok_or_else(|| Error::Unsupported(format!("the switch cannot add {element}; use the LSA algorithm")))?;
    let function =
        comm.load_for(kernel, READY_MADE_PTX, Some(threads).filter(|_| Some(threads) > kernel.max_threads()))?;

    let useful = match properties.backend {
        Backend::Cpu => BLOCKS_FOR_CPU,
        Backend::Gpu { ranks_on_device, .. } if ranks_on_device == properties.size => u32::MAX,
        Backend::Gpu { .. } => BLOCKS_FOR_LINKS,
    };
    // GPUs may differ, and all ranks need the same grid.
    let limits =
        comm.rank.gather("AllReduce::new", function.resident_blocks(threads).map(|fit| fit.min(useful).into()))?;
    let max_blocks = options.blocks.unwrap_or(limits.into_iter().min().unwrap_or(1).max(1) as u32);
    let dev_comm = comm.device_communicator(Requirements::new(max_blocks).multimem(multimem))?;
    function.check(&dev_comm, Grid::new(max_blocks, threads))?;
    Ok(Engine::Kernel { function, dev_comm: Box::new(dev_comm), max_blocks })
}

impl<T> fmt::Debug for AllReduce<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AllReduce").field(&self.options).finish()
    }
}
