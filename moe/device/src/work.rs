//! How the warps share the rows out, and visit a piece's places.

use core::iter;

use symfuse_kernels::*;

use crate::MAX_EXPERTS;

/// What a warp moves with one instruction.
const LINE_BYTES: u32 = 512;

/// A word of shared memory for each expert.
#[inline(always)]
pub fn expert_words() -> SliceMut<u32> {
    SliceMut::from_raw(Block::this().shared::<u32>() as u64, MAX_EXPERTS.into())
}

#[inline(always)]
pub fn lane() -> u32 {
    WholeWarp::this().thread_rank()
}

/// `(next..end).step_by(step)`, which would divide to count them.
#[inline(always)]
pub fn steps(mut next: u32, step: u32, end: u32) -> impl Iterator<Item = u32> {
    iter::from_fn(move || {
        keep_rolled();
        let own = next;
        next += step;
        (own < end).then_some(own)
    })
}

/// This thread's share of `0..count`, which the blocks of a turn share. A block's middle warps come first, as in a short call
/// its first have the pieces and its last the barrier.
#[inline(always)]
pub fn share(count: u32, Turn { index, of }: Turn) -> impl Iterator<Item = u32> {
    let (size, warp) = (Block::this().size(), WholeWarp::this().index());
    let place = if warp < size / 64 { warp + size / 32 - size / 64 } else { warp - size / 64 };
    steps((place * of + index) * 32 + lane(), of * size, count)
}

/// The bytes from `start` on of one row.
#[derive(Clone, Copy)]
pub struct Piece {
    pub row: u32,
    pub start: u32,
    pub bytes: u32,
}

impl Piece {
    /// Where it is in row `row` of those of `row_bytes` at `rows`.
    #[inline(always)]
    pub fn in_row<T>(self, rows: *const T, row: u32, row_bytes: u32) -> *mut T {
        (rows as u64 + u64::from(row) * u64::from(row_bytes) + u64::from(self.start)) as *mut T
    }
}

#[inline(always)]
fn warps() -> u32 {
    Block::this().size() / 32 * Block::this().count()
}

/// This warp's pieces of `length` of `rows` rows. Neighbours go to different blocks, so together they sweep the memory in order.
#[inline(always)]
pub fn pieces(rows: u32, row_bytes: u32, length: u32) -> impl Iterator<Item = Piece> {
    let (block, cuts) = (Block::this(), row_bytes.div_ceil(length.max(1)).max(1));
    let own = WholeWarp::this().index() * block.count() + block.index();
    // Pinned, the divisions are over before the wait for earlier kernels is.
    let [mut row, mut cut, more_rows, more_cuts] = [own / cuts, own % cuts, warps() / cuts, warps() % cuts].map(pinned);
    iter::from_fn(move || {
        let piece =
            (row < rows).then(|| Piece { row, start: cut * length, bytes: length.min(row_bytes - cut * length) });
        (row, cut) = (row + more_rows, cut + more_cuts);
        (row, cut) = if cut < cuts { (row, cut) } else { (row + 1, cut - cuts) };
        piece
    })
}

/// The length of piece that gives each warp one, or that of a row if there are more rows than warps.
#[inline(always)]
pub fn even_length(rows: u32, row_bytes: u32) -> u32 {
    row_bytes.div_ceil((warps() / rows.max(1)).max(1)).next_multiple_of(LINE_BYTES)
}

/// The pieces of that length, for work in which a piece takes long to route.
#[inline(always)]
pub fn long_pieces(rows: u32, row_bytes: u32) -> impl Iterator<Item = Piece> {
    pieces(rows, row_bytes, even_length(rows, row_bytes))
}

/// The different keys that a warp's lanes have, each with the first lane that has it, in those lanes' order.
#[derive(Clone, Copy)]
pub struct Distinct {
    key: u32,
    /// The lanes whose keys are yet to come.
    pub lanes: u32,
}

impl Distinct {
    /// # Safety
    ///
    /// The whole warp makes this call, and takes each step.
    #[inline(always)]
    pub unsafe fn of(key: Option<u32>) -> Self {
        // SAFETY: the same contract.
        Self { key: key.unwrap_or(0), lanes: unsafe { WholeWarp::this().ballot(key.is_some()) }.lanes }
    }
}

impl Iterator for Distinct {
    type Item = (u32, u32);

    #[inline(always)]
    fn next(&mut self) -> Option<(u32, u32)> {
        let (warp, first) = (WholeWarp::this(), self.lanes.trailing_zeros());
        // SAFETY: the contract of `of`.
        (self.lanes != 0).then(|| unsafe {
            let key = warp.broadcast(self.key, first);
            self.lanes &= !warp.ballot(self.key == key).lanes;
            (key, first)
        })
    }
}

/// Has the warp copy a piece of a row, at any alignment.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, bytes: u32) {
    // SAFETY: the caller's ranges are valid, and this warp's alone.
    unsafe { lsa_copy(WholeWarp::this().unroll::<8>(), from, to, bytes) }
}

/// The same for the `count` scales of row `from_row`.
#[inline(always)]
pub unsafe fn copy_scales(from: Slice<f32>, from_row: u32, to: SliceMut<f32>, to_row: u32, count: u32) {
    for group in steps(lane(), 32, count) {
        let [from_index, to_index] = [from_row, to_row].map(|row| u64::from(row) * u64::from(count) + u64::from(group));
        // SAFETY: the same contract.
        unsafe { to.write_unchecked(to_index, from.read_unchecked(from_index)) };
    }
}
