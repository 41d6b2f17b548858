//! The hot loop, which moves 16-byte packs.
//!
//! The lanes of a warp take neighbouring packs, and `PACKS` such rows in a run make its tile. So a
//! thread's packs lie a constant apart, and one address register serves them all.
//!
//! A thread loads its packs of `SOURCES` sources at once and folds them. Where the registers allow,
//! it issues the next tile's loads before it stores, so that loads are nearly always in flight.

use core::marker::PhantomData;
use core::ops::Range;

use super::Call;
use super::access::{Access, Interleaved, Skewed};
use super::work::{At, Work};
use crate::arch::pack::{PACK_BYTES, Pack};
use crate::arch::{thread, unrolled};
use crate::coop::Coop;
use crate::memory::operand::Operand;
use crate::memory::pointer::{Load, Pointer, Store};
use crate::types::element::{Element, Registers};

const MAX_UNROLL: usize = 16;

/// How the unroll is spent when there are up to `WIDTH` sources.
struct Shape<C, A, const WIDTH: usize>(PhantomData<(C, A)>);

impl<C: Coop, A: Access, const WIDTH: usize> Shape<C, A, WIDTH> {
    /// With few sources nearly as many results as loads are held, so they get half the unroll.
    const SLOTS: usize = C::UNROLL.div_ceil(if WIDTH == 8 { 1 } else { 2 * A::LOADS });
    const SOURCES: usize = if WIDTH < Self::SLOTS { WIDTH } else { Self::SLOTS };
    const PACKS: usize = Self::SLOTS / Self::SOURCES;
    /// Whether it is the last resort, which takes further sources in further rounds.
    const OPEN: bool = WIDTH == 8 || !A::ALIGNED && WIDTH > 1;
    /// Whether there are registers for the next tile's loads beside this tile's results.
    const LOADS_FIRST: bool = Self::SLOTS <= 8;
    /// The first slot that further rounds use. The sums take the registers of those before it.
    const REUSED_FROM: usize = if WIDTH == 8 && Self::SLOTS > 4 { Self::SOURCES / 2 } else { 0 };
    /// How many slots need no test: calls with fewer sources have a narrower shape.
    const CERTAIN: usize = if !Self::OPEN {
        Self::SOURCES
    } else if Self::REUSED_FROM >= 3 {
        3
    } else {
        1
    };
}

/// One thread's packs of a tile.
#[derive(Clone, Copy)]
struct Tile<C> {
    /// The first pack's offset in bytes.
    offset: u64,
    /// The bytes from there to the end of the body, or plenty. It is zero past the end.
    room: i32,
    coop: PhantomData<C>,
}

impl<C: Coop> Tile<C> {
    const ROW_BYTES: u64 = C::LANES as u64 * PACK_BYTES;

    #[inline(always)]
    fn new(offset: u64, end: u64) -> Self {
        let room = (end.wrapping_sub(offset) as i64).clamp(0, i32::MAX.into());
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
    D: Operand<Pointer: Store<Element = O::Output>>,
    O: Work<T>,
{
    /// # Safety
    ///
    /// `body` comes from [`Call::cut`] for this kind of access, and the shape is open or
    /// has room for all sources.
    #[inline(always)]
    pub(super) unsafe fn body<A: Access, const WIDTH: usize>(&self, body: Range<u64>) {
        // A last, partial warp stays idle. A group smaller than a warp plays all its lanes in turn.
        let lanes = (self.coop.size() / C::LANES).max(1) * C::LANES;
        let mut lane = self.coop.thread_rank();
        while lane < lanes {
            thread::keep_rolled();
            let packs = Shape::<C, A, WIDTH>::PACKS as u32;
            let warp_bytes = u64::from(packs) * Tile::<C>::ROW_BYTES;
            let warps_before = u64::from(lane / C::LANES) * u64::from(self.turn.of) + u64::from(self.turn.index);
            let first = body.start + warps_before * warp_bytes + u64::from(lane % C::LANES) * A::LANE_BYTES;
            let step = u64::from(lanes / C::LANES) * u64::from(self.turn.of) * warp_bytes;
            // SAFETY: the lanes' packs are disjoint and cover the body.
            unsafe { self.tiles::<A, WIDTH>(first..body.end, step) };
            lane += self.coop.size();
        }
    }

    /// # Safety
    ///
    /// `body` comes from [`Call::cut`] for pointers that are not aligned.
    #[inline(always)]
    pub(super) unsafe fn misaligned_body(&self, body: Range<u64>) {
        // SAFETY: the same contract, and the shapes for several sources are open.
        unsafe {
            if const { Self::INTERLEAVES && S::SINGLE } {
                self.body::<Interleaved<T, C>, 1>(body);
            } else if const { Self::INTERLEAVES && C::UNROLL > 8 } && self.sources.count() > 2 {
                self.body::<Interleaved<T, C>, 8>(body);
            } else if const { Self::INTERLEAVES } {
                self.body::<Interleaved<T, C>, 2>(body);
            } else if const { S::SINGLE } {
                self.body::<Skewed, 1>(body);
            } else {
                self.body::<Skewed, 2>(body);
            }
        }
    }

    /// Moves one lane's packs of the tiles that start `step` bytes apart in `range`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), inline(never))]
    unsafe fn tiles<A: Access, const WIDTH: usize>(&self, range: Range<u64>, step: u64) {
        let mut tile = Tile::new(range.start, range.end);
        let mut loaded = [A::Loaded::default(); MAX_UNROLL];
        let mut results = [O::Result::default(); MAX_UNROLL];
        // SAFETY: loads and stores are of packs that a tile has, which are in the body.
        unsafe {
            self.load::<A, WIDTH>(&mut loaded, tile, 0, 0);
            while tile.has(0) {
                thread::keep_rolled();
                self.reduce::<A, WIDTH>(&mut loaded, tile, &mut results);
                let next = Tile::new(tile.offset + step, range.end);
                if const { Shape::<C, A, WIDTH>::LOADS_FIRST } {
                    self.load::<A, WIDTH>(&mut loaded, next, 0, 0);
                }
                self.for_each_destination(
                    #[inline(always)]
                    |destination| {
                        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
                            if pack == 0 || tile.has(pack) {
                                Self::store::<A>(destination, tile.offset_of(pack), &results[pack]);
                            }
                        });
                    },
                );
                if const { !Shape::<C, A, WIDTH>::LOADS_FIRST } {
                    self.load::<A, WIDTH>(&mut loaded, next, 0, 0);
                }
                tile = next;
            }
        }
    }

    #[inline(always)]
    unsafe fn store<A: Access>(destination: D::Pointer, offset: u64, result: &O::Result) {
        let (offset, bytes) = (O::resized(offset), O::resized(PACK_BYTES));
        unrolled!(pack < O::Output::BYTES.div_ceil(T::BYTES) as usize => {
            let offset = offset + pack as u64 * PACK_BYTES;
            // SAFETY: the result's elements are in the body.
            unsafe { A::store(destination, offset, O::pack(result, pack), bytes.min(PACK_BYTES)) };
        });
    }

    #[inline(always)]
    fn at<A: Access>(tile: Tile<C>, pack: usize) -> At {
        At { first: tile.offset_of(pack) / T::BYTES, step: A::ELEMENT_STEP, count: T::PER_PACK }
    }

    /// Issues the loads of the slots from `from` on. Slot 0 stands for source `first`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), inline(never))]
    unsafe fn load<A: Access, const WIDTH: usize>(
        &self,
        loaded: &mut [A::Loaded; MAX_UNROLL],
        tile: Tile<C>,
        first: u32,
        from: usize,
    ) {
        // A skipped load would keep the slot's last value alive, and with it the registers.
        unrolled!(slot < Shape::<C, A, WIDTH>::SLOTS => {
            if slot >= from * Shape::<C, A, WIDTH>::PACKS {
                loaded[slot] = A::Loaded::default();
            }
        });
        unrolled!(slot < Shape::<C, A, WIDTH>::SOURCES => {
            let index = first + slot as u32;
            if slot == from || slot > from && (slot < Shape::<C, A, WIDTH>::CERTAIN || index < self.sources.count()) {
                let source = self.sources.get(index).pinned_at(tile.offset);
                unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
                    if tile.has(pack) {
                        // SAFETY: the tile has the pack.
                        let value = unsafe { A::load(source, pack as u64 * Tile::<C>::ROW_BYTES) };
                        loaded[slot * Shape::<C, A, WIDTH>::PACKS + pack] = value;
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
        results: &mut [O::Result; MAX_UNROLL],
    ) {
        let is_wanted = |pack: usize| !O::HOOKED || pack == 0 || tile.has(pack);
        let mut firsts = [Pack::default(); MAX_UNROLL];
        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
            firsts[pack] = A::unpack(loaded[pack], self.sources.get(0), tile.offset);
        });
        // With no hooks one source is copied bit for bit. Aligned, it has a shape of its own.
        if const { WIDTH == 1 } || !A::ALIGNED && !O::HOOKED && self.sources.count() == 1 {
            return unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
                let at = Self::at::<A>(tile, pack);
                results[pack] = if is_wanted(pack) { self.op.alone(firsts[pack], at) } else { Default::default() };
            });
        }

        let mut sums = [self.op.start(firsts[0], Self::at::<A>(tile, 0)); MAX_UNROLL];
        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
            if pack > 0 && is_wanted(pack) {
                sums[pack] = self.op.start(firsts[pack], Self::at::<A>(tile, pack));
            }
        });
        let (reused, mut first) = (Shape::<C, A, WIDTH>::REUSED_FROM, 0);
        self.fold::<A, WIDTH>(&mut sums, loaded, tile, 0, 0..reused);
        loop {
            self.fold::<A, WIDTH>(&mut sums, loaded, tile, first, reused..Shape::<C, A, WIDTH>::SOURCES);
            first = thread::opaque_32(first + (Shape::<C, A, WIDTH>::SOURCES - reused) as u32);
            if const { !Shape::<C, A, WIDTH>::OPEN } || first + reused as u32 >= self.sources.count() {
                break;
            }
            thread::keep_rolled();
            // SAFETY: the same tile, and the first reused slot stands for a source.
            unsafe { self.load::<A, WIDTH>(loaded, tile, first, reused) };
        }
        // Narrowing before the next loads frees the wide registers for them.
        unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
            let at = Self::at::<A>(tile, pack);
            let result = if is_wanted(pack) { self.op.finish(sums[pack], at) } else { Default::default() };
            results[pack] = O::pinned(result);
        });
    }

    /// Folds the loaded `slots` into `sums`. Slot 0 stands for source `first`.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), inline(never))]
    fn fold<A: Access, const WIDTH: usize>(
        &self,
        sums: &mut [O::Accumulator; MAX_UNROLL],
        loaded: &[A::Loaded; MAX_UNROLL],
        tile: Tile<C>,
        first: u32,
        slots: Range<usize>,
    ) {
        unrolled!(slot < Shape::<C, A, WIDTH>::SOURCES => {
            let index = first + slot as u32;
            let is_a_source = slot < Shape::<C, A, WIDTH>::CERTAIN || index < self.sources.count();
            if slots.contains(&slot) && index != 0 && is_a_source {
                let source = self.sources.get(index);
                unrolled!(pack < Shape::<C, A, WIDTH>::PACKS => {
                    if O::TOTAL || pack == 0 || tile.has(pack) {
                        let next = A::unpack(loaded[slot * Shape::<C, A, WIDTH>::PACKS + pack], source, tile.offset);
                        sums[pack] = self.op.fold(sums[pack], next, index, Self::at::<A>(tile, pack));
                    }
                });
            }
        });
    }
}
