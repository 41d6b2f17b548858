//! Kernels as a user writes them, which know nothing of the checks around them.

use symfuse_kernels::{Block, DevComm, LsaBarrier, SymPtr, Timeout, kernel, lsa_reduce_sum_copy, support_kernels};

support_kernels!();

#[inline(always)]
unsafe fn sum(comm: &DevComm, send: SymPtr<u32>, recv: SymPtr<u32>, count: u64) -> Result<(), Timeout> {
    let (block, team) = (Block::this(), comm.lsa_team());
    let share = count.div_ceil(u64::from((block.count() * team.size()).max(1)));
    let start = count.min(u64::from(block.index() * team.size() + team.rank()) * share);
    let mut barrier = LsaBarrier::open(block, comm, block.index());
    barrier.sync()?;
    lsa_reduce_sum_copy(block, send.add(start).over(team), recv.add(start).over(team), share.min(count - start));
    barrier.sync()
}

kernel! {
    #[max_threads(256)]
    pub unsafe fn own_sum(comm: DevComm, send: SymPtr<u32>, recv: SymPtr<u32>, count: u64) -> Result<(), Timeout> {
        sum(&comm, send, recv, count)
    }

    /// Rank 1 never comes to the barrier. It drops the error, as a careless kernel does.
    #[max_threads(256)]
    pub unsafe fn sum_without_rank_1(comm: DevComm, send: SymPtr<u32>, recv: SymPtr<u32>, count: u64) {
        if comm.lsa_team().rank() != 1 {
            let _ = sum(&comm, send, recv, count);
        }
    }
}
