//! Atomic accesses and fences.

use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};
use std::rc::Rc;

use super::{State, Target};
use crate::check::{Flag, History, Order, Record, Released, Scope};

/// How many flags a block remembers having read.
const FLAGS_SEEN: usize = 32;

/// An atomic access, which has been [admitted](State::admit).
#[derive(Clone, Copy)]
pub struct Atomic {
    pub address: u64,
    pub bytes: u64,
    pub target: Target,
    pub order: Order,
    pub scope: Scope,
}

/// The host uses private memory at the same time, so these are really atomic.
macro_rules! by_size {
    ($atomic:ident, |$cell:ident| $access:expr) => {
        by_size!($atomic, $cell, $access, 1 => AtomicU8, 2 => AtomicU16, 4 => AtomicU32, _ => AtomicU64)
    };
    ($atomic:ident, $cell:ident, $access:expr, $($bytes:pat => $type:ty),*) => {
        match $atomic.bytes {
            $($bytes => {
                // SAFETY: admitted memory is live and aligned.
                let $cell = unsafe { &*($atomic.address as *const $type) };
                $access
            })*
        }
    };
}

#[allow(clippy::unnecessary_cast, reason = "it is needed for the other sizes")]
impl Atomic {
    pub fn bits(self) -> u64 {
        by_size!(self, |cell| cell.load(Ordering::Acquire) as u64)
    }

    fn set_bits(self, bits: u64) {
        by_size!(self, |cell| cell.store(bits as _, Ordering::Release));
    }
}

impl State {
    /// The latest write of its bytes, if that was atomic, and what went with it.
    fn flag(&mut self, Atomic { target, bytes, .. }: Atomic) -> Option<(&Record, &mut Flag)> {
        let block = &mut self.blocks[self.threads[self.current].block];
        let (shadow, offset) = target.shadow(&mut self.memory, block).filter(|_| self.machine.checks_races)?;
        shadow.flag(offset, bytes)
    }

    /// Where the model allows it, the first load after a store may miss that store. So a kernel that needs a
    /// sequentially consistent fence fails on some seeds.
    pub fn load(&mut self, atomic: Atomic, may_be_stale: bool) -> u64 {
        let (mut bits, mut is_witness, own) = (atomic.bits(), true, self.actor());
        if let Some((write, flag)) = self.flag(atomic) {
            let overwritten = if write.actor() == own { None } else { flag.overwritten.take() };
            let (write, released) = (write.clone(), flag.released.clone());
            match overwritten.filter(|_| may_be_stale && self.may_miss(&write)) {
                Some((old, released)) => {
                    (bits, is_witness) = (old, false);
                    released.inspect(|released| self.observe(atomic, None, released));
                }
                None => self.observe(atomic, Some(write), &released),
            }
        }
        if self.is_checked(atomic.target) {
            let record = self.record(false, Some(atomic.scope));
            self.check(atomic.target, atomic.bytes, Record { is_witness, ..record });
        }
        self.note_poll(atomic, bits);
        bits
    }

    fn may_miss(&mut self, write: &Record) -> bool {
        let (own, writer) = (self.actor(), write.actor());
        let has_write = |drained: &History| drained.has(writer.0, write.step.time);
        self.block().is_erratic
            && self.random.bool()
            && write.unordered_thread(own, &self.threads[self.current].view.seen).is_some()
            && !self.drained.to(own.domain(own.distance(writer))).is_some_and(has_write)
            && self.is_healthy()
    }

    fn observe(&mut self, Atomic { order, scope, .. }: Atomic, write: Option<Record>, released: &Released) {
        let (actor, thread) = (self.actor(), &mut self.threads[self.current]);
        thread.view.observe(actor, released, order, scope, &mut self.joins);
        let seen = &mut self.blocks[thread.block].flags_seen;
        if let Some(write) =
            write.filter(|write| seen.back().is_none_or(|(last, _)| !Rc::ptr_eq(&last.step, &write.step)))
        {
            seen.push_back((write, thread.site));
            (seen.len() > FLAGS_SEEN).then(|| seen.pop_front());
        }
    }

    /// With no `bits`, the caller stores them itself before any other thread runs.
    pub fn store(&mut self, atomic: Atomic, bits: Option<u64>) {
        let old = atomic.bits();
        if self.is_checked(atomic.target) {
            let (own, mut released) = (self.actor(), self.thread().view.fenced.clone());
            let earlier =
                self.flag(atomic).map(|(write, flag)| (flag.is_release && write.actor() == own, flag.released.clone()));
            // A thread's later stores to a flag carry on its release.
            let carried = earlier.as_ref().filter(|(is_own_release, _)| *is_own_release);
            carried.inspect(|(_, earlier)| Rc::make_mut(&mut released).add_all(earlier, &mut self.joins));
            let is_release = carried.is_some() || atomic.order.releases;
            let overwritten = Some((old, earlier.map(|(_, released)| released)));
            self.publish(atomic, Flag { released, is_release, overwritten }, false);
        }
        bits.inspect(|&bits| atomic.set_bits(bits));
        self.note_write(atomic, bits != Some(old));
    }

    /// Replaces the bits by what `change` makes of them, unless that is `None`, and gives the old ones.
    pub fn update(&mut self, atomic: Atomic, change: &dyn Fn(u64) -> Option<u64>) -> u64 {
        let old = atomic.bits();
        let Some(new) = change(old) else { return self.load(atomic, false) };
        if self.is_checked(atomic.target) {
            // It carries on every release before it.
            let earlier = self.flag(atomic).map(|(write, flag)| (write.clone(), core::mem::take(&mut flag.released)));
            let mut released = earlier.map_or_else(Rc::default, |(write, released)| {
                self.observe(atomic, Some(write), &released);
                released
            });
            Rc::make_mut(&mut released).add_all(&self.threads[self.current].view.fenced, &mut self.joins);
            self.publish(atomic, Flag { released, is_release: atomic.order.releases, overwritten: None }, true);
        }
        atomic.set_bits(new);
        if atomic.bits() == old {
            self.note_poll(atomic, old)
        } else {
            self.note_write(atomic, true)
        }
        old
    }

    fn publish(&mut self, Atomic { target, bytes, order, scope, .. }: Atomic, mut flag: Flag, is_witness: bool) {
        let record = Record { is_witness, ..self.record(true, Some(scope)) };
        self.check(target, bytes, record);
        if order.releases {
            let (actor, time) = (self.actor(), self.tick());
            let history = self.thread().view.up_to(actor, time);
            Rc::make_mut(&mut flag.released).publish(actor, scope, &history, &mut self.joins);
        }
        let block = &mut self.blocks[self.threads[self.current].block];
        if let Some((shadow, offset)) = target.shadow(&mut self.memory, block) {
            shadow.set_flag(offset, flag);
        }
    }

    /// The order among sequentially consistent fences is an accident of the run, so it excuses no race.
    pub fn fence(&mut self, order: Order, scope: Scope, is_sequential: bool) {
        let (actor, time) = (self.actor(), self.tick());
        let thread = &mut self.threads[self.current];
        if let Some(run) = &mut self.gpus[actor.rank() as usize].streams[actor.stream() as usize].run
            && scope == Scope::System
        {
            let next = thread.path.after_fence();
            run.traffic.follow(&mut thread.path, next);
        }
        if order.acquires {
            thread.view.acquire(scope, &mut self.joins);
        }
        if order.releases && self.machine.checks_races {
            let history = thread.view.up_to(actor, time);
            Rc::make_mut(&mut thread.view.fenced).publish(actor, scope, &history, &mut self.joins);
            is_sequential.then(|| self.drained.publish(actor, scope, &history, &mut self.joins));
        }
    }
}
