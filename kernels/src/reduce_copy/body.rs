//! The hot loop, which moves 16-byte packs.
//!
//! The lanes of a warp take neighbouring packs, and `PACKS` such rows in a run make its tile. So a
//! thread's packs lie a constant apart, and one address register serves them all.
//!
//! A thread loads its packs of `SOURCES` sources at once, folds them, and issues the next tile's
//! loads before it stores, so that loads are nearly always in flight.

use core::marker::PhantomData;
use core::ops::Range;

use super::Call;
use crate::arch::{thread, unrolled};
use crate::op::Fold;
use crate::operand::Operand;
use crate::pack::{PACK_BYTES, Pack};
use crate::pointer::{Load, Pointer, Store};
use crate::{Coop, Element};

const MAX_UNROLL: usize = 16;

/// How packs are reached. The contract of each access: the pack is in the call's body.
pub trait Access {
    /// How many loads one pack takes.
    const LOADS: usize;
    type Loaded: Copy + Default;

    unsafe fn load(source: impl Load, offset: u64) -> Self::Loaded;
    fn unpack(loaded: Self::Loaded, source: impl Load, offset: u64) -> Pack;
    unsafe fn store(destination: impl Store, offset: u64, pack: Pack);
}

/// All pointers agree modulo 16.
pub struct Aligned;

impl Access for Aligned {
    const LOADS: usize = 1;
    type Loaded = Pack;

    #[inline(always)]
    unsafe fn load(source: impl Load, offset: u64) -> Pack {
        // SAFETY: every pointer is aligned in the body.
        unsafe { source.load_pack(offset) }
    }

    #[inline(always)]
    fn unpack(loaded: Pack, _: impl Load, _: u64) -> Pack {
        loaded
    }

    #[inline(always)]
    unsafe fn store(destination: impl Store, offset: u64, pack: Pack) {
        // SAFETY: every pointer is aligned in the body.
        unsafe { destination.store_pack(offset, pack) }
    }
}

/// Only the first destination is known to be aligned. A source's pack is cut from the two aligned
/// ones around it; the second is the next thread's first, so the cache has it, unless the switch made it.
pub struct Skewed;

#[inline(always)]
fn skew(pointer: impl Pointer, offset: u64) -> u32 {
    (pointer.address() as u32).wrapping_add(offset as u32) % PACK_BYTES as u32
}

impl Access for Skewed {
    const LOADS: usize = 2;
    type Loaded = [Pack; 2];

    #[inline(always)]
    unsafe fn load(source: impl Load, offset: u64) -> [Pack; 2] {
        let skew = skew(source, offset);
        let below = offset - u64::from(skew);
        // SAFETY: the body's margins keep both packs in the caller's range.
        unsafe {
            [source.load_pack(below), if skew == 0 { Pack::default() } else { source.load_pack(below + PACK_BYTES) }]
        }
    }

    #[inline(always)]
    fn unpack([low, high]: [Pack; 2], source: impl Load, offset: u64) -> Pack {
        low.shifted(high, skew(source, offset))
    }

    #[inline(always)]
    unsafe fn store(destination: impl Store, offset: u64, mut pack: Pack) {
        #[inline(always)]
        fn grain_of<P: Store>(_: P) -> u64 {
            P::GRAIN
        }

        if skew(destination, offset) == 0 {
            // SAFETY: the pack is in range and aligned.
            return unsafe { destination.store_pack(offset, pack) };
        }
        let grain = grain_of(destination);
        let mut at = 0;
        while at < PACK_BYTES as u32 {
            thread::keep_rolled();
            // SAFETY: the pack is in range.
            unsafe { destination.store_grain(offset + u64::from(at), grain, pack.first(grain)) };
            pack = pack.shifted(pack, grain as u32);
            at += grain as u32;
        }
    }
}

/// How the unroll is spent when there are up to `WIDTH` sources.
struct Shape<C, A, const WIDTH: usize>(PhantomData<(C, A)>);

impl<C: Coop, A: Access, const WIDTH: usize> Shape<C, A, WIDTH> {
    const SLOTS: usize = C::UNROLL.div_ceil(A::LOADS);
    const SOURCES: usize = if WIDTH < Self::SLOTS { WIDTH } else { Self::SLOTS };
    const PACKS: usize = Self::SLOTS / Self::SOURCES;
    /// Whether it is the last resort, which takes further sources in further rounds.
    const OPEN: bool = WIDTH == 8 || A::LOADS > 1 && WIDTH > 1;
}

/// One thread's packs of a tile.
#[derive(Clone, Copy)]
struct Tile<C> {
    /// The first pack's offset in bytes.
    offset: u64,
    /// The bytes from there to the end of the body, or plenty. It is not positive past the end.
    room: i32,
    coop: PhantomData<C>,
}

impl<C: Coop> Tile<C> {
    const ROW_BYTES: u64 = C::LANES as u64 * PACK_BYTES;

    #[inline(always)]
    fn new(offset: u64, end: u64) -> Self {
        let room = (end.wrapping_sub(offset) as i64).min(i32::MAX.into()) as i32;
        Self { offset: thread::opaque(offset), room: thread::opaque_32(room as u32) as i32, coop: PhantomData }
    }

    #[inline(always)]
    fn has(self, pack: usize) -> bool {
        pack as i32 * (Self::ROW_BYTES as i32) < self.room
    }

    #[inline(always)]
    fn offset_of(self, pack: usize) -> u64 {
        self.offset + pack as u64 * Self::ROW_BYTES
    }
}

impl<T, C, S, D, O> Call<T, C, S, D, O>
where
    T: Element,
    C: Coop,
    S: Operand<Pointer: Load<Element = T>>,
    D: Operand<Pointer: Store<Element = T>>,
    O: Fold<T>,
{
    /// # Safety
    ///
    /// `body` comes from [`super::body_range`] for this kind of access, and the shape is open or
    /// has room for all sources.
    #[inline(always)]
    pub(super) unsafe fn body<A: Access, const WIDTH: usize>(&self, body: Range<u64>) {
        // A last, partial warp stays idle. A group smaller than a warp plays all its lanes in turn.
        let lanes = (self.coop.size() / C::LANES).max(1) * C::LANES;
        let mut lane = self.coop.thread_rank();
        while lane < lanes {
            thread::keep_rolled();
            let packs = Shape::<C, A, WIDTH>::PACKS as u32;
            let first_pack = lane / C::LANES * C::LANES * packs + lane % C::LANES;
            let first = body.start + u64::from(first_pack) * PACK_BYTES;
            // SAFETY: the lanes' packs are disjoint and cover the body.
            unsafe { self.tiles::<A, WIDTH>(first..body.end, lanes * packs * PACK_BYTES as u32) };
            lane += self.coop.size();
        }
    }

    /// Moves one lane's packs of the tiles that start `step` bytes apart in `range`.
    #[inline(always)]
    unsafe fn tiles<A: Access, const WIDTH: usize>(&self, range: Range<u64>, step: u32) {
        let mut tile = Tile::new(range.start, range.end);
        let mut loaded = [A::Loaded::default(); MAX_UNROLL];
        let mut results = [Pack::default(); MAX_UNROLL];
        // SAFETY: loads and stores are of packs that a tile has, which are in the body.
        unsafe {
            self.load::<A, WIDTH>(&mut loaded, tile, 0);
            while tile.has(0) {
                thread::keep_rolled();
                self.reduce::<A, WIDTH>(&mut loaded, tile, &mut results);
                let next = Tile::new(tile.offset + u64::from(step), range.end);
                self.load::<A, WIDTH>(&mut loaded, next, 0);
                self.for_each_destination(
                    #[inline(always)]
                    |destination| {
                        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
                            if pack == 0 || tile.has(pack) {
                                A::store(destination, tile.offset_of(pack), results[pack]);
                            }
                        });
                    },
                );
                tile = next;
            }
        }
    }

    /// Issues the loads of one round of sources, from source `first` on.
    #[inline(always)]
    unsafe fn load<A: Access, const WIDTH: usize>(
        &self,
        loaded: &mut [A::Loaded; MAX_UNROLL],
        tile: Tile<C>,
        first: u32,
    ) {
        unrolled!(slot < Shape::<C, A, WIDTH>::SOURCES => {
            let index = first + slot as u32;
            if slot == 0 || index < self.sources.count() {
                let source = self.sources.get(index);
                unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
                    if tile.has(pack) {
                        // SAFETY: the tile has the pack.
                        loaded[slot * Shape::<C, A, WIDTH>::PACKS + pack] = unsafe { A::load(source, tile.offset_of(pack)) };
                    }
                });
            }
        });
    }

    /// Folds all sources of a tile whose first round is loaded.
    #[inline(always)]
    unsafe fn reduce<A: Access, const WIDTH: usize>(
        &self,
        loaded: &mut [A::Loaded; MAX_UNROLL],
        tile: Tile<C>,
        results: &mut [Pack; MAX_UNROLL],
    ) {
        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
            results[pack] = A::unpack(loaded[pack], self.sources.get(0), tile.offset);
        });
        // One source is copied bit for bit, with no conversion.
        if const { WIDTH == 1 } || self.sources.count() == 1 {
            return;
        }

        let mut sums = [self.op.start(results[0]); MAX_UNROLL];
        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => { sums[pack] = self.op.start(results[pack]) });
        let mut first = 0;
        loop {
            unrolled!(slot < Shape::<C, A, WIDTH>::SOURCES => {
                let index = first + slot as u32;
                if index != 0 && (slot == 0 || index < self.sources.count()) {
                    let source = self.sources.get(index);
                    unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
                        if O::TOTAL || pack == 0 || tile.has(pack) {
                            let next = A::unpack(loaded[slot * Shape::<C, A, WIDTH>::PACKS + pack], source, tile.offset);
                            sums[pack] = self.op.fold(sums[pack], next);
                        }
                    });
                }
            });
            first = thread::opaque_32(first + Shape::<C, A, WIDTH>::SOURCES as u32);
            if const { !Shape::<C, A, WIDTH>::OPEN } || first >= self.sources.count() {
                break;
            }
            thread::keep_rolled();
            // SAFETY: the same tile, and `first` is a source.
            unsafe { self.load::<A, WIDTH>(loaded, tile, first) };
        }
        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => { results[pack] = self.op.finish(sums[pack]) });
    }
}
