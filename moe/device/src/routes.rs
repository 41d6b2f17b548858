//! Which experts the tokens pick, and which ranks have those.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::work::{lane, steps};

/// A caller's `i32` or `i64` values.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Integers {
    /// That of the first.
    pub address: u64,
    /// How many there are.
    pub len: u32,
    /// 4 or 8.
    pub item_bytes: u32,
}

/// One of them as it is loaded: its low word, and its last.
#[derive(Clone, Copy)]
pub(crate) struct Words([i32; 2]);

impl Integers {
    /// It does not wait for the loads, as the work on them is left to [`value`](Self::value).
    #[inline(always)]
    pub(crate) unsafe fn load(self, index: u32) -> Words {
        let (each, words) =
            (self.item_bytes / 4, Slice::from_raw(self.address, (self.len * (self.item_bytes / 4)).into()));
        // SAFETY: the index is below the length.
        Words(unsafe { [words.read_unchecked(index * each), words.read_unchecked(index * each + each - 1)] })
    }

    #[inline(always)]
    pub(crate) fn value(self, Words([low, last]): Words) -> i64 {
        i64::from(if self.item_bytes == 4 { last >> 31 } else { last }) << 32 | i64::from(low as u32)
    }

    #[inline(always)]
    pub(crate) unsafe fn read(self, index: u32) -> i64 {
        // SAFETY: the same contract.
        self.value(unsafe { self.load(index) })
    }
}

/// The experts, of which each rank has a run. The runs' lengths differ by one at most.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Experts {
    /// How many there are on all ranks.
    pub count: u32,
    /// How many a token picks.
    pub top_k: u32,
}

impl Experts {
    /// The first that `rank` of `ranks` has.
    #[inline(always)]
    pub fn first_on(self, rank: u32, ranks: u32) -> u32 {
        (rank * self.count).div_ceil(ranks.max(1))
    }

    /// The number of `expert` on `rank`, if it is there.
    #[inline(always)]
    pub(crate) fn among_those_on(self, expert: u32, rank: u32, ranks: u32) -> Option<u32> {
        let beyond_start = (expert * ranks).wrapping_sub(rank * self.count);
        (beyond_start < self.count).then(|| beyond_start / ranks.max(1))
    }

    #[inline(always)]
    pub(crate) fn owner(self, expert: u32, ranks: u32) -> u32 {
        expert * ranks / self.count.max(1)
    }
}

/// This rank's tokens' picks. Route `token * top_k + k` is a token's pick `k`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Routes {
    /// Each route's expert, or -1.
    pub ids: Integers,
    /// Each route's weight, or none at all.
    pub weights: Slice<f32>,
    /// Those that there are to pick.
    pub experts: Experts,
    /// How many tokens there are.
    pub tokens: u32,
    /// Not zero if rows are grouped by expert, and zero if by rank.
    pub is_by_expert: u32,
}

/// A route, as it is loaded.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    id: Words,
    pub weight: f32,
}

impl Route {
    /// Its expert, unless it is dropped. Its id has been checked.
    #[inline(always)]
    pub fn expert(self) -> Option<u32> {
        self.id.0[0].try_into().ok()
    }
}

impl Routes {
    /// Route `index`, if it `exists`, or else a dropped one. With no weights, each is 1.
    #[inline(always)]
    pub(crate) unsafe fn load(&self, index: u32, exists: bool) -> Route {
        let mut route = Route { id: Words([-1; 2]), weight: 1.0 };
        // SAFETY: one that exists is in bounds.
        unsafe {
            if exists {
                route.id = self.ids.load(index);
            }
            if exists && !self.weights.is_empty() {
                route.weight = self.weights.read_unchecked(index);
            }
        }
        route
    }

    /// Gives lane `k` of a warp `token`'s pick `k`.
    #[inline(always)]
    pub(crate) unsafe fn of_token(&self, token: u32) -> Route {
        // SAFETY: the token has that many routes.
        unsafe { self.load(token * self.experts.top_k + lane(), lane() < self.experts.top_k) }
    }

    #[inline(always)]
    fn is_in_range(&self, id: Words) -> bool {
        self.ids.value(id).wrapping_add(1) as u64 <= self.experts.count.into()
    }

    /// Checks this lane's route.
    #[inline(always)]
    pub(crate) unsafe fn check(&self, comm: &DevComm, route: Route) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract.
        if self.is_in_range(route.id) { Ok(()) } else { Err(unsafe { self.reject(comm) }) }
    }

    /// Checks this thread's share of all routes, which each block reads. So no block sends a part of a call that another fails.
    #[inline(always)]
    pub(crate) unsafe fn check_all(&self, comm: &DevComm) -> Result<(), Timeout> {
        let (block, Integers { address, len, item_bytes }) = (Block::this(), self.ids);
        let (words, mut largest) = (len * (item_bytes / 4), 0);
        // The last threads come first, as they are the likeliest to have no piece.
        let own = (block.size() - 1 - block.thread_rank()) * FRAGMENT_LEN as u32;
        for first in steps(own, block.size() * FRAGMENT_LEN as u32, words) {
            // SAFETY: see the crate's contract.
            let loaded = unsafe { Fragment::load((address as *const i32).add(first as usize), words - first) }.widen();
            unrolled!(index < FRAGMENT_LEN => {
                // One more than an id, or all ones for a high word that is not the low word's sign.
                let is_high = index % 2 == 1 && item_bytes == 8;
                let differs = u32::from(loaded[index] != loaded[index & !1] >> 31).wrapping_neg();
                largest = largest.max(if is_high { differs } else { (loaded[index] as u32).wrapping_add(1) });
            });
        }
        // SAFETY: see the crate's contract.
        if largest <= self.experts.count { Ok(()) } else { Err(unsafe { self.reject(comm) }) }
    }

    /// Names the first id that is out of range, whichever this thread has found.
    #[inline(always)]
    unsafe fn reject(&self, comm: &DevComm) -> Timeout {
        const MESSAGE: &str =
            "token {} picks expert {}, and there are {} experts; number them from 0, and drop a route with -1";
        let Experts { count, top_k } = self.experts;
        // SAFETY: see the crate's contract.
        unsafe {
            let route = steps(0, 1, self.ids.len).find(|&route| !self.is_in_range(self.ids.load(route))).unwrap_or(0);
            comm.reject(MESSAGE, [(route / top_k.max(1)).into(), self.ids.read(route), count.into()])
        }
    }
}
