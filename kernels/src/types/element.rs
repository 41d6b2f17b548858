//! The element types, and the registers in which each is reduced.

use core::ops::IndexMut;

use bytemuck::{Pod, must_cast};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::arch::pack::{Pack, from_word, into_word};
use crate::arch::{fp8, math};
use crate::types::lanes::{Arithmetic, Bf16x2, F16x2, I8x4, I16x2, Ordered, U8x4, U16x2, Unrounded, zip};

/// A type that the primitives can reduce and copy.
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
    /// The type as a value.
    const TYPE: ElementType;

    /// Its [name](ElementType::name).
    const NAME: &'static str = Self::TYPE.name();

    /// What [hooks](crate::hooks()) and [fragments](crate::Fragment) compute in: `f32` for the
    /// narrower floats, and otherwise the element.
    type Wide: Element;

    /// The exact value in the wide type.
    #[inline(always)]
    fn to_wide(self) -> Self::Wide {
        from_word(Self::widen(Pack::splat(into_word(self), Self::BYTES))[0].first(8))
    }

    /// `wide`, rounded to nearest even; fp8 saturates. On a GPU this and [`to_wide`](Self::to_wide) are the hardware's
    /// conversions, where those of `half` and `float8` take dozens of instructions.
    #[inline(always)]
    fn from_wide(wide: Self::Wide) -> Self {
        from_word(Self::narrow([Pack::splat(into_word(wide), Self::Wide::BYTES); 4]).first(8))
    }
}

/// How a pack of one element type sits in registers. It also seals [`Element`].
pub trait Registers: Pod {
    const BYTES: u64 = size_of::<Self>() as u64;
    const PER_PACK: usize = 16 / size_of::<Self>();
    /// The unsigned integer of its size.
    type Bits: Element;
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
    ($(
        $variant:ident($type:ty, $name:literal, $bits:ty):
        $sums:ty, $exact:ty, $wide:ty as $widened:ty $(, $add_words:path)?;
    )*) => {
        /// An [`Element`] that is chosen at run time.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum ElementType {$(
            #[doc = concat!("`", stringify!($type), "`")]
            $variant,
        )*}

        impl ElementType {
            /// All of them, in the order of their numbers.
            pub const ALL: [Self; 14] = [$(Self::$variant),*];

            /// Its name in messages and kernel entries: `f32`, `bf16`, `e4m3`, `u8` and so on.
            pub const fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            /// The size of one element.
            pub const fn bytes(self) -> usize {
                [$(size_of::<$type>()),*][self as usize]
            }
        }

        $(impl Element for $type {
            const TYPE: ElementType = ElementType::$variant;
            type Wide = $wide;
        }

        impl Registers for $type {
            type Bits = $bits;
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
        })*
    };
}

elements! {
    F32(f32, "f32", u32): [f32; 4], [f32; 4], f32 as [f32; 4];
    Bf16(bf16, "bf16", u16): [[f32; 2]; 4], [Bf16x2; 4], f32 as [[f32; 2]; 4], math::add_bf16x2;
    F16(f16, "f16", u16): [[f32; 2]; 4], [F16x2; 4], f32 as [[f32; 2]; 4], math::add_f16x2;
    F64(f64, "f64", u64): [f64; 2], [f64; 2], f64 as [f64; 2];
    E4m3(F8E4M3, "e4m3", u8): [[F16x2; 2]; 4], [[F16x2; 2]; 4], f32 as [[[f32; 2]; 2]; 4];
    E5m2(F8E5M2, "e5m2", u8): [[F16x2; 2]; 4], [[Unrounded; 2]; 4], f32 as [[[f32; 2]; 2]; 4];
    I8(i8, "i8", u8): [U8x4; 4], [I8x4; 4], i8 as [U8x4; 4];
    U8(u8, "u8", u8): [U8x4; 4], [U8x4; 4], u8 as [U8x4; 4];
    I16(i16, "i16", u16): [U16x2; 4], [I16x2; 4], i16 as [U16x2; 4];
    U16(u16, "u16", u16): [U16x2; 4], [U16x2; 4], u16 as [U16x2; 4];
    I32(i32, "i32", u32): [i32; 4], [i32; 4], i32 as [i32; 4];
    U32(u32, "u32", u32): [u32; 4], [u32; 4], u32 as [u32; 4];
    I64(i64, "i64", u64): [i64; 2], [i64; 2], i64 as [i64; 2];
    U64(u64, "u64", u64): [u64; 2], [u64; 2], u64 as [u64; 2];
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
forms!(by pair: F8E5M2 => Unrounded, |pair| Unrounded(widen_e5m2(pair).0), high_bytes);

/// An e5m2 value is the high byte of an f16.
#[inline(always)]
fn widen_e5m2(pair: u16) -> F16x2 {
    F16x2(math::into_high_bytes(pair))
}

/// Narrows e5m2 values that were only compared, whose infinities must not saturate.
#[inline(always)]
fn high_bytes(Unrounded(pair): Unrounded) -> u16 {
    (pair >> 8 & 0xff | pair >> 16 & 0xff00) as u16
}
