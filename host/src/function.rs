//! Loading kernels and launching them.

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use bytemuck::{Pod, must_cast};
use cudarc::driver::CudaStream;
use symfuse_kernels::abi::{self, Signature};
use symfuse_kernels::{DevComm, Kernel};

use crate::error::require;
use crate::gpu::Stream;
use crate::rank::{Device, Rank};
use crate::{Communicator, DeviceCommunicator, Error, Grid, Ptx, Result, gpu};

/// A kernel's arguments after the [`DevComm`]: a tuple of up to twelve [`Pod`] values.
pub trait Args: Parameters + Copy + Send + Sync + 'static {}

/// Seals [`Args`].
pub trait Parameters {
    /// Lends the list of argument addresses that CUDA takes, without allocating.
    fn with_addresses<R>(&self, comm: &DevComm, launch: impl FnOnce(&mut [*mut c_void]) -> R) -> R;
}

macro_rules! tuples {
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
    () => { tuples!(@one); };
    (@one $($name:ident)*) => {
        impl<$($name: Pod + Send + Sync),*> Args for ($($name,)*) {}

        impl<$($name: Pod),*> Parameters for ($($name,)*) {
            #[allow(non_snake_case)]
            fn with_addresses<R>(&self, comm: &DevComm, launch: impl FnOnce(&mut [*mut c_void]) -> R) -> R {
                let ($($name,)*) = self;
                launch(&mut [ptr::from_ref(comm).cast_mut().cast() $(, ptr::from_ref($name).cast_mut().cast())*])
            }
        }
    };
}

tuples!(A B C D E F G H I J K L);

/// A kernel that is ready to launch on one rank. An argument of the wrong type does not compile:
///
/// ```compile_fail,E0308
/// # use symfuse_host::*;
/// # use symfuse_kernels::SymPtr;
/// # fn refused(function: Function<(SymPtr<f32>,)>, on: &DeviceCommunicator, data: SymBuffer<u8>) -> Result<()> {
/// unsafe { function.launch(on, Grid::new(1, 32), (data.sym_ptr(),)) }
/// # }
/// ```
pub struct Function<A> {
    kernel: Kernel<A>,
    max_threads: u32,
    /// `None` on the CPU back end.
    entry: Option<Arc<gpu::Entry>>,
    rank: Arc<Rank>,
}

impl Communicator {
    /// Loads `kernel`. On a GPU only its entry in `ptx` is compiled; the CPU back end ignores `ptx`.
    /// A [set-up call](crate#set-up-calls), because loading may wait for all kernels on the GPU.
    ///
    /// # Errors
    ///
    /// If `ptx` has nothing that this GPU can run, or lacks the kernel.
    pub fn load<A: Args>(&self, kernel: Kernel<A>, ptx: Ptx) -> Result<Function<A>> {
        self.rank.begin_set_up("load", "", Ok(0))?;
        let entry = self.rank.as_gpu().map(|gpu| gpu.load(ptx, kernel.name(), None)).transpose();
        Ok(Function::new(&self.rank, kernel, self.rank.all_succeed("load", entry)?, None))
    }
}

impl<A: Args> Function<A> {
    /// Loads outside a set-up call. `larger_bound` replaces the kernel's own launch bound.
    pub(crate) fn load_between_collectives(
        rank: &Arc<Rank>,
        kernel: Kernel<A>,
        ptx: Ptx,
        larger_bound: Option<u32>,
    ) -> Result<Self> {
        let entry = rank.as_gpu().map(|gpu| gpu.load_between_collectives(ptx, kernel.name(), larger_bound));
        Ok(Self::new(rank, kernel, entry.transpose()?, larger_bound))
    }

    fn new(rank: &Arc<Rank>, kernel: Kernel<A>, entry: Option<Arc<gpu::Entry>>, larger_bound: Option<u32>) -> Self {
        let declared = larger_bound.or(kernel.max_threads()).unwrap_or(1024);
        let max_threads = entry.as_ref().map_or(declared, |entry| entry.max_threads);
        Self { kernel, max_threads, entry, rank: rank.clone() }
    }

    /// Enqueues the kernel on the communicator's stream.
    ///
    /// # Errors
    ///
    /// Nothing is launched if the grid needs more barriers than `dev_comm` has, its blocks cannot
    /// be resident together with the other ranks' or are too large, or an earlier kernel has failed.
    ///
    /// # Safety
    ///
    /// The kernel's own contract holds, and what `args` point to belongs to this rank.
    pub unsafe fn launch(&self, dev_comm: &DeviceCommunicator, grid: Grid, args: A) -> Result<()> {
        self.check_partition(None, dev_comm, grid)?;
        // SAFETY: the same contract.
        unsafe { self.launch_signed(None, dev_comm, Signature::default(), grid, args) }
    }

    /// Enqueues the kernel on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`launch`](Self::launch) and [`Communicator::set_stream`].
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch). Kernels that use the same barriers do not run at the same
    /// time, and `stream` is idle before this rank's next set-up call or copy of the kernel's buffers.
    pub unsafe fn launch_on(
        &self,
        stream: &CudaStream,
        dev_comm: &DeviceCommunicator,
        grid: Grid,
        args: A,
    ) -> Result<()> {
        self.rank.gpu("a CUDA stream")?.check_stream(stream)?;
        self.check_partition(Some(Stream::Cudarc(stream)), dev_comm, grid)?;
        // SAFETY: the same contract.
        unsafe { self.launch_signed(Some(Stream::Cudarc(stream)), dev_comm, Signature::default(), grid, args) }
    }

    /// Enqueues it on a stream that is checked, or on the communicator's.
    ///
    /// # Safety
    ///
    /// As for [`launch_on`](Self::launch_on). With a signature, its output is live, and `dev_comm` has a desk
    /// if the kernel waits for peers.
    pub(crate) unsafe fn launch_signed(
        &self,
        stream: Option<Stream<'_>>,
        dev_comm: &DeviceCommunicator,
        signature: Signature,
        grid: Grid,
        args: A,
    ) -> Result<()> {
        self.check(dev_comm, grid)?;
        // SAFETY: the same contract, and the rest is checked.
        unsafe { self.launch_unchecked(stream, dev_comm, signature, grid, args) }
    }

    /// # Safety
    ///
    /// As for [`launch_signed`](Self::launch_signed). `dev_comm` is this rank's, and the grid fits it and the kernel.
    pub(crate) unsafe fn launch_unchecked(
        &self,
        stream: Option<Stream<'_>>,
        dev_comm: &DeviceCommunicator,
        signature: Signature,
        grid: Grid,
        args: A,
    ) -> Result<()> {
        let comm: DevComm = must_cast(abi::DevComm { signature, ..must_cast(dev_comm.handle()) });
        // SAFETY: the same contract.
        unsafe {
            match (&self.rank.device, stream) {
                (Device::Gpu(gpu), Some(stream)) => {
                    self.enqueue(stream, &comm, grid, gpu.overlap().has_room_for_any(), args)
                }
                (Device::Gpu(gpu), None) => {
                    let has_room = gpu.overlap().has_room_for(grid.totals()?.0, grid.barriers != Some(0));
                    self.enqueue(Stream::Cudarc(&*gpu.settled_stream()?), &comm, grid, has_room, args)
                }
                (Device::Cpu(cpu), _) => {
                    let entry = self.kernel.cpu_entry();
                    cpu.launch(grid, Box::new(move || entry(comm, args)))
                }
            }
        }
    }

    /// How many blocks of `threads` threads and no shared memory each rank can have running while all others do too.
    /// The CPU back end has no limit.
    ///
    /// # Errors
    ///
    /// If the kernel cannot have such blocks.
    pub fn resident_blocks(&self, threads: u32) -> Result<u32> {
        self.resident_blocks_with(threads, 0)
    }

    fn resident_blocks_with(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let (name, limit) = (self.kernel.name(), self.max_threads);
        require!(
            (1..=limit).contains(&threads),
            "`{name}` takes blocks of 1 to {limit} threads, not {threads}; for larger ones raise its `#[max_threads]`"
        );
        self.entry.as_ref().map_or(Ok(u32::MAX), |entry| entry.resident_blocks(threads, shared_bytes))
    }

    pub(crate) fn check(&self, dev_comm: &DeviceCommunicator, grid: Grid) -> Result<()> {
        require!(
            Arc::ptr_eq(&dev_comm.rank, &self.rank),
            "the device communicator and the function belong to different ranks; pass this rank's own"
        );
        let (blocks, threads) = grid.totals()?;
        let available = dev_comm.handle().barriers();
        let needed = grid.barriers.unwrap_or(if available == 0 { 0 } else { blocks });
        if needed > available {
            return Err(Error::TooFewBarriers { needed, available });
        }
        let limit = self.resident_blocks_with(threads, grid.shared_bytes)?;
        if let Some(entry) = self.entry.as_ref().filter(|_| needed > 0 && blocks > limit) {
            return Err(Error::NotResident { blocks, threads, ranks: entry.ranks_on_device, limit });
        }
        self.rank.check_health()
    }

    /// A green context's stream has only some of the multiprocessors. That is enough for blocks that
    /// wait only for their peers' blocks of the same index, which need not make this check.
    pub(crate) fn check_partition(
        &self,
        stream: Option<Stream<'_>>,
        dev_comm: &DeviceCommunicator,
        grid: Grid,
    ) -> Result<()> {
        let (Some(gpu), Some(entry)) = (self.rank.as_gpu(), &self.entry) else { return Ok(()) };
        let Some(multiprocessors) = gpu.partition(stream.unwrap_or(Stream::Cudarc(&gpu.stream())))? else {
            return Ok(());
        };
        self.check(dev_comm, grid)?;
        let ((blocks, threads), waits) = (grid.totals()?, grid.barriers.unwrap_or(dev_comm.handle().barriers()) > 0);
        let limit = entry.blocks_per_multiprocessor(threads, grid.shared_bytes)? * multiprocessors;
        require!(
            !waits || blocks <= limit,
            "{blocks} blocks of {threads} threads cannot be resident together on the {multiprocessors} multiprocessors \
             of the stream's green context, which hold {limit}; launch at most that many, or give it more"
        );
        Ok(())
    }

    unsafe fn enqueue(&self, stream: Stream<'_>, comm: &DevComm, grid: Grid, has_room: bool, args: A) -> Result<()> {
        let entry =
            self.entry.as_ref().ok_or_else(|| Error::Unsupported("the kernel is not loaded on a GPU".to_owned()))?;

        // SAFETY: `kernel!` gave the entry these parameters; the caller keeps the rest of the contract.
        args.with_addresses(comm, |addresses| unsafe { entry.launch(stream, grid, has_room, addresses) })
    }
}

impl<A> fmt::Debug for Function<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Function").field(&self.kernel.name()).finish()
    }
}
