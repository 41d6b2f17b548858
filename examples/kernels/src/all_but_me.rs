//! A closure picks the sources.

use symfuse_kernels::*;

kernel! {
    /// Sums the other ranks' `input` into this rank's `output`. It takes one block, and two ranks or more.
    #[max_threads(256)]
    pub unsafe fn all_but_me(
        comm: DevComm, input: SymPtr<i32>, output: SymPtr<i32>, count: u32,
    ) -> Result<(), Timeout> {
        let (block, team) = (Block::this(), comm.lsa_team());
        let others = from_fn(team.size() - 1, |index| input.peer(team, index + u32::from(index >= team.rank())));
        // SAFETY: both buffers have `count` elements, and no rank changes its input between the barriers.
        unsafe {
            let mut barrier = LsaBarrier::open(block, &comm, 0);
            barrier.sync()?;
            lsa_reduce_sum(block, others, output.local(), count);
            barrier.sync()
        }
    }
}
