//! A reduce-scatter that sums each tile as soon as all ranks have produced it.
//!
//! Tile `t` belongs to rank `t % ranks`, where it has signal `t / ranks`.

use symfuse_kernels::*;

/// The elements in a tile.
pub const TILE: u32 = 16 << 10;

kernel! {
    /// Stands for a matrix product: `steps` of arithmetic for each element, which comes to `rank + index % 7`.
    #[max_threads(512)]
    pub unsafe fn produce(comm: DevComm, partial: SymPtr<f32>, ready: SymPtr<Signal>, tiles: u32, steps: u32) {
        let (block, team) = (Block::this(), comm.lsa_team());
        for tile in (block.index()..tiles).step_by(block.count() as usize) {
            // SAFETY: the blocks' tiles are disjoint, and nobody reads one before its signal.
            unsafe {
                for index in (tile * TILE + block.thread_rank()..(tile + 1) * TILE).step_by(block.size() as usize) {
                    let half = (team.rank() + index % 7) as f32 / 2.0;
                    partial.local_slice().write(index, (0..steps).fold(0.0, |value, _| mul_add(value, 0.5, half)));
                }
                Signals::open(block, &comm, ready).add(tile % team.size(), tile / team.size(), 1);
            }
        }
    }

    /// Fills `sums` with this rank's tiles. It ends when no rank reads `partial` any more.
    #[max_threads(512)]
    pub unsafe fn reduce_scatter(
        comm: DevComm, partial: SymPtr<f32>, ready: SymPtr<Signal>, sums: SliceMut<f32>,
    ) -> Result<(), Timeout> {
        let (block, team) = (Block::this(), comm.lsa_team());
        // SAFETY: each tile has one block, which reads it after all ranks' signals.
        unsafe {
            for own in (block.index()..sums.len() as u32 / TILE).step_by(block.count() as usize) {
                Signals::open(block, &comm, ready).take(own, team.size())?;
                let sources = partial.add(((own * team.size() + team.rank()) * TILE).into()).over(team);
                lsa_reduce_sum_copy(block, sources, sums.part(own * TILE, TILE), TILE);
            }
            LsaBarrier::open(block, &comm, block.index()).sync()
        }
    }
}
