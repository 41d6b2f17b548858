//! A tensor-parallel MLP layer, `down · relu(up · x) + bias`, in one launch.

use symfuse_kernels::*;

/// The length of the input and of the output.
pub const WIDTH: u32 = 192;
/// How many hidden units each rank has.
pub const UNITS: u32 = 40;

/// Stores `finish` of each of `rows` rows' product with `vector`. The block's warps take the rows in turn.
///
/// # Safety
///
/// The whole block makes the call, and `matrix` has `rows` rows as long as `vector`'s `columns`.
#[inline(always)]
unsafe fn multiply(matrix: *const f32, vector: *const f32, [rows, columns]: [u32; 2], finish: impl Fn(usize, f32)) {
    let (warp, mut row) = (Warp::this(), Warp::this().index());
    while row < rows {
        // SAFETY: the same contract.
        unsafe {
            let product = |column: u32| *matrix.add((row * columns + column) as usize) * *vector.add(column as usize);
            let own: f32 = (warp.thread_rank()..columns).step_by(32).map(product).sum();
            let total = warp.reduce(own, |a, b| a + b);
            if warp.thread_rank() == 0 {
                finish(row as usize, total);
            }
        }
        row += Block::this().size() / 32;
    }
}

kernel! {
    /// `up` has this rank's `UNITS` rows, and `down` its `UNITS` columns. The blocks, of whole warps,
    /// divide `WIDTH`, and each needs shared memory for the units.
    #[max_threads(256)]
    pub unsafe fn mlp(
        comm: DevComm, x: SymPtr<f32>, up: SymPtr<f32>, down: SymPtr<f32>, bias: SymPtr<f32>,
        partial: SymPtr<f32>, y: SymPtr<f32>,
    ) -> Result<(), Timeout> {
        let block = Block::this();
        let (units, rows) = (block.shared::<f32>(), WIDTH / block.count());
        let first = u64::from(block.index() * rows);
        let (down, bias, partial) = (down.add(first * u64::from(UNITS)), bias.add(first), partial.add(first));
        // SAFETY: the blocks' rows are disjoint, and peers read `partial` only between the barriers.
        unsafe {
            let mut barrier = LsaBarrier::open(block, &comm, block.index());
            multiply(up.local(), x.local(), [UNITS, WIDTH], |unit, sum| units.add(unit).write(sum.max(0.0)));
            block.sync();
            multiply(down.local(), units, [rows, UNITS], |row, sum| partial.local().add(row).write(sum));
            // Each block goes on as soon as its own rows are ready on all ranks.
            barrier.sync()?;
            let add_bias = hooks(Sum).after(|sum: f32, row| sum + *bias.add(row).local());
            lsa_reduce_map_copy(block.unroll::<4>(), partial.over(&comm), y.add(first).local(), add_bias, rows);
            barrier.sync()
        }
    }
}
