#![no_std]

use symfuse_kernels::*;

support_kernels!();

kernel! {
    /// Each block of each rank takes a share of `count` elements, and hands the result to every rank.
    #[max_threads(256)]
    pub unsafe fn clipped_mean(
        comm: DevComm, send: SymPtr<f32>, recv: SymPtr<bf16>, count: u64, limit: f32,
    ) -> Result<(), Timeout> {
        let (block, team) = (Block::this(), comm.lsa_team());
        let share = count.div_ceil(u64::from(block.count() * team.size())).next_multiple_of(256);
        let start = count.min(u64::from(block.index() * team.size() + team.rank()) * share);
        let clip = hooks(Sum).after(|sum: f32, _| match div(sum, team.size() as f32) {
            mean if mean.abs() > limit => limit.copysign(mean),
            mean => mean,
        });
        // SAFETY: the shares are disjoint, and the barriers fence them off. The first fails if the ranks disagree.
        unsafe {
            let mut barrier = LsaBarrier::open(block, &comm, block.index());
            barrier.sync()?;
            let (from, to) = (send.add(start).over(team), recv.add(start).over(team));
            lsa_reduce_map_copy(block, from, to, clip, share.min(count - start));
            barrier.sync()
        }
    }
}
