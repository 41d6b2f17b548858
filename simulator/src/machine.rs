//! What the host tells the simulator: its ranks, their memory and their work.

use core::any::Any;
use core::ops::Range;
use core::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use crate::links::Traffic;
use crate::report::Report;

/// How many streams a rank can have.
pub const STREAMS: u32 = 255;
/// The unused bytes around each buffer, so that an overrun is a fault, and is blamed on the right one.
pub const GAP: u64 = 2 << 20;

/// The simulated GPUs. The default has one, and no memory.
pub struct Machine {
    /// At most 128.
    pub ranks: Vec<Rank>,
    /// Each run of this many ranks reach each other's memory.
    pub node_size: u32,
    /// Rank `r`'s memory starts at `flat_base + (r << stride_bits)`.
    pub flat_base: u64,
    /// See `flat_base`.
    pub stride_bits: u32,
    /// It shuffles the order of blocks and threads.
    pub seed: u64,
    /// Whether races are looked for. Bounds and deadlocks always are.
    pub checks_races: bool,
    /// Kernels that get nowhere for this long are ended.
    pub timeout: Duration,
}

impl Default for Machine {
    fn default() -> Self {
        let ranks = vec![Rank { private: Vec::new(), fault_sink: 0, monitor: Arc::new(()) }];
        Self { ranks, node_size: 1, flat_base: 0, stride_bits: 0, seed: 0, checks_races: true, timeout: Duration::MAX }
    }
}

/// One simulated GPU.
pub struct Rank {
    /// The addresses of memory that its kernels share with the host alone. No race is looked for there.
    pub private: Vec<Range<u64>>,
    /// Where kernels report to the host. The simulator only [passes it on](crate::thread::fault_sink).
    pub fault_sink: u64,
    /// It keeps the private memory alive.
    pub monitor: Arc<dyn Monitor>,
}

/// The host's record of a rank. The simulator's thread calls it.
pub trait Monitor: Send + Sync {
    /// How the rank stands.
    fn condition(&self) -> Condition;
    /// Fails the rank.
    fn fail(&self, failure: Failure);
    /// Gives the details of the fault that a kernel is about to raise.
    fn explain(&self, report: Report);
    /// Adds the traffic of a launch that has ended.
    fn count(&self, traffic: Traffic);
}

/// Nobody listens.
impl Monitor for () {
    fn condition(&self) -> Condition {
        Condition::Healthy
    }

    fn fail(&self, _: Failure) {}

    fn explain(&self, _: Report) {}

    fn count(&self, _: Traffic) {}
}

/// How a rank stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Nothing has gone wrong.
    Healthy,
    /// The program has asked it to fail, which ends no other rank's wait.
    Aborted,
    /// Whoever waits for it does so in vain.
    Failed,
}

/// Why the simulator fails a rank.
#[derive(Clone, Debug)]
pub enum Failure {
    /// A kernel has a mistake that a GPU need not have shown.
    Report(Arc<Report>),
    /// It waits for this rank, which has failed.
    Peer(u32),
    /// A panic, or a lack of something.
    Other(String),
}

impl Failure {
    pub(crate) fn of_panic(panic: &(dyn Any + Send)) -> Self {
        Self::panicked(message_of(panic))
    }

    pub(crate) fn panicked(message: Option<&str>) -> Self {
        Self::Other(format!("the kernel panicked: {}", message.unwrap_or("no message")))
    }
}

pub(crate) fn message_of(panic: &(dyn Any + Send)) -> Option<&str> {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied())
}

/// What a rank's host is doing, which tells whether it could still launch a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Anything.
    Running,
    /// It waits for the other ranks' hosts.
    Meeting,
    /// Its work has ended.
    Returned,
}

/// Memory at the same offsets of each rank's, or of one's.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// In bytes.
    pub offsets: Range<u64>,
    /// The only rank that has it and reaches it, unless it is a window.
    pub owner: Option<u32>,
    /// What reports call it, such as `a window`.
    pub role: &'static str,
    /// The name of its elements' type.
    pub element: &'static str,
    /// The size of one.
    pub element_bytes: u64,
    /// Where the program allocated it.
    pub origin: Option<&'static Location<'static>>,
}

/// One kernel launch of one rank.
pub struct Launch {
    /// The kernel's.
    pub name: &'static str,
    /// The blocks along x, y and z.
    pub grid: [u32; 3],
    /// The threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Each block's [dynamic shared memory](crate::thread::dynamic_shared).
    pub shared_bytes: u32,
    /// Each parameter's name and bytes. A report names a buffer after a parameter that points into it.
    pub parameters: Vec<(&'static str, Vec<u8>)>,
    /// What each thread runs.
    pub body: Box<dyn Fn() + Send + Sync>,
}

impl Launch {
    /// One with no parameters and no shared memory.
    pub fn of_one_thread(name: &'static str, body: Box<dyn Fn() + Send + Sync>) -> Self {
        Self { name, grid: [1; 3], block: [1; 3], shared_bytes: 0, parameters: Vec::new(), body }
    }

    pub(crate) fn blocks(&self) -> u32 {
        self.grid.iter().product()
    }

    pub(crate) fn threads(&self) -> u32 {
        self.block.iter().product()
    }

    /// How many of its blocks an H100 holds at a time.
    pub(crate) fn resident_blocks(&self) -> u32 {
        let by_shared_memory = (228 << 10) / (self.shared_bytes + (1 << 10));
        132 * (64 / self.threads().div_ceil(32)).min(by_shared_memory).clamp(1, 32)
    }
}

/// Work for a rank's streams, which are numbered from 0.
#[allow(missing_docs, reason = "the variants say what the fields are")]
pub enum Job {
    /// Runs `launch` after the earlier work of `stream`.
    Launch { stream: u32, launch: Launch },
    /// Puts the later work of `waiter` after the earlier work of `awaited`.
    Join { waiter: u32, awaited: u32 },
}
