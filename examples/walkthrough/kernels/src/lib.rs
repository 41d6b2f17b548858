#![no_std]

use symfuse_kernels::*;

kernel! {
    /// Each block of each rank takes `share` elements, and hands the result to every rank.
    #[max_threads(256)]
    pub unsafe fn bias_relu(
        comm: DevComm, parts: SymPtr<f32>, bias: SymPtr<f32>, output: SymPtr<bf16>, share: u64,
    ) -> Result<(), Timeout> {
        let (block, team) = (Block::this(), comm.lsa_team());
        let start = u64::from(block.index() * team.size() + team.rank()) * share;
        // SAFETY: the shares are disjoint, and the barriers fence them off from other work.
        unsafe {
            let epilogue = hooks(Sum).after(|sum: f32, index| (sum + *bias.add(start + index).local()).max(0.0));
            let mut barrier = LsaBarrier::open(block, &comm, block.index());
            barrier.sync()?;
            lsa_reduce_map_copy(block, parts.add(start).over(team), output.add(start).over(team), epilogue, share);
            barrier.sync()
        }
    }
}
