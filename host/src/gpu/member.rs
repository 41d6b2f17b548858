//! The CUDA and NCCL objects of a rank, and the order in which they are released.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};
use symfuse_kernels::abi::{FaultRecord, FaultSink};

use super::GpuInfo;
use super::entry::Entry;
use super::overlap::Overlap;
use crate::health::Health;
use crate::nccl::{Comm, Nccl, RawDevComm};
use crate::sync::{lock, on_threads, within};
use crate::{Error, Result};

/// How long after its own deadline a kernel of ours is given to end, and to name the missing rank.
const GRACE: Duration = Duration::from_millis(200);

/// Something that kernels may still be using when its owner is dropped.
pub(super) enum Resource {
    Memory(u64),
    Window(u64),
    DevComm(Box<RawDevComm>),
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct EntryKey {
    pub ptx: (usize, usize),
    pub name: &'static str,
    pub bound: Option<u32>,
    pub member: usize,
}

pub(super) struct Member {
    pub nccl: &'static Nccl,
    pub context: Arc<CudaContext>,
    pub info: GpuInfo,
    rank: u32,
    pub ranks_on_device: u32,
    pub overlap: Overlap,
    pub stream: Mutex<Arc<CudaStream>>,
    pub idle_stream: Arc<CudaStream>,
    /// The end of the last call on another stream, until the rank's own stream waits for it.
    pub elsewhere: Mutex<Option<CudaEvent>>,
    /// How many collectives it has begun to enqueue, and how many it has enqueued.
    pub collectives_begun: Mutex<u64>,
    pub collectives: AtomicU64,
    comm: Mutex<Result<Comm>>,
    /// Why the communicator had to be aborted, which also unmapped its windows. A borrowed one is
    /// only left alone from then on, and its parts are aborted.
    pub aborted: Arc<OnceLock<Error>>,
    is_borrowed: bool,
    /// Whether NCCL's own kernels, which have no deadline, may be in the stream.
    pub has_run_nccl: AtomicBool,
    /// Whether they may be in a graph.
    pub has_ever_run_nccl: AtomicBool,
    timeout: Duration,
    pub sink: Sink,
    /// Dropped by their owners, in the order in which they must be released.
    retired: Mutex<Vec<Resource>>,
}

impl Member {
    pub fn new(
        comm: Comm,
        (context, info): (Arc<CudaContext>, GpuInfo),
        ranks_on_device: u32,
        timeout: Duration,
    ) -> Result<Self> {
        let stream = context.new_stream()?;
        Ok(Self {
            nccl: comm.nccl,
            rank: comm.teams().0.rank(),
            overlap: Overlap::new(info.multiprocessors, ranks_on_device),
            sink: Sink::new(&stream)?,
            stream: Mutex::new(stream),
            idle_stream: context.new_stream()?,
            elsewhere: Mutex::default(),
            collectives_begun: Mutex::default(),
            collectives: AtomicU64::new(0),
            aborted: comm.loan.as_ref().map(|loan| loan.given_up.clone()).unwrap_or_default(),
            is_borrowed: comm.loan.is_some(),
            comm: Mutex::new(Ok(comm)),
            has_run_nccl: AtomicBool::new(false),
            has_ever_run_nccl: AtomicBool::new(false),
            timeout,
            retired: Mutex::default(),
            context,
            info,
            ranks_on_device,
        })
    }

    /// Makes NCCL calls with the right context current, one thread at a time.
    pub fn with_comm<R>(&self, calls: impl FnOnce(&mut Comm) -> Result<R>) -> Result<R> {
        self.check_not_aborted()?;
        self.context.bind_to_thread()?;
        calls(lock(&self.comm).as_mut().map_err(|error| error.clone())?)
    }

    pub fn check_not_aborted(&self) -> Result<()> {
        self.aborted.get().cloned().map_or(Ok(()), Err)
    }

    pub fn settled_stream(&self) -> Result<Arc<CudaStream>> {
        let stream = lock(&self.stream).clone();
        lock(&self.elsewhere).take().map_or(Ok(()), |call| stream.wait(&call))?;
        Ok(stream)
    }

    pub fn health(&self) -> Health<'_> {
        // SAFETY: the record lives as long as the sink.
        unsafe { Health::at(self.sink.record as *const FaultRecord, self.rank) }
    }

    /// Waits for the stream. At the timeout, or once the rank has failed, it ends NCCL's kernels by
    /// aborting the communicator.
    pub fn await_nccl(&self, call: &'static str) -> Result<()> {
        let (done, start) = (self.settled_stream()?.record_event(None)?, Instant::now());
        let mut limit = self.timeout.saturating_add(GRACE);
        while !done.try_is_complete()? {
            let (waited, failure) = (start.elapsed(), self.health().check().err());
            if waited > limit {
                return self.abort_nccl(failure.unwrap_or(Error::RanksLate { call, waited: self.timeout }));
            }
            if failure.is_some() {
                limit = limit.min(waited + GRACE);
            }
            if waited < GRACE { thread::yield_now() } else { thread::sleep(Duration::from_micros(100)) }
        }
        Ok(())
    }

    fn abort_nccl(&self, cause: Error) -> Result<()> {
        let cause = self.aborted.get_or_init(|| cause);
        self.health().abort();
        let (comm, context) = (mem::replace(&mut *lock(&self.comm), Err(cause.clone())), self.context.clone());
        // NCCL then waits for the whole GPU, where another rank's kernels may be waiting still.
        let _ = within(10 * GRACE, "abort", move || context.bind_to_thread().map_err(Error::from).and(comm)?.abort());
        Err(cause.clone())
    }

    /// Puts a deadline on NCCL's kernels, if there are any.
    pub fn await_any_nccl(&self) -> Result<()> {
        if self.has_run_nccl.swap(false, Ordering::Relaxed) { self.await_nccl("a call through NCCL") } else { Ok(()) }
    }

    /// Waits for every kernel on the GPU.
    pub fn quiesce(&self) -> Result<()> {
        if self.is_borrowed {
            // NCCL's kernels may run until the communicator's owner aborts it.
            self.check_not_aborted()?;
        }
        self.await_any_nccl()?;
        Ok(self.context.synchronize()?)
    }

    /// Releasing waits for the whole GPU. If other ranks use it, their kernels may be waiting for
    /// this rank's next launch, so the resources wait for a moment when all ranks are idle.
    pub fn retire(&self, resources: impl Iterator<Item = Resource>) {
        lock(&self.retired).extend(resources);
        if self.ranks_on_device == 1 {
            self.release_retired();
        }
    }

    /// Failures are ignored: they mean a lost context or communicator, which the next call reports.
    pub fn release_retired(&self) {
        let mut retired = lock(&self.retired);
        if retired.is_empty() || self.quiesce().is_err() {
            return;
        }
        for resource in retired.drain(..) {
            // SAFETY: each was made by this member, is released once, and all kernels have ended.
            let _ = unsafe {
                match resource {
                    Resource::Memory(address) => self.nccl.free(address),
                    Resource::Window(window) => self.with_comm(|comm| comm.deregister(window)),
                    Resource::DevComm(raw) => self.with_comm(|comm| comm.destroy_dev_comm(&raw)),
                }
            };
        }
    }

    fn close(self, end: fn(Comm) -> Result<()>) -> Result<()> {
        self.release_retired();
        self.comm.into_inner().unwrap_or_else(PoisonError::into_inner).and_then(end)
    }
}

/// The members that this process has in one communicator. They are closed together, when the last
/// rank is dropped, because `ncclCommDestroy` waits for the other ranks of the node.
pub(super) struct Clique {
    pub members: Vec<Member>,
    waits_to_close: bool,
    pub entries: Mutex<HashMap<EntryKey, Arc<Entry>>>,
}

impl Clique {
    /// `waits_to_close` is for ranks that have no peer in another process, which might never come.
    pub fn new(members: Vec<Member>, waits_to_close: bool) -> Self {
        Self { members, waits_to_close, entries: Mutex::default() }
    }
}

impl Drop for Clique {
    fn drop(&mut self) {
        // A member that has been aborted would never join the others in `ncclCommDestroy`.
        let all_well = on_threads(&self.members, |member| member.quiesce().and(member.check_not_aborted())).is_ok();
        let end = if self.waits_to_close && all_well { Comm::destroy } else { Comm::abort };
        // A drop has nobody to report to.
        let _ = on_threads(self.members.drain(..), |member| member.close(end));
    }
}

/// A [`FaultSink`] on the device, and its [`FaultRecord`] in mapped host memory.
pub(super) struct Sink {
    pub address: u64,
    record: u64,
    context: Arc<CudaContext>,
}

impl Sink {
    fn new(stream: &CudaStream) -> Result<Self> {
        let mut sink = Self { address: 0, record: 0, context: stream.context().clone() };
        // SAFETY: both allocations are new, large enough, and initialised before anything reads them.
        // With unified addressing, mapped memory has one address on the host and the device.
        unsafe {
            let record = result::malloc_host(size_of::<FaultRecord>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            record.cast::<FaultRecord>().write_bytes(0, 1);
            sink.record = record as u64;
            sink.address = result::malloc_sync(size_of::<FaultSink>())?;
            let contents = [FaultSink { failed: 0, reserved: 0, record: sink.record }];
            result::memcpy_htod_async(sink.address, &contents, stream.cu_stream())?;
            stream.synchronize()?;
        }
        Ok(sink)
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: the member's kernels have ended, and freeing null does nothing.
        let _ = unsafe { (result::free_sync(self.address), result::free_host(self.record as *mut _)) };
    }
}
