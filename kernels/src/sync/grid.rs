//! The barrier between all blocks of a grid, and between those of all ranks.
//!
//! What the blocks add to a counter comes to its top bit, so that flips only with the last of them. Between ranks, the
//! last block then stores the round's number to a flag on every rank.

use crate::abi::{self, GRID_FLAGS};
use crate::arch::order::{Order, Scope};
use crate::arch::{memory, thread, trace};
use crate::coop::{Block, Coop};
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::atomic::Atomic;
use crate::memory::comm::DevComm;
use crate::sync::call_check::NOBODY;
use crate::sync::deadline::{Deadline, await_count};

pub(super) const TURN: u32 = 1 << 31;

/// What this block adds to a counter whose [top bit](TURN) the whole grid flips.
#[inline(always)]
pub(super) fn share_of_turn() -> u32 {
    let block = Block::this();
    if block.index() == 0 { TURN - (block.count() - 1) } else { 1 }
}

/// A barrier for every thread of a grid. The host asks for it with `Requirements::grid_barrier`.
///
/// Its state is in device memory, so graphs can be replayed. Its waits end as an [`LsaBarrier`](crate::LsaBarrier)'s do.
#[derive(Clone, Copy, Debug)]
pub struct GridBarrier(abi::DevComm);

impl GridBarrier {
    /// Opens it, which waits for nothing.
    ///
    /// # Safety
    ///
    /// - `comm` is the one that this kernel was launched with.
    /// - Every thread of the grid makes this call and every later one.
    /// - All blocks can run at the same time, and no other kernel is using the barrier.
    #[inline(always)]
    pub unsafe fn open(&DevComm(comm): &DevComm) -> Self {
        Self(comm)
    }

    /// Waits for all blocks of this rank's grid. What any of them wrote before it, all can read after it.
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the block.
    #[doc(alias = "this_grid")]
    #[inline(always)]
    #[track_caller]
    pub fn sync(&self) -> Result<(), Timeout> {
        let _line = trace::line();
        let (block, mut deadline) = (self.block()?, Deadline::default());
        // SAFETY: the whole block is here, and `comm` is live.
        unsafe {
            block.sync();
            let mut outcome = Ok(());
            if block.thread_rank() == 0 {
                let before = self.arrive();
                outcome = before.map(drop);
                while outcome.is_ok() && (self.counter().load() ^ before.unwrap_or(0)) & TURN == 0 {
                    thread::keep_rolled();
                    if deadline.has_passed(&self.0, NOBODY) {
                        fault::raise_to(self.0.fault_sink, FaultKind::GridTimeout, [self.0.rank.into(), 0]);
                        outcome = Err(Timeout);
                    }
                }
            }
            block.all_ok(outcome)
        }
    }

    /// Waits for all blocks of all ranks of the LSA team, and orders their accesses likewise. The ranks' grids may differ.
    ///
    /// # Errors
    ///
    /// [`Timeout`], on every thread of the block.
    #[inline(always)]
    #[track_caller]
    pub fn sync_ranks(&self) -> Result<(), Timeout> {
        let _line = trace::line();
        let (block, abi::Window { lsa_rank: own, lsa_size: ranks, .. }) = (self.block()?, self.0.resources);
        let flag = |owner: u32, sender: u32| self.0.grid_barrier(owner) + u64::from(GRID_FLAGS + 4 * sender);
        DevComm(self.0).order_aliases();
        // SAFETY: the whole block is here, `comm` is live, and every rank has a flag from each.
        let outcome = unsafe {
            let (mut sender, mut outcome) = (block.thread_rank(), Ok(()));
            let round = if sender < ranks { memory::load_flag::<false>(flag(own, own)).wrapping_add(1) } else { 0 };
            block.sync();
            if block.thread_rank() == 0 {
                let before = self.arrive();
                outcome = before.map(drop);
                if before.is_ok_and(|before| (before ^ before.wrapping_add(share_of_turn())) & TURN != 0) {
                    // It also acquires the other blocks' arrivals.
                    memory::release_fence();
                    for step in 1..=ranks {
                        thread::keep_rolled();
                        memory::store_flag(flag((own + step) % ranks, own), round);
                    }
                }
            }
            while sender < ranks && outcome.is_ok() {
                thread::keep_rolled();
                if await_count::<true>(&self.0, flag(own, sender), round, sender) != 0 {
                    let missing = self.0.world_rank_of(sender);
                    fault::raise_to(self.0.fault_sink, FaultKind::GridTimeout, [missing.into(), 0]);
                    outcome = Err(Timeout);
                }
                sender += block.size();
            }
            block.all_ok(outcome)
        };
        DevComm(self.0).order_aliases();
        outcome
    }

    #[inline(always)]
    fn block(&self) -> Result<Block, Timeout> {
        if self.0.mailbox_base == 0 {
            // SAFETY: `comm` is live.
            unsafe { fault::raise_to(self.0.fault_sink, FaultKind::NoGridBarrier, [0; 2]) };
            return Err(Timeout);
        }
        Ok(Block::this())
    }

    #[inline(always)]
    fn counter(&self) -> Atomic<u32> {
        // SAFETY: the communicator has the counter, which only this rank uses.
        unsafe { Atomic::new(self.0.grid_barrier(self.0.resources.lsa_rank) as *mut u32) }.scope(Scope::Gpu)
    }

    /// Gives the counter's old value. Work that a fault cut short must not look finished.
    #[inline(always)]
    fn arrive(&self) -> Result<u32, Timeout> {
        // SAFETY: `comm` is live.
        let has_failed = unsafe { fault::has_failed(self.0.fault_sink) };
        if has_failed { Err(Timeout) } else { Ok(self.counter().order(Order::Release).fetch_add(share_of_turn())) }
    }
}
