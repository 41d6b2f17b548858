//! A warp's work: a piece of a row, and the places that it goes to or comes from.

use symfuse_kernels::*;

use crate::{MAX_EXPERTS, MAX_TOP_K};

/// What a warp moves with one instruction. A piece is a multiple of that, but for a row's last.
pub const PIECE_BYTES: u32 = 512;

/// The shared memory of a block of `threads`.
pub const fn shared_bytes(threads: u32) -> u32 {
    4 * MAX_EXPERTS + threads / 32 * MAX_TOP_K * size_of::<Stop>() as u32
}

/// A word of shared memory for each expert.
#[inline(always)]
pub fn expert_words() -> SliceMut<u32> {
    SliceMut::from_raw(Block::this().shared::<u32>() as u64, MAX_EXPERTS.into())
}

/// The bytes from `start` on of one row.
#[derive(Clone, Copy)]
pub struct Piece {
    pub row: u32,
    pub start: u32,
    pub bytes: u32,
}

impl Piece {
    /// Its address among the rows of `row_bytes` at `rows`.
    #[inline(always)]
    pub fn at(self, rows: u64, row_bytes: u32) -> u64 {
        rows + u64::from(self.row) * u64::from(row_bytes) + u64::from(self.start)
    }
}

/// This warp's pieces of `rows` rows. Rows are cut only if there are warps to spare, and neighbouring pieces go to
/// different blocks.
#[inline(always)]
pub fn pieces(rows: u32, row_bytes: u32) -> impl Iterator<Item = Piece> {
    let block = Block::this();
    let (own, warps) = (Warp::this().index() * block.count() + block.index(), block.size() / 32 * block.count());
    let cuts = (warps / rows.max(1)).min(row_bytes.div_ceil(PIECE_BYTES)).max(1);
    let length = row_bytes.div_ceil(cuts).next_multiple_of(PIECE_BYTES);
    let start = own % cuts * length;
    let (rows, bytes) = if start < row_bytes { (rows, length.min(row_bytes - start)) } else { (0, 0) };
    steps(own / cuts, warps, rows).map(move |row| Piece { row, start, bytes })
}

/// One place of a piece.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Stop {
    pub address: u64,
    pub weight: f32,
    /// The rank or the row that it is on.
    pub index: u32,
}

impl Stop {
    #[inline(always)]
    pub fn new(address: u64, index: u32) -> Self {
        Self { address, weight: 1.0, index }
    }
}

/// All places of a piece, in the warp's shared memory.
#[derive(Clone, Copy)]
pub struct Stops {
    first: *mut Stop,
    pub count: u32,
}

impl Stops {
    /// Lists those that the warp's lanes bring, in their order and in place of the warp's last list.
    #[inline(always)]
    pub unsafe fn gather(own: Option<Stop>) -> Self {
        let warp = Warp::this();
        // SAFETY: the whole warp is here, up to `MAX_TOP_K` lanes bring one, and the syncs fence the writes off.
        unsafe {
            let lists = Block::this().shared::<u32>().add(MAX_EXPERTS as usize).cast::<Stop>();
            let (first, ballot) = (lists.add((warp.index() * MAX_TOP_K) as usize), warp.ballot(own.is_some()));
            warp.sync();
            if let Some(own) = own {
                first.add(ballot.before as usize).write(own);
            }
            warp.sync();
            Self { first, count: ballot.count }
        }
    }

    #[inline(always)]
    pub unsafe fn get(self, index: u32) -> Stop {
        // SAFETY: the index is below the count.
        unsafe { self.first.add(index as usize).read() }
    }

    /// As an operand of the primitives, if there are any.
    #[inline(always)]
    pub unsafe fn pointers<T: Element>(self) -> FromFn<impl Fn(u32) -> GlobalPtr<T>> {
        // SAFETY: the primitives keep below the count.
        from_fn(self.count, move |index| GlobalPtr::new(unsafe { self.get(index) }.address))
    }

    /// Loads `bytes` once, and stores them to every stop.
    #[inline(always)]
    pub unsafe fn copy(self, from: u64, bytes: u32) {
        if self.count > 0 {
            // SAFETY: the caller's ranges are valid, and this warp's alone.
            unsafe {
                lsa_reduce_sum_copy(Warp::this().unroll::<8>(), GlobalPtr::<u8>::new(from), self.pointers(), bytes)
            }
        }
    }

    /// The same for a row's `count` scales. `place` has their address for a stop's index.
    #[inline(always)]
    pub unsafe fn copy_scales(self, from: Slice<f32>, row: u32, count: u32, place: impl Fn(u32) -> SliceMut<f32>) {
        for group in steps(Warp::this().thread_rank(), 32, count) {
            // SAFETY: the same contract.
            unsafe {
                let scale = from.read_unchecked(u64::from(row) * u64::from(count) + u64::from(group));
                steps(0, 1, self.count).for_each(|stop| place(self.get(stop).index).write_unchecked(group, scale));
            }
        }
    }
}

/// This thread's share of `0..count`, which the blocks of a turn share. The last warps come first, as they are the likeliest
/// to have no piece.
#[inline(always)]
pub fn share(count: u32, Turn { index, of }: Turn) -> impl Iterator<Item = u32> {
    let (block, warp) = (Block::this(), Warp::this());
    let first = ((block.size() / 32 - 1 - warp.index()) * of + index) * 32 + warp.thread_rank();
    steps(first, block.size() * of, count)
}

/// `(first..end).step_by(step)` would divide to count them.
#[inline(always)]
pub fn steps(mut next: u32, step: u32, end: u32) -> impl Iterator<Item = u32> {
    core::iter::from_fn(
        #[inline(always)]
        move || {
            keep_rolled();
            let own = next;
            next += step;
            (own < end).then_some(own)
        },
    )
}
