//! The state of one rank that all its owners share, and what it asks of its back end.
//!
//! A method's default is right for a back end that has no driver. In place of a
//! stream, `None` is the rank's own.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Weak};

use symfuse_kernels::abi;
use symfuse_simulator::Simulator;

use super::messages::Messages;
use super::rendezvous::{Rendezvous, Words};
use super::stream::{Entered, Stream};
use crate::common::health::Health;
use crate::{Error, Grid, Options, Properties, Ptx, Reduction, Requirements, Result, Traffic, Transfer};

/// Every buffer, device communicator and function holds its rank, so any order of drops is right.
pub(crate) struct Rank {
    pub device: Box<dyn Device>,
    pub properties: Properties,
    /// `None` if the ranks are separate processes, which meet through NCCL.
    pub rendezvous: Option<Arc<Rendezvous>>,
    /// How many windows of its own it has had. All ranks count alike.
    pub windows: AtomicU32,
    pub borrowed_windows: Mutex<Vec<BorrowedWindow>>,
    pub messages: Messages,
    /// The device communicator on which its executors compare their calls.
    pub shared_checks: Mutex<Option<Weak<dyn Any + Send + Sync>>>,
}

impl Rank {
    /// All ranks call it together.
    pub fn new(device: impl Device, rendezvous: Option<Arc<Rendezvous>>, options: &Options) -> Result<Arc<Self>> {
        let (properties, device) = (device.properties()?, Box::new(device));
        let (windows, borrowed_windows, messages, shared_checks) = Default::default();
        let mut rank = Self { device, properties, rendezvous, windows, borrowed_windows, messages, shared_checks };
        rank.properties = rank.device.join(&rank, options)?;
        Ok(Arc::new(rank))
    }

    pub fn health(&self) -> &Health {
        self.device.health()
    }

    /// A fault is the cause of whatever the wait reports.
    pub fn synchronize(&self) -> Result<()> {
        let waited = self.device.synchronize();
        self.health().check().and(waited)
    }

    /// Refuses a call or a message that this thread cannot send to `stream`, and any once the rank has failed.
    pub fn admit(&self, stream: Option<Stream<'_>>) -> Result<()> {
        self.device.check_thread()?;
        stream.map_or(Ok(()), |stream| self.device.check_stream(stream))?;
        self.health().check()
    }

    pub fn require_device_api(&self) -> Result<()> {
        if self.properties.device_api { Ok(()) } else { Err(Error::NoDeviceApi) }
    }
}

pub(crate) fn needs_gpu(feature: &str) -> Error {
    Error::Unsupported(format!("{feature} needs a GPU, and this is the CPU back end"))
}

/// One rank's GPU, or what simulates it.
pub(crate) trait Device: Memory + Kernels + Streams + Network + Any + Send + Sync {
    /// What the rank knows before it has met the others.
    fn properties(&self) -> Result<Properties>;

    /// Settles the properties with the other ranks.
    fn join(&self, rank: &Rank, _: &Options) -> Result<Properties> {
        Ok(rank.properties)
    }

    fn health(&self) -> &Health;

    /// The address of its [`RankState`](abi::RankState), which starts with its fault sink.
    fn state_address(&self) -> u64;

    fn traffic(&self) -> Option<Traffic> {
        None
    }

    /// It is told how the hosts' threads are ordered.
    fn simulator(&self) -> Option<&Simulator> {
        None
    }
}

/// What keeps a window or a device communicator alive.
pub(crate) type Lease = Box<dyn Send + Sync>;

/// A registered window, whatever its element type.
pub(crate) struct Registration {
    pub window: abi::Window,
    /// The allocation's own address, which is not the one that kernels use.
    pub address: u64,
    /// The `ncclWindow_t`.
    pub nccl_window: Option<u64>,
    /// Its place among the rank's windows, which is the same on all ranks.
    pub number: u32,
    pub lease: Lease,
}

impl Registration {
    /// Memory that is in no window of NCCL's, as one that has no peer.
    pub fn plain(address: u64, bytes: u64, lease: Lease) -> Self {
        let window = abi::Window { flat_base: address, bytes, lsa_size: 1, ..bytemuck::Zeroable::zeroed() };
        Self { window, address, nccl_window: None, number: 0, lease }
    }

    pub fn is_plain(&self) -> bool {
        self.window.stride_4g == 0
    }
}

/// A line of the program.
pub(crate) type Origin = &'static Location<'static>;

/// What the simulator's reports say of a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub role: &'static str,
    pub element: &'static str,
    pub element_bytes: u64,
    pub origin: Option<Origin>,
}

impl Label {
    /// That of a buffer which the caller allocates.
    #[track_caller]
    pub fn of<T>(role: &'static str) -> Self {
        let name = std::any::type_name::<T>();
        let element = name.rsplit("::").next().filter(|_| !name.contains(['<', '[', '('])).unwrap_or(name);
        Self { role, element, element_bytes: size_of::<T>() as u64, origin: Some(Location::caller()) }
    }

    pub fn internal(role: &'static str) -> Self {
        Self { origin: None, ..Self::of::<u8>(role) }
    }
}

/// A window that the program has registered itself.
pub(crate) struct BorrowedWindow {
    pub handle: u64,
    pub addresses: Range<u64>,
    pub window: abi::Window,
    pub number: u32,
    pub identity: u64,
    /// The [mappings](Memory::mapping) at the program's address and at the kernels'.
    pub mappings: [Option<u64>; 2],
}

/// What a back end makes of [`Requirements`].
pub(crate) struct Resources {
    pub window: abi::Window,
    pub barrier_offset: u64,
    pub multicast_base: u64,
    pub nccl_bytes: Option<Vec<u8>>,
    pub _lease: Lease,
}

pub(crate) trait Memory {
    fn alloc_window(&self, rank: &Rank, bytes: u64, label: Label) -> Result<Registration>;

    fn alloc_plain(&self, bytes: u64, label: Label) -> Result<Registration>;

    /// # Safety
    ///
    /// The memory outlives the registration and its kernels.
    unsafe fn register_window(&self, _: &Rank, _address: u64, _bytes: u64) -> Result<Registration> {
        Err(needs_gpu("registering device memory"))
    }

    /// Reads a window of the program's, and tells how far into its allocation it starts.
    ///
    /// # Safety
    ///
    /// `handle` is a registered window.
    unsafe fn borrow_window(&self, rank: &Rank, addresses: Range<u64>, handle: u64) -> Result<(abi::Window, u64)>;

    fn create_resources(&self, rank: &Rank, requirements: Requirements) -> Result<Resources>;

    /// Frees what was dropped while kernels could be running. No rank has one running now.
    fn release_retired(&self) {}

    /// A number for what is mapped at `address`, which no later mapping there has.
    fn mapping(&self, _address: u64) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Refuses addresses that would fault in a kernel on the stream.
    fn check_buffer(&self, _name: &str, _: Range<u64>, _: Option<Stream<'_>>) -> Result<()> {
        Ok(())
    }

    /// # Safety
    ///
    /// `address` is this rank's memory of `data`'s size, and its kernels have ended.
    unsafe fn read(&self, address: u64, data: &mut [u8], origin: Origin) -> Result<()>;

    /// # Safety
    ///
    /// As for [`read`](Self::read).
    unsafe fn write(&self, address: u64, data: &[u8], origin: Origin) -> Result<()>;
}

/// A kernel with its arguments, for each thread of the CPU back end to run.
pub(crate) type Body = Box<dyn Fn() + Send + Sync>;

/// A launch's arguments, in the form that each back end takes.
pub(crate) trait Arguments {
    /// Lends the list of their addresses.
    fn with_addresses(&self, launch: &mut dyn FnMut(&mut [*mut c_void]) -> Result<()>) -> Result<()>;

    /// # Safety
    ///
    /// The kernel's contract holds whenever the result runs.
    unsafe fn body(&self) -> Body;

    fn named_bytes(&self) -> Vec<(&'static str, Vec<u8>)>;
}

/// A loaded kernel.
pub(crate) trait Entry: Send + Sync {
    fn max_threads(&self) -> Option<u32> {
        None
    }

    /// The most shared memory that a launch may ask for.
    fn max_shared_bytes(&self) -> u32 {
        u32::MAX
    }

    /// How many such blocks the rank can have running while all others do too.
    fn resident_blocks(&self, _threads: u32, _shared_bytes: u32) -> Result<u32> {
        Ok(u32::MAX)
    }

    /// Refuses a grid whose blocks cannot all run beside the other ranks'.
    fn check_resident(&self, _: Grid) -> Result<()> {
        Ok(())
    }

    /// The same for a stream that has only some of the multiprocessors.
    fn check_partition(&self, _: Option<Stream<'_>>, _: Grid) -> Result<()> {
        Ok(())
    }

    /// # Safety
    ///
    /// The arguments are the kernel's, and its contract holds.
    unsafe fn launch(&self, stream: Option<Stream<'_>>, grid: Grid, arguments: &dyn Arguments) -> Result<()>;
}

/// When a kernel is loaded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loading {
    InSetUp,
    /// Other ranks' kernels may be running, and waiting for this one's.
    BetweenCalls,
}

pub(crate) trait Kernels {
    /// `max_threads` replaces the kernel's own launch bound.
    fn load(&self, ptx: Ptx, name: &'static str, max_threads: Option<u32>, when: Loading) -> Result<Box<dyn Entry>>;

    /// Whether a rank cannot load a kernel while another's waits for it.
    fn loads_with_peers(&self) -> bool {
        false
    }

    /// The block size for kernels that only fill or copy.
    fn helper_threads(&self) -> u32;
}

/// Captured launches.
pub(crate) trait Recording: Send {
    fn replay(&mut self) -> Result<()>;
}

/// A further stream of a rank.
pub(crate) trait OwnedStream: Send + Sync {
    fn stream(&self) -> Stream<'_>;
}

pub(crate) trait Streams {
    fn new_stream(&self) -> Result<Box<dyn OwnedStream>>;

    /// Has its own stream wait for the rank's calls on others.
    fn settle(&self) -> Result<()> {
        Ok(())
    }

    /// Makes its context current, which the other methods need for any stream but its own.
    fn enter(&self) -> Result<Entered> {
        Ok(Entered::default())
    }

    /// Refuses a call that would overtake what this thread has asked of NCCL.
    fn check_thread(&self) -> Result<()> {
        Ok(())
    }

    /// Refuses a stream that this rank's calls cannot go to.
    fn check_stream(&self, stream: Stream<'_>) -> Result<()> {
        if matches!(stream, Stream::Raw(0)) { Ok(()) } else { Err(needs_gpu("a CUDA stream")) }
    }

    /// Runs a whole call that goes to `stream`, before any context is entered.
    fn around_call(&self, _: Option<Stream<'_>>, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        call()
    }

    /// Puts what next goes to the stream after the rank's earlier calls.
    fn follow_calls(&self, _: Option<Stream<'_>>) -> Result<()> {
        Ok(())
    }

    /// Puts what has gone to the stream before the rank's later calls.
    fn precede_calls(&self, _: Option<Stream<'_>>) -> Result<()> {
        Ok(())
    }

    /// Comes before a call's first launch that waits for peers.
    fn begin_call(&self) {}

    /// Comes after its last, or in place of both if it is refused.
    fn end_call(&self, _has_begun: bool) {}

    /// Has the first stream wait for the work that is queued on the second.
    fn join_streams(&self, streams: [Option<Stream<'_>>; 2]) -> Result<()>;

    fn capture(&self, record: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Box<dyn Recording>>;

    /// Whether its own stream has nothing left to run.
    fn is_idle(&self) -> bool;

    fn synchronize(&self) -> Result<()>;

    /// Waits for all kernels, the program's own too.
    fn quiesce(&self) -> Result<()> {
        self.synchronize()
    }
}

pub(crate) trait Network {
    /// Runs the transfers side by side.
    ///
    /// # Safety
    ///
    /// Their buffers have their lengths until the streams have done the work.
    unsafe fn transfer(&self, transfers: &[(Transfer, Option<Stream<'_>>)]) -> Result<()>;

    fn check_reduction(&self, by: Reduction) -> Result<()> {
        by.nccl_codes().map(drop)
    }

    /// Notes that stage 1 or 2 of a call through NCCL is enqueued. Calls of one `kind` use the same kernels of NCCL's.
    fn end_stage(&self, _stage: u64, _kind: u32, _: Option<Stream<'_>>) -> Result<()> {
        Ok(())
    }

    /// Leaves the deadline of the next transfers to the next [`synchronize`](Streams::synchronize).
    fn leave_unwatched(&self) {}

    /// Fails if work in the background has.
    fn check_network(&self) -> Result<()> {
        Ok(())
    }

    /// Meets the ranks of other processes. If one is missing, the rank fails.
    fn meet(&self, _: Words, _ranks: u32, call: &'static str) -> Result<Vec<Words>> {
        Err(needs_gpu(call))
    }
}
