//! The element types, and the registers in which each is reduced.

use core::ops::IndexMut;

use bytemuck::{Pod, must_cast};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::arch::{fp8, math};
use crate::lanes::{Arithmetic, Bf16x2, F16x2, I8x4, I16x2, Ordered, U8x4, U16x2, zip};
use crate::pack::Pack;

/// A type that the building blocks can reduce and copy.
///
/// | Element | Sums and products are kept in | Back to the element |
/// |---|---|---|
/// | `f32`, `f64` | the element | |
/// | [`f16`](struct@f16), [`bf16`] | `f32` | once, to nearest even |
/// | [`F8E4M3`], [`F8E5M2`] | `f16`, or `f32` with [`SumInF32`](crate::SumInF32) | once, to nearest even, saturating |
/// | 8- to 64-bit integers | the element, wrapping | |
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an element type of symfuse",
    note = "the elements are f32, f64, f16, bf16, F8E4M3, F8E5M2 and the 8- to 64-bit integers"
)]
pub trait Element: Registers + Send + Sync {
    /// Its name in messages and kernel entries: `f32`, `bf16`, `e4m3`, `u8` and so on.
    const NAME: &'static str;

    /// What [hooks](crate::hooks()) and [fragments](crate::Fragment) compute in: `f32` for the
    /// narrower floats, and otherwise the element.
    type Wide: Element;
}

/// How a pack of one element type sits in registers. It also seals [`Element`].
pub trait Registers: Pod {
    const BYTES: u64 = size_of::<Self>() as u64;
    const PER_PACK: usize = 16 / size_of::<Self>();
    /// One lane per element, for closures.
    type Lanes: Pod + IndexMut<usize, Output = Self>;
    type Sums: Form<Self> + Arithmetic;
    /// Holds every value exactly, and gives it back unchanged.
    type Exact: Form<Self> + Ordered;

    /// A pack's elements in the wide type, in as many packs as they take.
    fn widen(pack: Pack) -> [Pack; 4];
    fn narrow(wide: [Pack; 4]) -> Pack;

    /// The rounded sums, as [`Sum`](crate::Sum) gives them.
    fn add_packs(a: Pack, b: Pack) -> Pack;
}

/// A way to hold a pack of `T`.
pub trait Form<T>: Copy {
    fn from_pack(pack: Pack) -> Self;
    fn into_pack(self) -> Pack;
}

macro_rules! elements {
    ($($type:ty, $name:literal: $sums:ty, $exact:ty, $wide:ty as $widened:ty $(, $add_words:path)?;)*) => {$(
        impl Element for $type {
            const NAME: &'static str = $name;
            type Wide = $wide;
        }

        impl Registers for $type {
            type Lanes = [$type; 16 / size_of::<$type>()];
            type Sums = $sums;
            type Exact = $exact;

            #[inline(always)]
            fn widen(pack: Pack) -> [Pack; 4] {
                must_cast([<$widened as Form<$type>>::from_pack(pack); 64 / size_of::<$widened>()])
            }

            #[inline(always)]
            fn narrow(wide: [Pack; 4]) -> Pack {
                Form::<$type>::into_pack(must_cast::<_, [$widened; 64 / size_of::<$widened>()]>(wide)[0])
            }

            #[inline(always)]
            #[allow(unreachable_code, reason = "some types have an instruction that needs no conversion")]
            fn add_packs(a: Pack, b: Pack) -> Pack {
                $(return Pack(zip(a.0, b.0, $add_words));)?
                let sums = <$sums as Form<$type>>::from_pack;
                Form::<$type>::into_pack(Arithmetic::add(sums(a), sums(b)))
            }
        }
    )*};
}

elements! {
    f32, "f32": [f32; 4], [f32; 4], f32 as [f32; 4];
    f64, "f64": [f64; 2], [f64; 2], f64 as [f64; 2];
    f16, "f16": [[f32; 2]; 4], [F16x2; 4], f32 as [[f32; 2]; 4], math::add_f16x2;
    bf16, "bf16": [[f32; 2]; 4], [Bf16x2; 4], f32 as [[f32; 2]; 4], math::add_bf16x2;
    F8E4M3, "e4m3": [[F16x2; 2]; 4], [[F16x2; 2]; 4], f32 as [[[f32; 2]; 2]; 4];
    F8E5M2, "e5m2": [[F16x2; 2]; 4], [[Unrounded; 2]; 4], f32 as [[[f32; 2]; 2]; 4];
    i8, "i8": [U8x4; 4], [I8x4; 4], i8 as [U8x4; 4];
    u8, "u8": [U8x4; 4], [U8x4; 4], u8 as [U8x4; 4];
    i16, "i16": [U16x2; 4], [I16x2; 4], i16 as [U16x2; 4];
    u16, "u16": [U16x2; 4], [U16x2; 4], u16 as [U16x2; 4];
    i32, "i32": [i32; 4], [i32; 4], i32 as [i32; 4];
    u32, "u32": [u32; 4], [u32; 4], u32 as [u32; 4];
    i64, "i64": [i64; 2], [i64; 2], i64 as [i64; 2];
    u64, "u64": [u64; 2], [u64; 2], u64 as [u64; 2];
}

macro_rules! forms {
    (same bits: $($type:ty => $form:ty),*) => {$(
        forms!($type => $form, |pack| must_cast(pack), |form| must_cast(form));
    )*};
    (by word: $type:ty => $lane:ty, $widen:expr, $narrow:expr) => {
        forms!($type => [$lane; 4], |pack| pack.map($widen), |form| Pack::collect(form, $narrow));
    };
    (by pair: $type:ty => $lane:ty, $widen:expr, $narrow:expr) => {
        forms!(
            by word: $type => [$lane; 2],
            |word| [$widen(word as u16), $widen((word >> 16) as u16)],
            |[low, high]| u32::from($narrow(low)) | u32::from($narrow(high)) << 16
        );
    };
    ($type:ty => $form:ty, |$pack:ident| $from:expr, |$value:ident| $into:expr) => {
        impl Form<$type> for $form {
            #[inline(always)]
            fn from_pack($pack: Pack) -> Self {
                $from
            }

            #[inline(always)]
            fn into_pack(self) -> Pack {
                let $value = self;
                $into
            }
        }
    };
}

forms!(same bits:
    f32 => [f32; 4], f64 => [f64; 2], f16 => [F16x2; 4], bf16 => [Bf16x2; 4],
    i8 => [U8x4; 4], i8 => [I8x4; 4], u8 => [U8x4; 4], i16 => [U16x2; 4], i16 => [I16x2; 4], u16 => [U16x2; 4],
    i32 => [i32; 4], u32 => [u32; 4], i64 => [i64; 2], u64 => [u64; 2]
);
forms!(by word: f16 => [f32; 2], math::widen_f16x2, math::narrow_f16x2);
forms!(by word: bf16 => [f32; 2], |word| [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)], math::narrow_bf16x2);
forms!(by pair: F8E4M3 => F16x2, |pair| F16x2(fp8::f16x2_from_e4m3(pair)), |wide: F16x2| fp8::e4m3_from_f16x2(wide.0));
forms!(by pair: F8E5M2 => F16x2, widen_e5m2, |wide: F16x2| fp8::e5m2_from_f16x2(wide.0));
forms!(by pair: F8E4M3 => [f32; 2], |pair| math::widen_f16x2(fp8::f16x2_from_e4m3(pair)), fp8::e4m3_from_f32x2);
forms!(by pair: F8E5M2 => [f32; 2], |pair| math::widen_f16x2(widen_e5m2(pair).0), fp8::e5m2_from_f32x2);
forms!(by pair: F8E5M2 => Unrounded, |pair| Unrounded(widen_e5m2(pair)), Unrounded::high_bytes);

/// An e5m2 value is the high byte of an f16.
#[inline(always)]
fn widen_e5m2(pair: u16) -> F16x2 {
    F16x2(math::into_high_bytes(pair))
}

/// Two e5m2 values that are only compared. Narrowing must not saturate their infinities.
#[derive(Clone, Copy)]
pub struct Unrounded(F16x2);

impl Unrounded {
    #[inline(always)]
    fn high_bytes(self) -> u16 {
        (self.0.0 >> 8 & 0xff | self.0.0 >> 16 & 0xff00) as u16
    }
}

impl Ordered for Unrounded {
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }
}
