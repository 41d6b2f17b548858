//! Rounding rows to e4m3 on their way.

use symfuse_kernels::*;

use crate::strip::Strip;

/// How many elements have one scale.
pub const SCALE_GROUP: u32 = 128;

const LARGEST_E4M3: f32 = 448.0;

/// The rounded strip, and the scale of each of this lane's fragments. The whole warp makes the call.
#[inline(always)]
pub unsafe fn quantise<T: Element<Wide = f32>, const N: usize>(
    strip: Strip<T, N, false>,
) -> (Strip<F8E4M3, N, false>, [f32; N]) {
    let (mut rounded, mut scales) = (Strip::zeros(), [0.0; N]);
    unrolled!(step < N => {
        let (values, mut largest) = (strip.0[step].widen(), 0f32);
        unrolled!(index < FRAGMENT_LEN => { largest = largest.max(values[index].abs()) });
        // SAFETY: the whole warp is here, and each half of it has a group.
        let largest = unsafe { Tile::<16>::this().reduce(largest, f32::max) };
        scales[step] = div(largest, LARGEST_E4M3).max(f32::MIN_POSITIVE);
        let inverse = div(1.0, scales[step]);
        rounded.0[step] = Fragment::from_fn(|index| values[index] * inverse);
    });
    (rounded, scales)
}
