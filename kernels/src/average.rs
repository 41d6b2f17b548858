//! The average: a sum that is divided before it is rounded.

use core::num::NonZeroU32;

use bytemuck::must_cast;

use crate::arch::{math, unrolled};
use crate::element::Registers;
use crate::op::Fold;
use crate::pack::Pack;
use crate::{F8E4M3, F8E5M2, Op, Sum, SumInF32, bf16, f16};

/// Adds, and divides by the given number. Floats are added in `f32` or wider, and rounded to the
/// element after the division. Integer sums wrap, and the division truncates towards zero.
#[derive(Clone, Copy, Debug)]
pub struct SumOver(pub NonZeroU32);

macro_rules! averages {
    ($($($type:ty),+: $sum:ident, |$total:ident, $divisor:ident| $finish:expr;)*) => {$($(
        impl Op<$type> for SumOver {}

        impl Fold<$type> for SumOver {
            type Accumulator = <$sum as Fold<$type>>::Accumulator;

            #[inline(always)]
            fn start(&self, first: Pack) -> Self::Accumulator {
                Fold::<$type>::start(&$sum, first)
            }

            #[inline(always)]
            fn fold(&self, so_far: Self::Accumulator, next: Pack) -> Self::Accumulator {
                Fold::<$type>::fold(&$sum, so_far, next)
            }

            #[inline(always)]
            fn finish(&self, $total: Self::Accumulator) -> Pack {
                type T = $type;
                let $divisor = self.0;
                $finish
            }
        }
    )+)*};
}

averages! {
    f32, f64, f16, bf16: Sum, |total, divisor| Fold::<T>::finish(&Sum, total.over(divisor));
    F8E4M3, F8E5M2: SumInF32, |total, divisor| Fold::<T>::finish(&SumInF32, total.over(divisor));
    i8, u8, i16, u16, i32, u32, i64, u64: Sum, |total, divisor| {
        must_cast(must_cast::<_, <T as Registers>::Lanes>(total).over(divisor))
    };
}

trait Divide: Copy {
    fn over(self, divisor: NonZeroU32) -> Self;
}

impl<L: Divide, const N: usize> Divide for [L; N] {
    #[inline(always)]
    fn over(mut self, divisor: NonZeroU32) -> Self {
        unrolled!(lane < N => { self[lane] = self[lane].over(divisor) });
        self
    }
}

macro_rules! divisions {
    ($($($type:ty),+: |$value:ident, $divisor:ident| $quotient:expr;)*) => {$($(
        impl Divide for $type {
            #[inline(always)]
            #[allow(clippy::cast_lossless, clippy::unnecessary_cast, reason = "one form for every width")]
            fn over(self, $divisor: NonZeroU32) -> Self {
                let $value = self;
                $quotient
            }
        }
    )+)*};
}

divisions! {
    f32: |value, divisor| math::div_f32(value, divisor.get() as f32);
    f64: |value, divisor| value / f64::from(divisor.get());
    u8, u16, u32: |value, divisor| (value as u32 / divisor) as Self;
    u64: |value, divisor| value / core::num::NonZeroU64::from(divisor);
    i8, i16, i32, i64: |value, divisor| (value.unsigned_abs().over(divisor) as Self).wrapping_mul(value.signum());
}
