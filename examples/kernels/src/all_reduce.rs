//! A minimal all-reduce.

use symfuse_kernels::*;

kernel! {
    /// Each block of each rank sums `share` elements, and hands the result to every rank.
    #[max_threads(256)]
    pub unsafe fn all_reduce(comm: DevComm, data: SymPtr<f32>, share: u64) -> Result<(), Timeout> {
        let (block, team) = (Block::this(), comm.lsa_team());
        let mine = data.add(u64::from(block.index() * team.size() + team.rank()) * share).over(team);
        // SAFETY: the shares are disjoint, and the barriers fence them off from other work.
        unsafe {
            let mut barrier = LsaBarrier::open(block, &comm, block.index());
            barrier.sync()?;
            lsa_reduce_sum_copy(block, mine, mine, share);
            barrier.sync()
        }
    }
}
