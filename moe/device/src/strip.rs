//! A piece of a row in a warp's registers.
//!
//! A piece is a KiB or two, which a primitive would take as long to set up for as to move. And it can be loaded here long
//! before it is stored.

use symfuse_kernels::*;

use crate::work::lane;

/// The elements of one fragment in each lane.
pub const STEP: u32 = 32 * FRAGMENT_LEN as u32;

/// Where this lane's fragment `step` is in a strip.
#[inline(always)]
pub fn column(step: usize) -> u32 {
    step as u32 * STEP + lane() * FRAGMENT_LEN as u32
}

/// Up to `N` steps of elements. If it is `WHOLE`, its calls' ranges are of whole, aligned fragments, and no
/// access is tested for that.
#[derive(Clone, Copy)]
pub struct Strip<T, const N: usize, const WHOLE: bool>(pub [Fragment<T>; N]);

impl<T: Element, const N: usize, const WHOLE: bool> Strip<T, N, WHOLE> {
    #[inline(always)]
    pub fn zeros() -> Self {
        Self([Fragment::default(); N])
    }

    /// Those beyond `count` are zero.
    #[inline(always)]
    pub unsafe fn load(from: *const T, count: u32) -> Self {
        let mut strip = Self::zeros();
        unrolled!(step < N => {
            let (from, rest) = (from.wrapping_add(column(step) as usize), count.wrapping_sub(column(step)));
            if column(step) < count {
                // SAFETY: the caller's range is valid.
                strip.0[step] = unsafe { if WHOLE { Fragment::load_aligned(from) } else { Fragment::load(from, rest) } };
            }
        });
        strip
    }

    #[inline(always)]
    pub unsafe fn store(&self, to: *mut T, count: u32) {
        unrolled!(step < N => {
            let (to, rest) = (to.wrapping_add(column(step) as usize), count.wrapping_sub(column(step)));
            if column(step) < count {
                // SAFETY: the caller's range is valid, and this warp's alone.
                unsafe { if WHOLE { self.0[step].store_aligned(to) } else { self.0[step].store(to, rest) } };
            }
        });
    }
}
