//! The simulator's thread, and all that it knows.

mod access;
mod atomics;
mod blame;
pub mod current;
mod groups;
mod preemption;
mod scheduler;
mod stacks;
mod streams;
mod waits;

use core::ops::Range;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

pub use access::{Target, Violation};
pub use atomics::Atomic;
pub use groups::{Group, Vote};
use rustc_hash::FxHashMap;
pub use scheduler::Scheduler;
use slab::Slab;
pub use streams::{Command, HostAccess};
pub use waits::Pause;

use self::access::Stray;
use self::streams::{Gpu, Run};
use self::waits::{Polls, Waits};
use crate::check::{Actor, History, Joins, Record, Released, Site, Step, View};
use crate::links::Path;
use crate::machine::{Condition, Failure, Machine};
use crate::memory::{Memory, SharedMemory};

pub struct State {
    pub machine: Machine,
    pub memory: Memory,
    gpus: Vec<Gpu>,
    /// In how many places the program has a thread for each rank.
    partings: u32,
    blocks: Slab<Block>,
    threads: Slab<Thread>,
    /// The thread that is running.
    current: usize,
    ready: VecDeque<usize>,
    waits: Waits,
    /// Launches that are to be ended, each named by one of its actors.
    doomed: Vec<Actor>,
    spare_shared: Vec<SharedMemory>,
    /// By sender and receiver, the messages and what came before them.
    messages: FxHashMap<[u32; 2], VecDeque<(Vec<u8>, History)>>,
    /// What sequentially consistent fences have followed. No load in their scope misses that.
    drained: Released,
    joins: Joins,
    random: fastrand::Rng,
    /// It steps at each sync and release.
    time: u64,
    /// How far the kernels' clock is ahead of the host's.
    pub skipped: Duration,
}

pub struct Block {
    pub actor: Actor,
    pub grid: [u32; 3],
    pub shape: [u32; 3],
    pub shared: SharedMemory,
    kernel: &'static str,
    /// See [`join_call`](crate::thread::join_call).
    pub call: u32,
    /// Whether its atomic accesses may lose their turn or read stale values, which takes time.
    is_erratic: bool,
    /// That of its accesses.
    time: u64,
    steps: Vec<Rc<Step>>,
    alive: u32,
    /// The groups of which some threads have come to a sync.
    syncs: Vec<(Group, Vec<usize>)>,
    syncing: u32,
    /// The last atomic writes of other blocks that it has read, and where. They explain a race.
    flags_seen: VecDeque<(Record, Site)>,
    /// The first thread that took a raw pointer to its shared memory, and where.
    raw_shared: Option<(u16, Site)>,
}

#[derive(Default)]
pub struct Thread {
    block: usize,
    pub index: u16,
    pub site: Site,
    /// The last that it made.
    stray: Option<Stray>,
    /// The bytes that it keeps of each load, if not all.
    pub kept: Option<Range<u64>>,
    pub keeps_turn: bool,
    pub vote: Vote,
    pub report: Option<extern "C-unwind" fn(Violation)>,
    way: usize,
    stack: Range<u64>,
    view: View,
    path: Path,
    polls: Polls,
    /// Its first access to global memory, until it awaits earlier kernels.
    first_access: Option<(Site, u64)>,
    has_awaited: bool,
}

impl State {
    fn new(machine: Machine) -> Self {
        let (blocks, threads, ready, waits, doomed, spare_shared, messages, drained, joins) = Default::default();
        Self {
            memory: Memory::new(&machine),
            gpus: machine.ranks.iter().map(|_| Gpu::new()).collect(),
            random: fastrand::Rng::with_seed(machine.seed),
            machine,
            partings: 0,
            blocks,
            threads,
            current: 0,
            ready,
            waits,
            doomed,
            spare_shared,
            messages,
            drained,
            joins,
            time: 1,
            skipped: Duration::ZERO,
        }
    }

    pub fn thread(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    pub fn block(&mut self) -> &mut Block {
        &mut self.blocks[self.threads[self.current].block]
    }

    pub fn actor(&self) -> Actor {
        let thread = &self.threads[self.current];
        self.blocks[thread.block].actor.with_thread(thread.index)
    }

    /// The launch that `actor` is in, if it is running.
    fn run_of(&mut self, actor: Actor) -> Option<&mut Run> {
        self.gpus[actor.rank() as usize].streams.get_mut(actor.stream() as usize)?.run.as_mut()
    }

    /// A time after all accesses so far, which the current block's next ones have.
    fn tick(&mut self) -> u64 {
        self.time += 1;
        let (time, block) = (self.time, self.block());
        block.time = time;
        block.steps.clear();
        time
    }

    /// Failing ranks poison what their peers may still use, and nothing after that is a mistake of its own.
    fn is_healthy(&self) -> bool {
        self.machine.ranks.iter().all(|rank| rank.monitor.condition() == Condition::Healthy)
    }

    /// Fails the rank of `actor`, and ends its launch.
    pub fn abandon(&mut self, actor: Actor, failure: Failure) {
        self.machine.ranks[actor.rank() as usize].monitor.fail(failure);
        self.doomed.push(actor);
    }

    /// Posts a message of the current thread.
    pub fn send(&mut self, receiver: u32, bytes: Vec<u8>) {
        let (actor, time) = (self.actor(), self.tick());
        let history = self.thread().view.up_to(actor, time);
        self.messages.entry([actor.rank(), receiver]).or_default().push_back((bytes, history));
        self.waits.progress += 1;
    }

    pub fn receive(&mut self, sender: u32) -> Option<Vec<u8>> {
        let (bytes, history) = self.messages.get_mut(&[sender, self.actor().rank()])?.pop_front()?;
        self.joins.add(&mut self.threads[self.current].view.seen, &history);
        self.waits.progress += 1;
        Some(bytes)
    }
}
