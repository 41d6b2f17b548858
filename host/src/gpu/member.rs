//! The CUDA and NCCL objects of a rank, and when they can be released.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use symfuse_kernels::abi::{FATAL, FaultSink, RankState, Status, WATCHED};

use super::connection::Connection;
use super::order::Order;
use super::overlap::Overlap;
use super::{Entered, GpuInfo, Relaxed, Stream};
use crate::health::Health;
use crate::nccl::{Comm, RawDevComm};
use crate::sync::{lock, within};
use crate::wait::{GRACE, Wait};
use crate::{Error, Result};

/// How long after the rank's deadline its kernels, and NCCL's, are given to leave the GPU.
const WINDING_DOWN: Duration = Duration::from_secs(5);

/// Something that kernels may still be using when its owner is dropped.
pub(super) enum Resource {
    Memory(u64),
    Window(u64),
    DevComm(Box<RawDevComm>),
}

/// What a rank does about a peer that does not come.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub timeout: Duration,
    /// Whether a failed call ends the CUDA context.
    pub is_fatal: bool,
}

pub(super) struct Member {
    pub connection: Arc<Connection>,
    pub is_borrowed: bool,
    pub context: Arc<CudaContext>,
    pub info: GpuInfo,
    pub world_size: u32,
    pub ranks_on_device: u32,
    pub overlap: Overlap,
    pub order: Mutex<Order>,
    pub idle_stream: Arc<CudaStream>,
    /// How many collectives it has begun to enqueue, and how many it has enqueued.
    pub collectives_begun: Mutex<u64>,
    pub collectives: AtomicU64,
    /// The last collective and [stage](super::Device::end_stage) of it that it has enqueued.
    pub stage: AtomicU64,
    /// Whether NCCL's kernels may be in the stream with nothing that shows them to the watchdog.
    pub has_unwatched_nccl: AtomicBool,
    /// Whether they may be in a graph.
    pub has_had_unwatched_nccl: AtomicBool,
    pub health: Arc<Health>,
    pub is_fatal: bool,
    /// Its [`RankState`].
    pub state: Allocation,
    /// Dropped by their owners, in the order in which they must be released.
    retired: Mutex<Vec<Resource>>,
}

impl Member {
    pub fn new(
        comm: Comm,
        (context, info): (Arc<CudaContext>, GpuInfo),
        ranks_on_device: u32,
        Policy { timeout, is_fatal }: Policy,
    ) -> Result<Self> {
        let (stream, world) = (context.new_stream()?, comm.teams().0);
        let status = Allocation::on_host(&context, size_of::<Status>())?;
        // SAFETY: the memory is new and zero. With unified addressing it has one address on the host and the device.
        let health = unsafe { Health::new(world.rank(), timeout, status.address as *mut _, Box::new(status)) };
        let sink = FaultSink { failed: 0, flags: WATCHED | if is_fatal { FATAL } else { 0 }, record: health.address() };
        Ok(Self {
            is_borrowed: comm.loan.is_some(),
            connection: Connection::new(comm, context.clone()),
            world_size: world.size(),
            overlap: Overlap::new(info.multiprocessors, ranks_on_device),
            state: Allocation::on_device(&stream, RankState { sink, ..bytemuck::Zeroable::zeroed() })?,
            order: Mutex::new(Order::new(stream)?),
            idle_stream: context.new_stream()?,
            collectives_begun: Mutex::default(),
            collectives: AtomicU64::new(0),
            stage: AtomicU64::new(0),
            has_unwatched_nccl: AtomicBool::new(false),
            has_had_unwatched_nccl: AtomicBool::new(false),
            health: Arc::new(health),
            is_fatal,
            retired: Mutex::default(),
            context,
            info,
            ranks_on_device,
        })
    }

    /// Makes NCCL calls with the right context current, one thread at a time.
    pub fn with_comm<R>(&self, calls: impl FnOnce(&Comm) -> Result<R>) -> Result<R> {
        self.connection.with(calls)
    }

    /// Waits for the stream, in which are kernels of NCCL's. At the timeout, or once the rank has failed, it ends them.
    pub fn await_nccl(&self, call: &'static str) -> Result<()> {
        let (stream, timeout) = (lock(&self.order).settled_stream()?, self.health.timeout);
        let (done, mut wait) = (stream.record_event(None)?, Wait::new(timeout.saturating_add(GRACE)));
        let mut failed_at = None;
        while !done.try_is_complete()? {
            let waited = wait.waited();
            failed_at = failed_at.or(self.health.check().err().map(|_| waited));
            let is_late =
                wait.is_over(format_args!("rank {}", self.health.rank), format_args!("the other ranks in `{call}`"));
            if is_late || failed_at.is_some_and(|failed_at| waited > failed_at + GRACE) {
                self.health.fail(Error::RanksLate { call, waited: timeout });
                return self.health.check().inspect_err(|cause| self.connection.stop(cause.clone()));
            }
            if waited < GRACE { thread::yield_now() } else { thread::sleep(Duration::from_micros(100)) }
        }
        Ok(())
    }

    /// Puts a deadline on NCCL's kernels that have none, if there are any.
    pub fn await_unwatched_nccl(&self) -> Result<()> {
        if self.has_unwatched_nccl.swap(false, Ordering::Relaxed) {
            self.await_nccl("a call through NCCL")
        } else {
            Ok(())
        }
    }

    /// Waits for every kernel on the GPU. Some may be the program's own, which have no deadline.
    pub fn quiesce(&self) -> Result<()> {
        let _context = Entered::anywhere()?;
        // If this fails, it has stopped them.
        let _ = self.await_unwatched_nccl();
        let (context, waited) = (self.context.clone(), self.health.timeout.saturating_add(WINDING_DOWN));
        let idle = within(waited, "teardown", "the GPU's kernels", move || Ok(context.synchronize()?));
        idle.unwrap_or(Err(Error::GpuBusy { device: self.context.ordinal(), waited }))
    }

    /// Releasing waits for the whole GPU, which would end a capture. And with other ranks in the process, its
    /// kernels may be waiting for a launch of this very thread. So there it is left to the next set-up call.
    pub fn retire(&self, resources: impl Iterator<Item = Resource>, is_alone: bool) {
        lock(&self.retired).extend(resources);
        let stream = lock(&self.order).stream();
        if is_alone && Stream::Cudarc(&stream).is_capturing().is_ok_and(|is_capturing| !is_capturing) {
            self.release_retired();
        }
    }

    /// Failures are ignored: they mean a lost context or communicator, which the next call reports.
    pub fn release_retired(&self) {
        let mut retired = lock(&self.retired);
        if retired.is_empty() || self.quiesce().is_err() {
            return;
        }
        let _modes = (Entered::anywhere(), Relaxed::begin(), self.context.bind_to_thread());
        for resource in retired.drain(..) {
            // SAFETY: each was made by this member, is released once, and all kernels have ended.
            let _ = unsafe {
                match resource {
                    Resource::Memory(address) => self.connection.nccl.free(address),
                    Resource::Window(window) => self.with_comm(|comm| comm.deregister(window)),
                    Resource::DevComm(raw) => self.with_comm(|comm| comm.destroy_dev_comm(&raw)),
                }
            };
        }
    }
}

/// A little memory that the rank's kernels reach. It is dropped once they have ended.
pub(super) struct Allocation {
    pub address: u64,
    is_on_host: bool,
    context: Arc<CudaContext>,
}

impl Allocation {
    /// It is zero.
    fn on_host(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the memory is new, and has that many bytes.
        unsafe {
            let memory = result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            memory.cast::<u8>().write_bytes(0, bytes);
            Ok(Self { address: memory as u64, is_on_host: true, context: context.clone() })
        }
    }

    fn on_device<T: bytemuck::Pod>(stream: &CudaStream, contents: T) -> Result<Self> {
        let (context, contents) = (stream.context().clone(), [contents]);
        context.bind_to_thread()?;
        // SAFETY: the memory is new and large enough, and the copy ends before its source does.
        unsafe {
            let memory = Self { address: result::malloc_sync(size_of::<T>())?, is_on_host: false, context };
            result::memcpy_htod_async(memory.address, &contents, stream.cu_stream())?;
            stream.synchronize()?;
            Ok(memory)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: the member's kernels have ended.
        let _ = unsafe {
            if self.is_on_host { result::free_host(self.address as *mut _) } else { result::free_sync(self.address) }
        };
    }
}
