//! Elements that stay in a thread's registers, for work that needs a whole row before it can store.

use core::fmt;
use core::ops::Add;

use bytemuck::{Zeroable, must_cast};

use crate::arch::pack::{PACK_BYTES, Pack};
use crate::arch::{memory, thread, trace, unrolled};
use crate::memory::operand::Source;
use crate::memory::pointer::Pointer;
use crate::types::element::Element;
use crate::types::op::Op;
use crate::types::wide::{Folding, Length, Values, Widened, narrowed};

/// How many elements a [`Fragment`] has.
pub const FRAGMENT_LEN: usize = 8;

const SOURCES_IN_FLIGHT: usize = 4;

#[derive(Clone, Copy)]
struct Eight;

impl Length for Eight {
    const COUNT: usize = FRAGMENT_LEN;
}

/// Eight neighbouring elements, packed in one thread's registers. By default they are zero.
///
/// Each thread makes its calls alone. Neighbouring threads should take neighbouring fragments, and a
/// thread that keeps several should index them by constants only, or they move to local memory.
#[derive(Clone, Copy)]
pub struct Fragment<T>(Values<T, 4>);

impl<T: Element> Fragment<T> {
    const BYTES: u64 = FRAGMENT_LEN as u64 * T::BYTES;
    const PACKS: usize = Self::BYTES.div_ceil(PACK_BYTES) as usize;
    const ALIGNMENT: u64 = if Self::BYTES < PACK_BYTES { Self::BYTES } else { PACK_BYTES };

    /// Rounds each value to `T`.
    #[inline(always)]
    pub fn narrow(values: [T::Wide; FRAGMENT_LEN]) -> Self {
        Self::from_fn(
            #[inline(always)]
            |index| values[index],
        )
    }

    /// Rounds `value(0)` to `value(7)` to `T`.
    #[inline(always)]
    pub fn from_fn(value: impl FnMut(usize) -> T::Wide) -> Self {
        Self(narrowed::<T, Eight, 4>(value))
    }

    /// The exact values.
    // Not `always`: LLVM then simplifies it once before copying it into each caller, which shortens the build.
    #[cfg_attr(target_arch = "nvptx64", inline)]
    pub fn widen(self) -> [T::Wide; FRAGMENT_LEN] {
        let (mut values, mut wide) = ([T::Wide::zeroed(); FRAGMENT_LEN], Widened::<T>::default());
        unrolled!(index < FRAGMENT_LEN => {
            if index.is_multiple_of(T::PER_PACK) {
                // Otherwise the optimiser keeps the wide values from one use to the next, in more registers.
                wide.0 = T::widen(Pack(self.0.0[index / T::PER_PACK].map(thread::pinned_32)));
            }
            values[index] = wide.get(index % T::PER_PACK);
        });
        values
    }

    /// Loads `count` elements, or eight if there are more. The rest are zero.
    ///
    /// # Safety
    ///
    /// `from` is aligned for `T`, and valid for those elements.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub unsafe fn load(from: *const T, count: u32) -> Self {
        let _line = trace::line();
        if Self::is_whole(from as u64, count) {
            // SAFETY: all eight are there, and aligned.
            return unsafe { Self::load_aligned(from) };
        }
        let mut words = [0u64; 8];
        unrolled!(index < FRAGMENT_LEN => {
            if (index as u32) < count {
                let at = index as u64 * T::BYTES;
                // SAFETY: the element is one of the caller's.
                words[at as usize / 8] |= unsafe { memory::load_bits(from as u64 + at, T::BYTES) } << (at % 8 * 8);
            }
        });
        Self(Values::new(must_cast(words)))
    }

    /// Loads all eight, with no test.
    ///
    /// # Safety
    ///
    /// `from` is valid for them, and a multiple of 16 bytes, or of 8 for 8-bit elements.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub unsafe fn load_aligned(from: *const T) -> Self {
        let _line = trace::line();
        let mut packs = Values::default();
        unrolled!(pack < Self::PACKS => {
            // SAFETY: the same contract.
            packs.0[pack] = unsafe {
                if Self::BYTES < PACK_BYTES {
                    must_cast([memory::load_bits(from as u64, Self::BYTES), 0])
                } else {
                    memory::load_pack::<false>(from as u64 + pack as u64 * PACK_BYTES)
                }
            };
        });
        Self(packs)
    }

    /// Stores the first `count` elements, or all eight if that is more.
    ///
    /// # Safety
    ///
    /// `to` is aligned for `T`, and valid for those elements.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub unsafe fn store(self, to: *mut T, count: u32) {
        let _line = trace::line();
        if Self::is_whole(to as u64, count) {
            // SAFETY: there is aligned room for all eight.
            return unsafe { self.store_aligned(to) };
        }
        let words: [u64; 8] = must_cast(self.0.0);
        unrolled!(index < FRAGMENT_LEN => {
            if (index as u32) < count {
                let at = index as u64 * T::BYTES;
                // SAFETY: the element is one of the caller's.
                unsafe { memory::store_bits(to as u64 + at, T::BYTES, words[at as usize / 8] >> (at % 8 * 8)) };
            }
        });
    }

    /// Stores all eight, with no test.
    ///
    /// # Safety
    ///
    /// As for [`load_aligned`](Self::load_aligned).
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[track_caller]
    pub unsafe fn store_aligned(self, to: *mut T) {
        let _line = trace::line();
        unrolled!(pack < Self::PACKS => {
            let packed: Pack = self.0.0[pack];
            // SAFETY: the same contract.
            unsafe {
                if Self::BYTES < PACK_BYTES {
                    memory::store_bits(to as u64, Self::BYTES, packed.first(Self::BYTES));
                } else {
                    memory::store_pack::<false>(to as u64 + pack as u64 * PACK_BYTES, packed);
                }
            }
        });
    }

    /// Folds what [`load`](Self::load) finds at element `start` of each source, in their order, and
    /// leaves the result wide. Past `count`, `op` gets zeros.
    ///
    /// # Safety
    ///
    /// There is a source, and each is as `load` needs it.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn reduce(
        sources: impl Source<T>,
        start: u64,
        count: u32,
        op: impl Op<T::Wide>,
    ) -> [T::Wide; FRAGMENT_LEN] {
        let _line = trace::line();
        let wide = |fragment: Self| Fragment::<T::Wide>::exact(fragment.widen()).0;
        let (mut so_far, mut first) = (Folding::<_, _, Eight>::start(&op, Values::default()), 0);
        while first < sources.count() {
            thread::keep_rolled();
            let mut loaded = [Self::default(); SOURCES_IN_FLIGHT];
            unrolled!(slot < SOURCES_IN_FLIGHT => {
                if first + (slot as u32) < sources.count() {
                    let from = sources.get(first + slot as u32).address() + start * T::BYTES;
                    // SAFETY: the same contract.
                    loaded[slot] = unsafe { Self::load(from as *const T, count) };
                }
            });
            unrolled!(slot < SOURCES_IN_FLIGHT => {
                if slot == 0 && first == 0 {
                    so_far = Folding::start(&op, wide(loaded[slot]));
                } else if first + (slot as u32) < sources.count() {
                    so_far = so_far.fold(&op, wide(loaded[slot]));
                }
            });
            first += SOURCES_IN_FLIGHT as u32;
        }
        let (results, mut values) = (so_far.finish(&op), [T::Wide::zeroed(); FRAGMENT_LEN]);
        unrolled!(index < FRAGMENT_LEN => { values[index] = results.get(index) });
        values
    }

    #[inline(always)]
    fn exact(values: [T; FRAGMENT_LEN]) -> Self {
        let mut packs = Values::default();
        unrolled!(index < FRAGMENT_LEN => { packs.set(index, values[index]) });
        Self(packs)
    }

    #[inline(always)]
    fn is_whole(address: u64, count: u32) -> bool {
        count >= FRAGMENT_LEN as u32 && address.is_multiple_of(Self::ALIGNMENT)
    }
}

/// Adds element by element, as [`Sum`](crate::Sum) adds two sources. 16-bit floats stay packed, so
/// this is much quicker than widening them.
impl<T: Element> Add for Fragment<T> {
    type Output = Self;

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    fn add(mut self, other: Self) -> Self {
        unrolled!(pack < Self::PACKS => { self.0.0[pack] = T::add_packs(self.0.0[pack], other.0.0[pack]) });
        self
    }
}

impl<T: Element> Default for Fragment<T> {
    #[inline(always)]
    fn default() -> Self {
        Self(Values::default())
    }
}

impl<T: Element<Wide: fmt::Debug>> fmt::Debug for Fragment<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fragment").field(&self.widen()).finish()
    }
}
