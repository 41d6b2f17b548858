//! The built-in operators on each kind of register.

use bytemuck::{Pod, Zeroable};

use crate::arch::{int16x2, math, unrolled};

/// Something that can be added and multiplied, lane by lane.
pub trait Arithmetic: Copy {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
}

/// Something that can be compared, lane by lane.
pub trait Ordered: Copy {
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
}

#[inline(always)]
pub fn zip<L: Copy, const N: usize>(mut a: [L; N], b: [L; N], op: impl Fn(L, L) -> L) -> [L; N] {
    unrolled!(lane < N => { a[lane] = op(a[lane], b[lane]) });
    a
}

macro_rules! implement {
    ($([$($generics:tt)*])? $trait:ident for $type:ty: |$a:ident, $b:ident| $($method:ident = $body:expr),*) => {
        impl$(<$($generics)*>)? $trait for $type {$(
            #[inline(always)]
            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $body
            }
        )*}
    };
}

implement!([L: Arithmetic, const N: usize] Arithmetic for [L; N]: |a, b| add = zip(a, b, L::add), mul = zip(a, b, L::mul));
implement!([L: Ordered, const N: usize] Ordered for [L; N]: |a, b| min = zip(a, b, L::min), max = zip(a, b, L::max));

implement!(Arithmetic for f32: |a, b| add = math::add_f32(a, b), mul = math::mul_f32(a, b));
implement!(Ordered for f32: |a, b| min = math::min_f32(a, b), max = math::max_f32(a, b));
implement!(Arithmetic for f64: |a, b| add = math::add_f64(one_nan(a, b), b), mul = math::mul_f64(one_nan(a, b), b));
implement!(Ordered for f64: |a, b|
    min = if b.is_nan() || a < b || a == b && a.is_sign_negative() { a } else { b },
    max = if b.is_nan() || a > b || a == b && a.is_sign_positive() { a } else { b }
);

/// Of two 64-bit NaNs the GPU passes one on, and which depends on how the assembler ordered the
/// operands. Making both the later one keeps the bits independent of the code path.
#[inline(always)]
fn one_nan(so_far: f64, next: f64) -> f64 {
    if next.is_nan() { next } else { so_far }
}

macro_rules! whole_integers {
    ($($type:ty)*) => {$(
        implement!(Arithmetic for $type: |a, b| add = a.wrapping_add(b), mul = a.wrapping_mul(b));
        implement!(Ordered for $type: |a, b| min = Ord::min(a, b), max = Ord::max(a, b));
    )*};
}

whole_integers!(i32 u32 i64 u64);

macro_rules! packed_words {
    ($($name:ident)*) => {$(
        #[repr(transparent)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        pub struct $name(pub u32);
    )*};
}

// `Unrounded` is two e5m2 values as `f16`s, which are only compared.
packed_words!(F16x2 Unrounded Bf16x2 I16x2 U16x2 I8x4 U8x4);

macro_rules! on_words {
    ($trait:ident for $type:ident: $($method:ident = $function:expr),*) => {
        implement!($trait for $type: |a, b| $($method = $type($function(a.0, b.0))),*);
    };
}

on_words!(Arithmetic for F16x2: add = math::add_f16x2, mul = math::mul_f16x2);
on_words!(Ordered for F16x2: min = math::min_f16x2, max = math::max_f16x2);
on_words!(Ordered for Unrounded: min = math::min_f16x2, max = math::max_f16x2);
on_words!(Ordered for Bf16x2: min = math::min_bf16x2, max = math::max_bf16x2);

// Wrapping sums and products have the same bits whatever the sign.
on_words!(Arithmetic for U16x2: add = int16x2::add, mul = mul_16x2);
on_words!(Ordered for U16x2: min = int16x2::min_unsigned, max = int16x2::max_unsigned);
on_words!(Ordered for I16x2: min = int16x2::min_signed, max = int16x2::max_signed);
on_words!(Arithmetic for U8x4: add = add_8x4, mul = mul_8x4);
on_words!(Ordered for U8x4: min = compare_8x4(int16x2::min_unsigned), max = compare_8x4(int16x2::max_unsigned));
on_words!(Ordered for I8x4: min = compare_8x4(int16x2::min_signed), max = compare_8x4(int16x2::max_signed));

#[inline(always)]
fn mul_16x2(a: u32, b: u32) -> u32 {
    a.wrapping_mul(b) & 0xffff | (a & 0xffff_0000).wrapping_mul(b >> 16)
}

/// Adds the low seven bits of each byte, where no carry can leave it, then the top bits without carry.
#[inline(always)]
fn add_8x4(a: u32, b: u32) -> u32 {
    ((a & 0x7f7f_7f7f) + (b & 0x7f7f_7f7f)) ^ (a ^ b) & 0x8080_8080
}

#[inline(always)]
fn mul_8x4(a: u32, b: u32) -> u32 {
    let byte = |shift: u32| (a & 0xff << shift).wrapping_mul(b >> shift) & 0xff << shift;
    byte(0) | byte(8) | byte(16) | byte(24)
}

/// The high byte of a 16-bit minimum or maximum does not depend on the low bytes.
#[inline(always)]
fn compare_8x4(compare_16x2: impl Fn(u32, u32) -> u32) -> impl Fn(u32, u32) -> u32 {
    move |a, b| compare_16x2(a, b) & 0xff00_ff00 | compare_16x2(a << 8, b << 8) >> 8 & 0x00ff_00ff
}
