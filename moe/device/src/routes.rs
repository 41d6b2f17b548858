//! Which experts the tokens pick, and which ranks have those.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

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

impl Integers {
    #[inline(always)]
    pub(crate) unsafe fn read(self, index: u32) -> i64 {
        // SAFETY: the index is below the length.
        unsafe {
            match self.item_bytes {
                4 => Slice::<i32>::from_raw(self.address, self.len.into()).read_unchecked(index).into(),
                _ => Slice::from_raw(self.address, self.len.into()).read_unchecked(index),
            }
        }
    }

    /// Begins to fetch as many as the first cache holds with ease.
    #[inline(always)]
    pub(crate) unsafe fn prefetch(self) {
        // SAFETY: see the crate's contract.
        unsafe { prefetch(Block::this(), self.address as *const u8, self.len.min(1 << 14) * self.item_bytes) }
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

impl Routes {
    /// Every block reads all ids, so none goes on with its share of a call that another would fail.
    #[inline(always)]
    pub(crate) unsafe fn check(&self, comm: &DevComm) -> Result<(), Timeout> {
        let (block, Experts { count, top_k }) = (Block::this(), self.experts);
        let (mut route, mut first_bad) = (block.thread_rank(), u32::MAX);
        // SAFETY: see the crate's contract. The whole block is here.
        unsafe {
            while route < self.ids.len {
                if !(-1..count.into()).contains(&self.ids.read(route)) {
                    first_bad = first_bad.min(route);
                }
                route += block.size();
            }
            if block.sync_all(first_bad == u32::MAX) {
                return Ok(());
            }
            let route = block.reduce(first_bad, u32::min);
            let values = [(route / top_k.max(1)).into(), self.ids.read(route), count.into()];
            Err(comm.reject(
                "token {} picks expert {}, and there are {} experts; number them from 0, and drop a route with -1",
                values,
            ))
        }
    }

    /// The expert of a route that has been checked, unless it is dropped.
    #[inline(always)]
    pub(crate) unsafe fn expert(&self, route: u32) -> Option<u32> {
        // SAFETY: see the crate's contract.
        u32::try_from(unsafe { self.ids.read(route) }).ok()
    }

    /// Gives lane `k` of a warp the rank of `token`'s pick `k`.
    #[inline(always)]
    pub(crate) unsafe fn rank(&self, token: u32, ranks: u32) -> Option<u32> {
        let (lane, top_k) = (Warp::this().thread_rank(), self.experts.top_k);
        // SAFETY: the token has that route.
        let expert = if lane < top_k { unsafe { self.expert(token * top_k + lane) } } else { None };
        expert.map(|expert| self.experts.owner(expert, ranks))
    }

    /// The same, unless an earlier pick has that rank.
    #[inline(always)]
    pub(crate) unsafe fn distinct_rank(&self, token: u32, ranks: u32) -> Option<u32> {
        let (Experts { count, top_k }, first) = (self.experts, token * self.experts.top_k);
        // SAFETY: the token has these routes.
        unsafe {
            let (rank, mut is_first) = (self.rank(token, ranks)?, true);
            for route in first..first + top_k {
                // This is `owner` without its division.
                let is_there = (self.ids.read(route) as u32).wrapping_mul(ranks).wrapping_sub(rank * count) < count;
                is_first &= !is_there | (route >= first + Warp::this().thread_rank());
            }
            is_first.then_some(rank)
        }
    }
}
