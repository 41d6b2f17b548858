//! The checked all-reduce.

mod kernels;
mod options;
mod tuning;

use std::ffi::c_int;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use kernels::Kernels;
pub use options::{Algorithm, AllReduceOptions, ReduceOp};
use symfuse_kernels::Element;
pub use tuning::Plan;

use crate::error::require;
use crate::rank::Rank;
use crate::{Communicator, Error, Grid, Result, SymView, SymViewMut, nccl};

const CALL: &str = "AllReduce::new";

enum Engine {
    Kernels(Box<Kernels>),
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
    /// Loads the kernels and creates their barriers and mailboxes. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If the algorithm cannot do this type and operator here, the blocks cannot be resident
    /// together, or the ranks' options differ.
    pub fn new(comm: &Communicator, options: &AllReduceOptions) -> Result<Self> {
        let rank = &comm.rank;
        let element = T::NAME.bytes().fold(0, |code, byte| code << 8 | u64::from(byte));
        rank.begin_set_up(CALL, "the element type's code", Ok(element))?;
        rank.agree(CALL, "the operator's code", Ok(options.op as u64))?;
        rank.agree(CALL, "the algorithm's code", Ok(options.algorithm as u64))?;
        let grid = Grid::new(options.blocks.unwrap_or(1), options.threads.unwrap_or(1));
        rank.agree(CALL, "the number of blocks", grid.totals().map(|_| options.blocks.unwrap_or(0).into()))?;
        rank.agree(CALL, "the number of threads per block", Ok(options.threads.unwrap_or(0).into()))?;
        let engine = match options.algorithm {
            Algorithm::Nccl => nccl_engine(rank, T::NAME, options.op),
            _ => Kernels::new(comm, T::NAME, options).map(|kernels| Engine::Kernels(Box::new(kernels))),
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

    /// What a call on `count` elements launches. `None` for [`Algorithm::Nccl`], which decides for itself.
    pub fn plan(&self, count: usize) -> Option<Plan> {
        match &self.engine {
            Engine::Kernels(kernels) => Some(kernels.plan(count.saturating_mul(size_of::<T>()))),
            Engine::Nccl { .. } => None,
        }
    }

    /// The GPU memory that it holds on this rank for mailboxes: less than 64 MiB.
    pub fn scratch_bytes(&self) -> usize {
        match &self.engine {
            Engine::Kernels(kernels) => kernels.scratch_bytes(),
            Engine::Nccl { .. } => 0,
        }
    }

    fn enqueue(&self, send: SymView<'_, T>, recv: SymView<'_, T>) -> Result<()> {
        let count = send.len();
        require!(recv.len() == count, "`send` has {count} elements and `recv` has {}; they must match", recv.len());
        send.belongs_to(&self.rank, "`send`")?;
        recv.belongs_to(&self.rank, "`recv`")?;
        match &self.engine {
            // SAFETY: the borrows make the views the same or disjoint. Buffers are released only
            // after their kernels.
            Engine::Kernels(kernels) => unsafe { kernels.launch(send, recv) },
            // SAFETY: the same holds.
            &Engine::Nccl { data_type, op } => unsafe {
                self.rank.check_health()?;
                self.rank.gpu("NCCL")?.nccl_all_reduce([send.address(), recv.address()], count, data_type, op)
            },
        }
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

impl<T> fmt::Debug for AllReduce<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AllReduce").field(&self.options).finish()
    }
}
