//! The CUDA and NCCL objects of a rank, and when they can be released.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream};
use symfuse_kernels::abi::{FATAL, FaultSink, RankState, Status, WATCHED};

use super::connection::Connection;
use super::cuda::capture::Relaxed;
use super::cuda::driver::GpuInfo;
use super::cuda::memory::{Allocation, Pinned};
use super::order::Order;
use crate::backend::stream::Entered;
use crate::common::health::Health;
use crate::common::options::GPU_TIMEOUT;
use crate::common::threads::{lock, within};
use crate::common::wait::{GRACE, Wait};
use crate::nccl::comm::Comm;
use crate::nccl::layout::RawDevComm;
use crate::{Error, Options, Result, Stream};

/// How long after the rank's deadline its kernels, and NCCL's, are given to leave the GPU.
const WINDING_DOWN: Duration = Duration::from_secs(5);

/// Something that kernels may still be using when its owner is dropped.
pub(super) enum Resource {
    Memory(u64),
    Window(u64),
    DevComm(Box<RawDevComm>),
}

pub(super) struct Member {
    pub connection: Arc<Connection>,
    pub is_borrowed: bool,
    pub context: Arc<CudaContext>,
    pub info: GpuInfo,
    pub world_size: u32,
    pub order: Mutex<Order>,
    /// No work goes to it. cudarc tells an address only to a stream, which it then orders.
    pub idle_stream: Arc<CudaStream>,
    /// Whether NCCL's kernels may be in the stream with nothing that shows them to the watchdog.
    pub has_unwatched_nccl: AtomicBool,
    /// Whether they may be in a graph.
    pub has_captured_unwatched_nccl: AtomicBool,
    pub health: Arc<Health>,
    pub options: Options,
    /// Its [`RankState`].
    pub state: Allocation,
    /// Dropped by their owners, in the order in which they must be released.
    retired: Mutex<Vec<Resource>>,
}

impl Member {
    pub fn new(comm: Comm, (context, info): (Arc<CudaContext>, GpuInfo), options: &Options) -> Result<Self> {
        let (timeout, is_fatal) = (options.timeout_or(GPU_TIMEOUT)?, options.is_fatal);
        let _mode = Relaxed::begin()?;
        if options.is_in_place_of_nccl() {
            // SAFETY: it has no slices but those of its own stream. With tracking, a first stream waits for the whole GPU.
            unsafe { context.disable_event_tracking() };
        }
        let (stream, world) = (context.new_stream()?, comm.teams().0);
        let status = Pinned::new(&context, size_of::<Status>())?;
        let record = status.on_device;
        // SAFETY: the memory is new and zero.
        let health = unsafe { Health::new(world.rank(), timeout, status.on_host as *mut _, Box::new(status)) };
        let sink = FaultSink { failed: 0, flags: WATCHED | if is_fatal { FATAL } else { 0 }, record };
        Ok(Self {
            is_borrowed: comm.loan.is_some() && !options.is_in_place_of_nccl(),
            connection: Connection::new(comm, context.clone(), options.shares_abort_flag),
            world_size: world.size(),
            state: Allocation::on_device(&stream, RankState { sink, ..bytemuck::Zeroable::zeroed() })?,
            order: Mutex::new(Order::new(stream)?),
            idle_stream: context.new_stream()?,
            has_unwatched_nccl: AtomicBool::new(false),
            has_captured_unwatched_nccl: AtomicBool::new(false),
            health: Arc::new(health),
            options: options.clone(),
            retired: Mutex::default(),
            context,
            info,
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

    /// Waits for every kernel on the GPU. Some may be the program's own, which have no deadline. In place of NCCL it
    /// waits only for the rank's calls.
    pub fn quiesce(&self) -> Result<()> {
        let _context = Entered::anywhere()?;
        // If this fails, it has stopped them.
        let _ = self.await_unwatched_nccl();
        let (context, waited) = (self.context.clone(), self.health.timeout.saturating_add(WINDING_DOWN));
        // A wait for the whole GPU would end any capture that the program has open.
        let own = self.options.is_in_place_of_nccl().then(|| lock(&self.order).settled_stream()).transpose()?;
        let idle = within(waited, "teardown", "the GPU's kernels", move || match own {
            Some(stream) => Relaxed::begin().and_then(|_mode| Ok(stream.synchronize()?)),
            None => Ok(context.synchronize()?),
        });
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
