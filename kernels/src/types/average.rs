//! The average: a sum that is divided before it is rounded.

use core::num::NonZeroU32;

use bytemuck::must_cast;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::arch::pack::Pack;
use crate::arch::{math, unrolled};
use crate::types::element::Registers;
use crate::types::lanes::{Arithmetic, zip};
use crate::types::op::{Fold, Op, Sum, SumInF32};

/// Adds, and divides by the given number. Floats are added in `f32` or wider, and rounded to the
/// element after the division, and a sum that is too large for its type still gives its quotient.
/// Integer sums wrap, and the division truncates towards zero.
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
    f16: Sum, |total, divisor| Fold::<T>::finish(&Sum, total.over(divisor));
    F8E4M3, F8E5M2: SumInF32, |total, divisor| Fold::<T>::finish(&SumInF32, total.over(divisor));
    i8, u8, i16, u16, i32, u32, i64, u64: Sum, |total, divisor| {
        must_cast(must_cast::<_, <T as Registers>::Lanes>(total).over(divisor))
    };
}

/// What a float's second sum is kept in units of. No number of sources can make that one overflow.
const UNIT: f32 = (1u64 << 32) as f32;

/// These floats' sums have no greater range than they. So they keep a second sum,
/// in [`UNIT`]s, which counts only where the first has overflowed.
macro_rules! guarded_averages {
    ($($type:ty: [$wide:ty; $lanes:literal], $mul_add:expr;)*) => {$(
        impl Op<$type> for SumOver {}

        impl Fold<$type> for SumOver {
            type Accumulator = [[$wide; $lanes]; 2];

            #[inline(always)]
            fn start(&self, first: Pack) -> Self::Accumulator {
                let first: [$wide; $lanes] = must_cast(Fold::<$type>::start(&Sum, first));
                [first, first.mul([<$wide>::from(1.0 / UNIT); $lanes])]
            }

            #[inline(always)]
            fn fold(&self, [total, in_units]: Self::Accumulator, next: Pack) -> Self::Accumulator {
                let next: [$wide; $lanes] = must_cast(Fold::<$type>::start(&Sum, next));
                [total.add(next), zip(in_units, next, |sum, next| $mul_add(next, <$wide>::from(1.0 / UNIT), sum))]
            }

            #[inline(always)]
            fn finish(&self, [total, in_units]: Self::Accumulator) -> Pack {
                let averages = zip(total, in_units, #[inline(always)] |total, in_units| {
                    let has_overflowed = !total.is_finite() && in_units.is_finite();
                    let quotient = if has_overflowed { in_units } else { total }.over(self.0);
                    if has_overflowed { quotient * <$wide>::from(UNIT) } else { quotient }
                });
                Fold::<$type>::finish(&Sum, must_cast(averages))
            }
        }
    )*};
}

guarded_averages! {
    f32: [f32; 4], math::mul_add_f32;
    bf16: [f32; 8], math::mul_add_f32;
    f64: [f64; 2], |a, b, c| math::add_f64(math::mul_f64(a, b), c);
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
