//! Finding the memory of an access, and checking it against those before.

use std::rc::Rc;

use super::{Block, HostAccess, State};
use crate::check::{Actor, ByAddress, History, Record, Scope, Shadow, Site, Step};
use crate::links::Access;
use crate::machine::GAP;
use crate::memory::{Memory, Place};

/// A confined pointer is as aligned as the one that was meant, up to this.
const KEPT_ALIGNMENT: u64 = 4096;

/// A pointer that was made from the buffer at `base` and lies outside it, and the one that the kernel got for it.
#[derive(Clone, Copy)]
pub struct Stray {
    base: u64,
    meant: u64,
    given: u64,
}

/// An access at which a GPU would have faulted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are those of the access")]
#[repr(C)]
pub enum Violation {
    /// The address is no multiple of the size.
    Misaligned { address: u64, bytes: u64 },
    /// The bytes are outside all memory that the thread may use.
    Unmapped { address: u64, bytes: u64 },
}

/// The memory of an access.
#[derive(Clone, Copy)]
pub enum Target {
    Global(Place),
    Shared(u64),
    /// The thread's stack, or the rank's private memory.
    Unchecked,
}

impl Target {
    /// Whether other threads of the simulator can reach it.
    pub fn is_common(self) -> bool {
        !matches!(self, Self::Unchecked)
    }

    pub fn at(mut self, bytes: u64) -> Self {
        if let Self::Global(Place { offset, .. }) | Self::Shared(offset) = &mut self {
            *offset += bytes;
        }
        self
    }

    /// Its shadow, and its offset there.
    pub(super) fn shadow<'a>(self, memory: &'a mut Memory, block: &'a mut Block) -> Option<(&'a mut Shadow, u64)> {
        match self {
            Self::Global(place) => Some((memory.shadow(place), place.offset)),
            Self::Shared(offset) => Some((&mut block.shared.shadow, offset)),
            Self::Unchecked => None,
        }
    }
}

impl State {
    /// Whether `address` is in or near memory that the simulator has laid out.
    pub fn is_simulated(&mut self, address: u64) -> bool {
        self.memory.split(address).is_some() || self.block().shared.offset_of(address).is_some()
    }

    /// Finds and counts an access of the current thread. If it is out of bounds, the rank's monitor is told why.
    #[inline]
    pub fn admit(&mut self, address: u64, bytes: u64, access: Access) -> Result<Target, Violation> {
        let (actor, is_write) = (self.actor(), access == Access::Store);
        let thread = &mut self.threads[self.current];
        if let Some(place) = self.memory.find(actor.rank(), address, bytes, is_write) {
            thread.first_access.get_or_insert((thread.site, address));
            let stream = &mut self.gpus[actor.rank() as usize].streams[actor.stream() as usize];
            if let Some(run) = &mut stream.run {
                run.traffic.count(&mut thread.path, access, bytes, place.rank != actor.rank());
            }
            return Ok(Target::Global(place));
        }
        let shared = &self.blocks[thread.block].shared;
        if let Some(offset) = shared.offset_of(address).filter(|&offset| shared.holds(offset, bytes)) {
            return Ok(Target::Shared(offset));
        }
        let private = &self.machine.ranks[actor.rank() as usize].private;
        if thread.stack.contains(&address) || private.iter().any(|range| range.contains(&address)) {
            return Ok(Target::Unchecked);
        }
        let (base, meant) = match thread.stray.filter(|stray| stray.given.abs_diff(address) < GAP / 4) {
            Some(Stray { base, meant, given }) => (base, meant.wrapping_add(address.wrapping_sub(given))),
            None => (self.memory.nearest(address).unwrap_or(address), address),
        };
        self.explain_overrun(base, meant.wrapping_sub(base) as i64, if is_write { "writes" } else { "reads" }, None);
        Err(Violation::Unmapped { address, bytes })
    }

    /// See [`confine`](crate::thread::confine).
    pub fn confine(&mut self, base: u64, meant: u64) -> u64 {
        let is_mapped = self.memory.place(meant).is_some_and(|place| place.offset < self.memory.length(place));
        let given = self.memory.place(base).filter(|_| is_mapped).map_or(meant, |own| {
            let end = base - own.offset + self.memory.length(own);
            (end + GAP / 2).next_multiple_of(KEPT_ALIGNMENT) + meant % KEPT_ALIGNMENT
        });
        self.thread().stray = Some(Stray { base, meant, given });
        given
    }

    pub(super) fn record(&mut self, is_write: bool, scope: Option<Scope>) -> Record {
        let thread = &self.threads[self.current];
        let Block { actor, kernel, call, time, steps, .. } = &mut self.blocks[thread.block];
        let step = steps.iter().rfind(|step| step.site == thread.site).cloned().unwrap_or_else(|| {
            let step = Step { block: *actor, time: *time, site: thread.site, kernel: Some(*kernel), call: *call };
            steps.push_mut(Rc::new(step)).clone()
        });
        Record::new(step, thread.index, is_write, scope)
    }

    pub(super) fn is_checked(&self, target: Target) -> bool {
        self.machine.checks_races && target.is_common()
    }

    pub fn check_plain(&mut self, target: Target, bytes: u64, is_write: bool) {
        if self.is_checked(target) {
            let record = self.record(is_write, None);
            self.check(target, bytes, record);
        }
    }

    pub(super) fn check(&mut self, target: Target, bytes: u64, record: Record) {
        let (thread, is_write, scope) = (&self.threads[self.current], record.is_write(), record.scope());
        if let Some((shadow, offset)) = target.shadow(&mut self.memory, &mut self.blocks[thread.block])
            && let Err((earlier, offset)) = shadow.add(offset, bytes, record, &thread.view.seen)
        {
            let later = self.record(is_write, scope);
            self.report_race(target, offset, [&earlier, &later]);
        }
    }

    pub(super) fn admit_host(&mut self, &HostAccess { rank, address, bytes, is_write, site }: &HostAccess) {
        let Some(place) = self.memory.find(rank, address, bytes, is_write).filter(|_| self.machine.checks_races) else {
            return;
        };
        let site = Site::Call(ByAddress::of(site));
        let step = Step { block: Actor::host(rank), time: self.time, site, kernel: None, call: 0 };
        let record = Record::new(Rc::new(step), 0, is_write, None);
        let outcome =
            self.memory.shadow(place).add(place.offset, bytes, record.clone(), &self.gpus[rank as usize].host);
        if let Err((earlier, offset)) = outcome {
            self.report_race(Target::Global(place), offset, [&earlier, &record]);
        }
        self.time += 1;
        self.tell_host(rank, &History::of(Actor::host(rank).0, 0, self.time));
    }

    /// The current thread opens number `index` of `what`, whose state is at `address`, with the rest of its group.
    pub fn claim(&mut self, address: u64, what: &str, index: u32, thread_rank: u32) {
        let Some(place) = self.memory.place(address).filter(|_| self.machine.checks_races) else { return };
        let (later, actor) = (self.record(true, None), self.actor());
        let group = Actor(actor.0 - u64::from(thread_rank));
        if let Some((other, earlier)) = self.memory.shadow(place).claims.insert(place.offset, (group, later.clone()))
            && other != group
            && earlier.unordered_thread(actor, &self.thread().view.seen).is_some()
        {
            self.report_shared_index(what, index, [&earlier, &later]);
        }
    }

    /// Until now, the current thread's kernel could have run beside the one before it.
    pub fn await_earlier_kernels(&mut self) {
        let thread = self.thread();
        if let (false, Some((site, address))) = (core::mem::replace(&mut thread.has_awaited, true), thread.first_access)
        {
            self.report_early_access(site, address);
        }
    }

    /// The current thread takes a raw pointer to its block's shared memory, through which only the sanitizer sees accesses.
    pub fn lend_shared(&mut self) {
        let (index, site, block) = (self.thread().index, self.thread().site, self.block());
        if block.raw_shared.is_none() {
            block.raw_shared = Some((index, site));
            block.shared.set_canary();
        }
    }
}
