//! Reduction operators.

use bytemuck::must_cast;
use float8::{F8E4M3, F8E5M2};

use crate::arch::pack::{Pack, from_word, into_word};
use crate::arch::unrolled;
use crate::types::element::{Element, Form};
use crate::types::lanes::{Arithmetic, Ordered};

/// How to combine elements: [`Sum`], [`Product`], [`Min`], [`Max`], [`SumInF32`],
/// [`SumOver`](crate::SumOver), or any `Fn(T, T) -> T`.
///
/// A closure works in `T`, with no widening. It gets the result so far and then the next source,
/// for sources 0, 1, 2 and so on, and it keeps whatever it has captured. It may be called more than
/// once with the same values. With one source no operator runs, and the bits are copied.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a reduction operator for `{T}`",
    note = "use Sum, Product, Min, Max, SumInF32 (fp8 only), SumOver, or a closure such as `|a: {T}, b: {T}| ...`"
)]
pub trait Op<T>: Fold<T> {
    /// The result for two sources that hold `a` and `b`. Both back ends give the same bits, which Rust's own
    /// operators do not for NaN.
    ///
    /// ```
    /// # use symfuse_kernels::{Op, Product};
    /// assert_eq!(Product.apply(16u8, 17), 16);
    /// ```
    #[inline(always)]
    fn apply(&self, a: T, b: T) -> T
    where
        T: Element,
    {
        let (a, b) = (Pack::splat(into_word(a), T::BYTES), Pack::splat(into_word(b), T::BYTES));
        from_word(self.finish(self.fold(self.start(a), b)).first(T::BYTES))
    }
}

/// An operator on whole packs. It also seals [`Op`].
pub trait Fold<T> {
    /// Whether it is harmless to run on stale registers and drop the result, which saves a branch.
    const TOTAL: bool = true;
    type Accumulator: Copy;

    fn start(&self, first: Pack) -> Self::Accumulator;
    fn fold(&self, so_far: Self::Accumulator, next: Pack) -> Self::Accumulator;
    fn finish(&self, result: Self::Accumulator) -> Pack;
}

/// Adds in the type that [`Element`] lists. Any NaN gives NaN: in `f64` the last source's that
/// has one, and otherwise the GPU's one NaN, which has all bits set but the sign.
#[derive(Clone, Copy, Debug)]
pub struct Sum;

/// Multiplies in the type that [`Element`] lists. NaN is treated as by [`Sum`].
#[derive(Clone, Copy, Debug)]
pub struct Product;

/// Takes the smallest value. -0 is below +0, and NaN is the result only if every source is NaN.
#[derive(Clone, Copy, Debug)]
pub struct Min;

/// Takes the largest value. +0 is above -0, and NaN is the result only if every source is NaN.
#[derive(Clone, Copy, Debug)]
pub struct Max;

/// Adds fp8 values in `f32`. [`Sum`] uses `f16`, as NCCL does, which rounds at every step and can
/// overflow on the way for e5m2.
#[derive(Clone, Copy, Debug)]
pub struct SumInF32;

macro_rules! built_in {
    ($([$($generics:tt)*] $op:ty, $element:ty: $accumulator:ty, $combine:path;)*) => {$(
        impl<$($generics)*> Op<$element> for $op {}

        impl<$($generics)*> Fold<$element> for $op {
            type Accumulator = $accumulator;

            #[inline(always)]
            fn start(&self, first: Pack) -> $accumulator {
                Form::<$element>::from_pack(first)
            }

            #[inline(always)]
            fn fold(&self, so_far: $accumulator, next: Pack) -> $accumulator {
                $combine(so_far, Form::<$element>::from_pack(next))
            }

            #[inline(always)]
            fn finish(&self, result: $accumulator) -> Pack {
                Form::<$element>::into_pack(result)
            }
        }
    )*};
}

built_in! {
    [T: Element] Sum, T: T::Sums, Arithmetic::add;
    [T: Element] Product, T: T::Sums, Arithmetic::mul;
    [T: Element] Min, T: T::Exact, Ordered::min;
    [T: Element] Max, T: T::Exact, Ordered::max;
    [] SumInF32, F8E4M3: [[[f32; 2]; 2]; 4], Arithmetic::add;
    [] SumInF32, F8E5M2: [[[f32; 2]; 2]; 4], Arithmetic::add;
}

#[diagnostic::do_not_recommend]
impl<T: Element, F: Fn(T, T) -> T> Op<T> for F {}

impl<T: Element, F: Fn(T, T) -> T> Fold<T> for F {
    const TOTAL: bool = false;
    type Accumulator = T::Lanes;

    #[inline(always)]
    fn start(&self, first: Pack) -> T::Lanes {
        must_cast(first)
    }

    #[inline(always)]
    fn fold(&self, mut so_far: T::Lanes, next: Pack) -> T::Lanes {
        let next: T::Lanes = must_cast(next);
        unrolled!(lane < 16 / size_of::<T>() => { so_far[lane] = self(so_far[lane], next[lane]) });
        so_far
    }

    #[inline(always)]
    fn finish(&self, result: T::Lanes) -> Pack {
        must_cast(result)
    }
}
