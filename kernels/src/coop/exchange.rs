//! Passing values between the threads of a group: by shuffles within a warp, and through shared memory between warps.
//!
//! The contract of every call: the whole group makes it. Only a warp's first lane writes the warp's slot.

use bytemuck::Pod;

use super::reduce::shuffle as shuffle_lanes;
use super::{Block, Coop, WARP_THREADS};
use crate::arch::pack::{from_word, into_word};
use crate::arch::{memory, thread, unrolled};

/// A group's votes, as one of its threads sees them. [`Coop::ballot`] takes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ballot {
    /// How many threads voted `true`.
    pub count: u32,
    /// How many of those come before this one. It is this thread's place when they compact their values.
    pub before: u32,
    /// The votes of the group's threads in this warp, with the first of them in bit 0.
    pub lanes: u32,
}

/// The threads of a group that are in the calling thread's warp.
#[derive(Clone, Copy)]
struct Lanes {
    first: u32,
    count: u32,
    /// The calling thread's place among them.
    own: u32,
    /// The warp's place in the group.
    warp: u32,
}

impl Lanes {
    #[inline(always)]
    fn of<C: Coop>(coop: C) -> Self {
        let (own, warp) = (coop.thread_rank() % WARP_THREADS, coop.thread_rank() / WARP_THREADS);
        let count = C::LANES.min(coop.size() - warp * WARP_THREADS);
        Self { first: Block.thread_rank() % WARP_THREADS - own, count, own, warp }
    }

    #[inline(always)]
    fn mask(self) -> u32 {
        u32::MAX >> (WARP_THREADS - self.count) << self.first
    }

    #[inline(always)]
    unsafe fn shuffle<V: Pod>(self, value: V, from: u32) -> V {
        // SAFETY: see the module's contract.
        unsafe { shuffle_lanes(self.mask(), value, self.first + from.min(self.count - 1)) }
    }

    /// Has each warp post the `value` of its first lane, and lets `read` get any warp's.
    #[inline(always)]
    unsafe fn among_warps<V: Pod, R>(self, coop: impl Coop, value: V, read: impl FnOnce(Slots) -> R) -> R {
        let slots = Slots(thread::warp_slots() + 8 * u64::from(Block.thread_rank() / WARP_THREADS - self.warp));
        // SAFETY: see the module's contract.
        unsafe { slots.exchange(coop, (self.own == 0).then_some(self.warp), value, read) }
    }
}

/// Words of shared memory.
#[derive(Clone, Copy)]
struct Slots(u64);

impl Slots {
    #[inline(always)]
    unsafe fn exchange<V: Pod, R>(
        self,
        coop: impl Coop,
        own: Option<u32>,
        value: V,
        read: impl FnOnce(Self) -> R,
    ) -> R {
        // SAFETY: the slots are the group's, and the syncs keep their writes and reads apart.
        unsafe {
            if let Some(own) = own {
                memory::store_bits(self.0 + 8 * u64::from(own), 8, into_word(value));
            }
            coop.sync();
            let result = read(self);
            coop.sync();
            result
        }
    }

    #[inline(always)]
    unsafe fn get<V: Pod>(self, index: u32) -> V {
        // SAFETY: the caller is in `exchange`.
        from_word(unsafe { memory::load_bits(self.0 + 8 * u64::from(index), 8) })
    }
}

#[inline(always)]
pub unsafe fn shuffle<C: Coop, V: Pod>(coop: C, value: V, from: u32) -> V {
    let (own, from) = (coop.thread_rank(), from % coop.size().max(1));
    // SAFETY: see the module's contract.
    unsafe {
        if const { C::IS_TILE } {
            return Lanes::of(coop).shuffle(value, from);
        }
        let slots = Slots(thread::thread_slots() + 8 * u64::from(Block.thread_rank() - own));
        slots.exchange(coop, Some(own), value, |slots| slots.get(from))
    }
}

#[inline(always)]
pub unsafe fn broadcast<C: Coop, V: Pod>(coop: C, value: V, from: u32) -> V {
    let (lanes, from) = (Lanes::of(coop), from % coop.size().max(1));
    // SAFETY: see the module's contract.
    unsafe {
        let in_warp = lanes.shuffle(value, from % WARP_THREADS);
        if const { C::IS_TILE } {
            in_warp
        } else {
            lanes.among_warps(coop, in_warp, |slots| slots.get(from / WARP_THREADS))
        }
    }
}

#[inline(always)]
pub unsafe fn ballot<C: Coop>(coop: C, vote: bool) -> Ballot {
    let lanes = Lanes::of(coop);
    // SAFETY: see the module's contract.
    unsafe {
        let votes = (thread::ballot(lanes.mask(), vote) & lanes.mask()) >> lanes.first;
        let mut ballot =
            Ballot { count: votes.count_ones(), before: (votes & !(u32::MAX << lanes.own)).count_ones(), lanes: votes };
        if const { !C::IS_TILE } {
            lanes.among_warps(coop, core::mem::take(&mut ballot.count), |slots| {
                for warp in 0..coop.size().div_ceil(WARP_THREADS) {
                    let count: u32 = slots.get(warp);
                    ballot.count += count;
                    ballot.before += if warp < lanes.warp { count } else { 0 };
                }
            });
        }
        ballot
    }
}

/// The result of the values up to this thread's, and of those before it if there are any.
#[inline(always)]
pub unsafe fn scan<C: Coop, V: Pod>(coop: C, mut value: V, op: impl Fn(V, V) -> V) -> (V, Option<V>) {
    let lanes = Lanes::of(coop);
    // SAFETY: see the module's contract.
    unsafe {
        unrolled!(level < C::LANES.ilog2() as usize => {
            let earlier = lanes.shuffle(value, lanes.own.saturating_sub(1 << level));
            if lanes.own >= 1 << level {
                value = op(earlier, value);
            }
        });
        let before = Some(lanes.shuffle(value, lanes.own.saturating_sub(1))).filter(|_| lanes.own > 0);
        if const { C::IS_TILE } {
            return (value, before);
        }
        let total = lanes.shuffle(value, lanes.count - 1);
        match lanes.among_warps(coop, total, |slots| (0..lanes.warp).map(|warp| slots.get(warp)).reduce(&op)) {
            Some(warps) => (op(warps, value), Some(before.map_or(warps, |before| op(warps, before)))),
            None => (value, before),
        }
    }
}
