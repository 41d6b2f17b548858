//! Groups of threads that make a call together.

mod exchange;
mod reduce;

use bytemuck::Pod;

pub use self::exchange::Ballot;
use crate::arch::{block_number, thread, thread_number, trace};
use crate::checks;
use crate::fault::{FaultKind, Timeout};

const WARP_THREADS: u32 = 32;

/// A group of threads in one block. All of them must make the same calls.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a group of threads",
    note = "use Thread::this(), Tile::<N>::this(), Warp::this(), WarpSpan::new(..) or Block::this()"
)]
pub trait Coop: Group {
    /// This thread's index in the group.
    fn thread_rank(self) -> u32;

    /// How many threads the group has.
    fn size(self) -> u32;

    /// Waits for the whole group, and makes its earlier writes visible to it.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[track_caller]
    unsafe fn sync(self);

    /// Like [`sync`](Self::sync), and tells whether every thread voted `true`.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[track_caller]
    unsafe fn sync_all(self, vote: bool) -> bool;

    /// Like [`sync`](Self::sync), and gives every thread the same outcome.
    ///
    /// # Errors
    ///
    /// [`Timeout`] if any thread has brought one.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[inline(always)]
    #[track_caller]
    unsafe fn all_ok(self, outcome: Result<(), Timeout>) -> Result<(), Timeout> {
        // SAFETY: the same contract.
        if unsafe { self.sync_all(outcome.is_ok()) } { Ok(()) } else { Err(Timeout) }
    }

    /// Combines one value of up to 8 bytes from each thread, and gives all threads the result.
    ///
    /// Neighbours are combined in pairs, then those results in pairs, and so on, with the lower
    /// threads' on the left. So the bits depend only on the values and the group's size.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[inline(always)]
    unsafe fn reduce<V: Pod>(self, value: V, op: impl Fn(V, V) -> V) -> V {
        // SAFETY: the same contract.
        unsafe { reduce::among_warps(self, value, op) }
    }

    /// The `value`, of up to 8 bytes, of the thread whose rank is `from` modulo the group's size. Each thread may ask
    /// another. A kernel that shuffles in a block or a span takes 8 KiB of shared memory.
    ///
    /// Like the calls below, it is no [`sync`](Self::sync): it need not order memory.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[inline(always)]
    #[track_caller]
    unsafe fn shuffle<V: Pod>(self, value: V, from: u32) -> V {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { exchange::shuffle(self, value, from) }
    }

    /// Like [`shuffle`](Self::shuffle) where all threads ask the same one, and without its shared memory.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[inline(always)]
    #[track_caller]
    unsafe fn broadcast<V: Pod>(self, value: V, from: u32) -> V {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { exchange::broadcast(self, value, from) }
    }

    /// Counts the threads that vote `true`.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[inline(always)]
    #[track_caller]
    unsafe fn ballot(self, vote: bool) -> Ballot {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { exchange::ballot(self, vote) }
    }

    /// Combines the values, of up to 8 bytes, from the first thread's to this one's, with the lower threads' on the
    /// left. `op` is associative. The bits depend only on the values.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[inline(always)]
    #[track_caller]
    unsafe fn inclusive_scan<V: Pod>(self, value: V, op: impl Fn(V, V) -> V) -> V {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { exchange::scan(self, value, op).0 }
    }

    /// The same without this thread's own value. The first thread gets `empty`.
    ///
    /// # Safety
    ///
    /// Every thread of the group makes the call.
    #[inline(always)]
    #[track_caller]
    unsafe fn exclusive_scan<V: Pod>(self, value: V, empty: V, op: impl Fn(V, V) -> V) -> V {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { exchange::scan(self, value, op).1.unwrap_or(empty) }
    }

    /// The same group with up to `PACKS` 16-byte loads in flight per thread, instead of 16. Fewer
    /// give less bandwidth and take fewer registers: with 8 a call fits in 64. Results do not depend on it.
    #[inline(always)]
    fn unroll<const PACKS: usize>(self) -> Unrolled<Self, PACKS> {
        const { assert!(PACKS >= 1 && PACKS <= 16, "the unroll counts 16-byte packs, from 1 to 16") };
        Unrolled(self)
    }
}

/// Seals [`Coop`].
pub trait Group: Copy {
    const UNROLL: usize = 16;
    /// How many of its threads access memory together.
    const LANES: u32 = WARP_THREADS;
    /// Whether it is sure to be within one warp.
    const IS_TILE: bool = false;
}

/// All threads of this block, whatever its shape.
#[doc(alias = "ncclCoopCta")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Block;

impl Block {
    /// The block that the calling thread is in.
    #[inline(always)]
    pub fn this() -> Self {
        Self
    }

    /// This block's index in the grid, with x running fastest.
    #[inline(always)]
    pub fn index(self) -> u32 {
        block_number()
    }

    /// How many blocks the grid has.
    #[inline(always)]
    pub fn count(self) -> u32 {
        let [x, y, z] = thread::grid_shape();
        x * y * z
    }

    /// This block's shared memory, which has the launch's `Grid::shared_bytes` and is aligned to
    /// 16 bytes. It starts out with any bits. [`shared_memory`](Self::shared_memory) gives checked slices of it.
    #[inline(always)]
    #[track_caller]
    pub fn shared<T>(self) -> *mut T {
        let _line = trace::line();
        thread::raw_shared() as *mut T
    }
}

impl Group for Block {}

impl Coop for Block {
    #[inline(always)]
    fn thread_rank(self) -> u32 {
        thread_number()
    }

    #[inline(always)]
    fn size(self) -> u32 {
        let [x, y, z] = thread::block_shape();
        x * y * z
    }

    #[inline(always)]
    unsafe fn sync(self) {
        // SAFETY: the caller brings the whole block.
        unsafe { thread::sync_block() }
    }

    #[inline(always)]
    unsafe fn sync_all(self, vote: bool) -> bool {
        // SAFETY: the caller brings the whole block.
        unsafe { thread::vote_block(vote) }
    }
}

/// `N` consecutive threads of a warp, where `N` is a power of two up to 32. The last tile of a
/// block is smaller if the block's size is no multiple of `N`.
#[doc(alias = "ncclCoopTile")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tile<const N: u32>;

/// One thread alone.
#[doc(alias = "ncclCoopThread")]
pub type Thread = Tile<1>;

/// The threads of one warp.
#[doc(alias = "ncclCoopWarp")]
pub type Warp = Tile<32>;

impl<const N: u32> Tile<N> {
    /// The tile that the calling thread is in.
    #[inline(always)]
    pub fn this() -> Self {
        const { assert!(N.is_power_of_two() && N <= WARP_THREADS, "a tile has 1, 2, 4, 8, 16 or 32 threads") };
        Self
    }

    /// This tile's index in its block.
    #[inline(always)]
    pub fn index(self) -> u32 {
        Block.thread_rank() / N
    }

    #[inline(always)]
    fn lanes(self) -> u32 {
        u32::MAX >> (WARP_THREADS - self.size()) << (self.index() * N % WARP_THREADS)
    }
}

impl<const N: u32> Group for Tile<N> {
    const LANES: u32 = N;
    const IS_TILE: bool = true;
}

impl<const N: u32> Coop for Tile<N> {
    #[inline(always)]
    fn thread_rank(self) -> u32 {
        Block.thread_rank() % N
    }

    #[inline(always)]
    fn size(self) -> u32 {
        if N == 1 { 1 } else { N.min(Block.size() - self.index() * N) }
    }

    #[inline(always)]
    unsafe fn sync(self) {
        if N > 1 {
            // SAFETY: the caller brings the whole tile.
            unsafe { thread::sync_lanes(self.lanes()) }
        }
    }

    #[inline(always)]
    unsafe fn sync_all(self, vote: bool) -> bool {
        // SAFETY: the caller brings the whole tile.
        if N == 1 { vote } else { unsafe { thread::vote_lanes(self.lanes(), vote) } }
    }

    #[inline(always)]
    unsafe fn reduce<V: Pod>(self, value: V, op: impl Fn(V, V) -> V) -> V {
        // SAFETY: the caller brings the whole tile.
        unsafe { reduce::among_lanes(self, self.size(), value, &op) }
    }
}

/// A warp that is known to have all 32 threads. Its shuffles and ballots are one instruction each, where a [`Warp`]'s first
/// work out which lanes there are.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WholeWarp;

impl WholeWarp {
    /// The warp that the calling thread is in. Calls on it are sound only if the block has all of that.
    #[inline(always)]
    pub fn this() -> Self {
        Self
    }

    /// This warp's index in its block.
    #[inline(always)]
    pub fn index(self) -> u32 {
        Warp::this().index()
    }
}

impl Group for WholeWarp {
    const IS_TILE: bool = true;
}

impl Coop for WholeWarp {
    #[inline(always)]
    fn thread_rank(self) -> u32 {
        Warp::this().thread_rank()
    }

    #[inline(always)]
    fn size(self) -> u32 {
        WARP_THREADS
    }

    #[inline(always)]
    unsafe fn sync(self) {
        // SAFETY: the caller brings the whole warp.
        unsafe { thread::sync_lanes(u32::MAX) }
    }

    #[inline(always)]
    unsafe fn sync_all(self, vote: bool) -> bool {
        // SAFETY: the caller brings the whole warp.
        unsafe { thread::vote_lanes(u32::MAX, vote) }
    }

    #[inline(always)]
    unsafe fn reduce<V: Pod>(self, value: V, op: impl Fn(V, V) -> V) -> V {
        // SAFETY: the caller brings the whole warp.
        unsafe { reduce::among_lanes(Warp::this(), WARP_THREADS, value, &op) }
    }
}

/// Consecutive warps of a block, for kernels whose warps have different jobs.
///
/// The hardware counts a span's warps. If a whole warp of it returns or panics, the others may wait
/// at their next sync for ever.
#[doc(alias = "ncclCoopWarpSpan")]
#[derive(Clone, Copy, Debug)]
pub struct WarpSpan {
    first_thread: u32,
    threads: u32,
    hardware_barrier: u32,
}

impl WarpSpan {
    /// The `warps` warps from `first_warp` on, of which the calling thread's is one. The span stops
    /// at the block's last thread.
    ///
    /// `id`, from 0 to 14, picks a hardware barrier: spans that are in use together need different ones.
    #[inline(always)]
    pub fn new(first_warp: u32, warps: u32, id: u32) -> Self {
        let warp = Warp::this().index();
        let member = checks::require(warp.wrapping_sub(first_warp) < warps, FaultKind::NotInSpan, [warp, first_warp]);
        if !(member && checks::require(id < 15, FaultKind::SpanId, [id, 14])) {
            thread::exit();
        }
        let first_thread = first_warp * WARP_THREADS;
        let threads = warps.saturating_mul(WARP_THREADS).min(Block.size() - first_thread);
        Self { first_thread, threads, hardware_barrier: id + 1 }
    }
}

impl Group for WarpSpan {}

impl Coop for WarpSpan {
    #[inline(always)]
    fn thread_rank(self) -> u32 {
        Block.thread_rank() - self.first_thread
    }

    #[inline(always)]
    fn size(self) -> u32 {
        self.threads
    }

    #[inline(always)]
    unsafe fn sync(self) {
        // SAFETY: the caller brings the whole span.
        unsafe { thread::sync_warps(self.hardware_barrier, self.threads) }
    }

    #[inline(always)]
    unsafe fn sync_all(self, vote: bool) -> bool {
        // SAFETY: the caller brings the whole span.
        unsafe { thread::vote_warps(self.hardware_barrier, self.threads, vote) }
    }
}

/// A group with its own unroll, from [`Coop::unroll`].
#[derive(Clone, Copy, Debug)]
pub struct Unrolled<C, const PACKS: usize>(C);

impl<C: Coop, const PACKS: usize> Group for Unrolled<C, PACKS> {
    const UNROLL: usize = PACKS;
    const LANES: u32 = C::LANES;
    const IS_TILE: bool = C::IS_TILE;
}

impl<C: Coop, const PACKS: usize> Coop for Unrolled<C, PACKS> {
    #[inline(always)]
    fn thread_rank(self) -> u32 {
        self.0.thread_rank()
    }

    #[inline(always)]
    fn size(self) -> u32 {
        self.0.size()
    }

    #[inline(always)]
    unsafe fn sync(self) {
        // SAFETY: the same contract.
        unsafe { self.0.sync() }
    }

    #[inline(always)]
    unsafe fn sync_all(self, vote: bool) -> bool {
        // SAFETY: the same contract.
        unsafe { self.0.sync_all(vote) }
    }

    #[inline(always)]
    unsafe fn reduce<V: Pod>(self, value: V, op: impl Fn(V, V) -> V) -> V {
        // SAFETY: the same contract.
        unsafe { self.0.reduce(value, op) }
    }
}
