//! What a reduction must give, one element at a time. It shares no code with the kernels.

use std::fmt::Debug;

use fastrand::Rng;
use symfuse_host::ReduceOp;
use symfuse_kernels::{Element, F8E4M3, F8E5M2, bf16, f16};

/// An element with plain scalar arithmetic.
pub trait Scalar: Element + Debug {
    /// Rounds to the nearest float, or wraps the integer part.
    fn from_f64(value: f64) -> Self;

    /// A value whose sums and products over a few ranks are finite, and depend on their order.
    fn random(rng: &mut Rng) -> Self;

    fn is_nan(self) -> bool;

    /// Combines `first` with `rest` in order, in the wide type.
    fn fold(op: ReduceOp, first: Self, rest: impl Iterator<Item = Self>) -> Self;

    /// A small whole number. Sums of these are exact, and so the same in any order.
    fn random_exact(rng: &mut Rng) -> Self {
        Self::from_f64(rng.i8(-8..=8).into())
    }

    /// The same bits, or both NaN.
    fn matches(self, other: Self) -> bool {
        bytemuck::bytes_of(&self) == bytemuck::bytes_of(&other) || self.is_nan() && other.is_nan()
    }

    /// A value that does not match this one.
    fn poison(self) -> Self {
        let mut poison = if self.is_nan() { Self::from_f64(1.0) } else { self };
        bytemuck::bytes_of_mut(&mut poison).iter_mut().for_each(|byte| *byte ^= 0x5a);
        poison
    }
}

/// Element `index` of the reduction of `sources`. One source is copied.
pub fn reduce_at<T: Scalar>(op: ReduceOp, sources: &[impl AsRef<[T]>], index: usize) -> T {
    let value = |source: usize| sources[source].as_ref()[index];
    if sources.len() == 1 { value(0) } else { T::fold(op, value(0), (1..sources.len()).map(value)) }
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Scalar for $type {
            fn from_f64(value: f64) -> Self {
                value as i64 as Self
            }

            fn random(rng: &mut Rng) -> Self {
                rng.u64(..) as Self
            }

            fn is_nan(self) -> bool {
                false
            }

            fn fold(op: ReduceOp, first: Self, rest: impl Iterator<Item = Self>) -> Self {
                match op {
                    ReduceOp::Product => rest.fold(first, Self::wrapping_mul),
                    ReduceOp::Min => rest.fold(first, Self::min),
                    ReduceOp::Max => rest.fold(first, Self::max),
                    ReduceOp::Average => {
                        let (sum, ranks) = rest.fold((first, 1), |(sum, ranks), next| (sum.wrapping_add(next), ranks + 1));
                        (i128::from(sum) / ranks) as Self
                    }
                    _ => rest.fold(first, Self::wrapping_add),
                }
            }
        }
    )*};
}

integers!(i8 u8 i16 u16 i32 u32 i64 u64);

/// Every step is done in f64 and rounded to the wide type. An f64 has over twice the digits of each
/// narrower wide type, so that equals doing the step in it.
macro_rules! floats {
    ($($type:ty: $to_f64:expr, $round_to_wide:expr, $from_f64:expr;)*) => {$(
        impl Scalar for $type {
            fn from_f64(value: f64) -> Self {
                $from_f64(value)
            }

            fn random(rng: &mut Rng) -> Self {
                $from_f64(rng.f64() * 4.0 - 2.0)
            }

            fn is_nan(self) -> bool {
                f64::is_nan($to_f64(self))
            }

            fn fold(op: ReduceOp, first: Self, rest: impl Iterator<Item = Self>) -> Self {
                let numbers = |first, rest| std::iter::once(first).chain(rest).filter(|&value: &Self| !Scalar::is_nan(value));
                let order = |a: &Self, b: &Self| f64::total_cmp(&$to_f64(*a), &$to_f64(*b));
                match op {
                    ReduceOp::Product => $from_f64(rest.fold($to_f64(first), |a, b| $round_to_wide(a * $to_f64(b)))),
                    ReduceOp::Min => numbers(first, rest).min_by(order).unwrap_or(first),
                    ReduceOp::Max => numbers(first, rest).max_by(order).unwrap_or(first),
                    ReduceOp::Average => {
                        let round = if size_of::<Self>() == 8 { f64::from } else { to_f32 };
                        // The second sum is for where the first overflows.
                        let (unit, start) = (2f64.powi(32), $to_f64(first));
                        let (sum, in_units, ranks) = rest.map(|next| $to_f64(next)).fold((start, round(start / unit), 1.0), |(sum, in_units, ranks), next| {
                            (round(sum + next), round(in_units + next / unit), ranks + 1.0)
                        });
                        $from_f64(if sum.is_finite() || !in_units.is_finite() { round(sum / ranks) } else { round(in_units / ranks) * unit })
                    }
                    _ => $from_f64(rest.fold($to_f64(first), |a, b| $round_to_wide(a + $to_f64(b)))),
                }
            }
        }
    )*};
}

fn to_f32(value: f64) -> f64 {
    (value as f32).into()
}

fn to_f16(value: f64) -> f64 {
    f16::from_f32(value as f32).to_f64()
}

floats! {
    f64: f64::from, f64::from, f64::from;
    f32: f64::from, to_f32, |value| value as f32;
    f16: f16::to_f64, to_f32, |value| f16::from_f32(value as f32);
    bf16: bf16::to_f64, to_f32, |value| bf16::from_f32(value as f32);
    F8E4M3: |value| F8E4M3::to_f64(&value), to_f16, F8E4M3::from_f64;
    F8E5M2: |value| F8E5M2::to_f64(&value), to_f16, F8E5M2::from_f64;
}
