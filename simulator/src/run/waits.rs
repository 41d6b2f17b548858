//! Threads that poll.
//!
//! Such a thread is parked until an atomic write changes what it has read. From time to time all are woken, since they
//! may be watching the clock, the host, or memory that was changed unseen.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Atomic, Group, State};

/// A thread that ran to its end alone would stride through a whole buffer, and leave nothing in the
/// caches for its neighbours.
const ACCESSES_PER_TURN: u32 = 256;
/// A loop that reads the same values again this often is taken for a wait.
const REPEATS: u32 = 16;
/// How many addresses a wait can watch.
const WATCHED: usize = 32;

/// Why a thread hands control back.
pub enum Pause {
    Sync(Group),
    /// It waits, and says so.
    Poll,
    /// It seems to wait, in a loop of the program's own.
    Spin,
    /// It has not called the simulator for long, so it may be waiting or working.
    Preempted,
    /// It could go on, but has had its turn.
    Turn,
    /// It ends the launch.
    Stop,
}

/// What a thread has lately read atomically.
#[derive(Default)]
pub struct Polls {
    values: Vec<(Atomic, u64)>,
    repeats: u32,
    accesses: u32,
    /// Its last plain accesses to global memory.
    recent: [u64; 4],
    /// While it is parked, the address that it read last, or zero.
    pub awaited: Option<u64>,
}

#[derive(Default)]
pub struct Waits {
    /// Some of these may have been woken since.
    parked: Vec<usize>,
    /// By 8-byte word.
    watchers: FxHashMap<u64, SmallVec<[usize; 2]>>,
    /// These count what could end a wait; any work at all; pauses in a program's own loops; and threads that ended.
    pub progress: u64,
    pub activity: u64,
    pub spins: u64,
    pub ended_threads: u64,
    /// The progress that the scheduler last saw.
    pub known_progress: u64,
}

impl State {
    /// Counts an access of the current thread, and tells whether its turn is over.
    pub fn is_turn_over(&mut self) -> bool {
        let polls = &mut self.threads[self.current].polls;
        polls.accesses = (polls.accesses + 1) % ACCESSES_PER_TURN;
        polls.accesses == 0
    }

    /// A thread that moves on through global memory is at work, and one that keeps to a few addresses may be waiting.
    pub fn note_work(&mut self, address: u64) {
        let recent = &mut self.threads[self.current].polls.recent;
        if !recent.contains(&address) {
            *recent = [address, recent[0], recent[1], recent[2]];
            self.waits.activity += 1;
        }
    }

    /// The pause that is due before an atomic access.
    pub fn pause_before_atomic(&mut self) -> Option<Pause> {
        if self.thread().polls.repeats >= REPEATS.max(2 * self.thread().polls.values.len() as u32) {
            return Some(Pause::Spin);
        }
        (self.is_turn_over() || self.block().is_erratic && self.random.u8(..8) == 0).then_some(Pause::Turn)
    }

    pub(super) fn note_poll(&mut self, atomic: Atomic, bits: u64) {
        let polls = &mut self.threads[self.current].polls;
        match polls.values.iter_mut().find(|(other, _)| other.address == atomic.address) {
            Some((_, old)) if *old == bits => polls.repeats += 1,
            Some(known) => (*known, polls.repeats) = ((atomic, bits), 0),
            None => {
                if polls.values.len() == WATCHED {
                    polls.values.clear();
                    self.waits.activity += 1;
                }
                polls.values.push((atomic, bits));
            }
        }
    }

    /// Whether [`note_progress`](Self::note_progress) would matter. If not, a store need not wait for the old bits.
    pub fn is_progress_news(&mut self) -> bool {
        self.waits.progress == self.waits.known_progress || !self.thread().polls.values.is_empty()
    }

    /// The current thread has changed memory that others can read.
    pub fn note_progress(&mut self) {
        self.waits.progress += 1;
        let polls = &mut self.thread().polls;
        polls.repeats = 0;
        polls.values.clear();
    }

    pub(super) fn note_write(&mut self, atomic: Atomic, is_change: bool) {
        if is_change && atomic.target.is_common() {
            self.note_progress();
            let watchers = self.waits.watchers.remove(&(atomic.address / 8));
            watchers.into_iter().flatten().for_each(|thread| self.wake(thread));
        }
    }

    fn wake(&mut self, thread: usize) {
        if self.threads.get_mut(thread).and_then(|thread| thread.polls.awaited.take()).is_some() {
            self.ready.push_back(thread);
        }
    }

    /// Tells how many there were.
    pub(super) fn wake_all(&mut self) -> usize {
        self.waits.watchers.clear();
        let mut parked = core::mem::take(&mut self.waits.parked);
        self.random.shuffle(&mut parked);
        parked.iter().for_each(|&thread| self.wake(thread));
        parked.len()
    }

    pub(super) fn pause(&mut self, why: Pause) {
        match why {
            Pause::Sync(group) => return self.arrive(group),
            Pause::Turn | Pause::Spin | Pause::Preempted if self.thread().keeps_turn => {
                return self.ready.push_front(self.current);
            }
            Pause::Turn => return self.ready.push_back(self.current),
            Pause::Stop => return self.doomed.push(self.actor()),
            Pause::Poll => {}
            Pause::Spin => self.waits.spins += 1,
            Pause::Preempted => self.waits.activity += 1,
        }
        let polls = &mut self.threads[self.current].polls;
        polls.values.retain(|(atomic, _)| atomic.target.is_common());
        if polls.values.iter().any(|(atomic, bits)| atomic.bits() != *bits) {
            self.ready.push_back(self.current);
        } else {
            polls.awaited = Some(polls.values.last().map_or(0, |(atomic, _)| atomic.address));
            self.waits.parked.push(self.current);
            for (atomic, _) in &polls.values {
                self.waits.watchers.entry(atomic.address / 8).or_default().push(self.current);
            }
        }
        polls.values.clear();
        polls.repeats = 0;
    }
}
