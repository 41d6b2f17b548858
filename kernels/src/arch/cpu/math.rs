//! Floating-point arithmetic and conversions that give the GPU's bits, NaNs included.

use core::convert::identity;

use half::{bf16, f16};

const NAN_16: u16 = 0x7fff;

/// The GPU has one 32-bit NaN for all results.
fn canonical(value: f32) -> f32 {
    if value.is_nan() { f32::from_bits(0x7fff_ffff) } else { value }
}

pub fn add_f32(a: f32, b: f32) -> f32 {
    canonical(a + b)
}

pub fn mul_f32(a: f32, b: f32) -> f32 {
    canonical(a * b)
}

// `f32::min` and `f32::max` leave the order of the zeros open, and may pass on a signalling NaN.
pub fn min_f32(a: f32, b: f32) -> f32 {
    canonical(if b.is_nan() || !a.is_nan() && a.total_cmp(&b).is_lt() { a } else { b })
}

pub fn max_f32(a: f32, b: f32) -> f32 {
    canonical(if b.is_nan() || !a.is_nan() && a.total_cmp(&b).is_gt() { a } else { b })
}

/// In 64 bits the GPU passes an operand's NaN on, quieted.
fn with_gpu_nan(a: f64, b: f64, result: f64) -> f64 {
    let quiet = |nan: f64| f64::from_bits(nan.to_bits() | 1 << 51);
    match (a.is_nan(), b.is_nan()) {
        (_, true) => quiet(b),
        (true, _) => quiet(a),
        _ if result.is_nan() => f64::from_bits(0xfff8 << 48),
        _ => result,
    }
}

pub fn add_f64(a: f64, b: f64) -> f64 {
    with_gpu_nan(a, b, a + b)
}

pub fn mul_f64(a: f64, b: f64) -> f64 {
    with_gpu_nan(a, b, a * b)
}

pub fn widen_f16x2(pair: u32) -> [f32; 2] {
    bytemuck::cast::<_, [f16; 2]>(pair).map(f16::to_f32)
}

fn widen_bf16x2(pair: u32) -> [f32; 2] {
    bytemuck::cast::<_, [bf16; 2]>(pair).map(bf16::to_f32)
}

pub fn narrow_f16x2(wide: [f32; 2]) -> u32 {
    bytemuck::cast(wide.map(|x| if x.is_nan() { NAN_16 } else { f16::from_f32(x).to_bits() }))
}

pub fn narrow_bf16x2(wide: [f32; 2]) -> u32 {
    bytemuck::cast(wide.map(|x| if x.is_nan() { NAN_16 } else { bf16::from_f32(x).to_bits() }))
}

// An f32 has more than twice the digits of an f16, so rounding twice equals rounding once.
macro_rules! through_f32 {
    ($($name:ident = $narrow:ident($op:ident($widen:ident));)*) => {$(
        pub fn $name(a: u32, b: u32) -> u32 {
            let (a, b) = ($widen(a), $widen(b));
            $narrow([$op(a[0], b[0]), $op(a[1], b[1])])
        }
    )*};
}

through_f32! {
    add_f16x2 = narrow_f16x2(add_f32(widen_f16x2));
    mul_f16x2 = narrow_f16x2(mul_f32(widen_f16x2));
    min_f16x2 = narrow_f16x2(min_f32(widen_f16x2));
    max_f16x2 = narrow_f16x2(max_f32(widen_f16x2));
    add_bf16x2 = narrow_bf16x2(add_f32(widen_bf16x2));
    min_bf16x2 = narrow_bf16x2(min_f32(widen_bf16x2));
    max_bf16x2 = narrow_bf16x2(max_f32(widen_bf16x2));
}

pub fn into_high_bytes(pair: u16) -> u32 {
    u32::from(pair & 0xff) << 8 | u32::from(pair >> 8) << 24
}

pub fn div_f32(a: f32, b: f32) -> f32 {
    canonical(a / b)
}

pub fn sqrt_f32(value: f32) -> f32 {
    canonical(value.sqrt())
}

pub fn mul_add_f32(a: f32, b: f32, c: f32) -> f32 {
    canonical(a.mul_add(b, c))
}

/// What the GPU's `.ftz` does to an operand or a result.
pub fn flushed(value: f32) -> f32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }
}

macro_rules! unary {
    ($($name:ident = $around:ident($function:expr);)*) => {$(
        pub fn $name(x: f32) -> f32 {
            canonical($around($function(f64::from($around(x))) as f32))
        }
    )*};
}

unary! {
    round_f32 = identity(f64::round_ties_even);
    floor_f32 = identity(f64::floor);
    ceil_f32 = identity(f64::ceil);
    trunc_f32 = identity(f64::trunc);
    fast_exp2 = flushed(libm::exp2);
    fast_log2 = flushed(libm::log2);
    fast_tanh = identity(libm::tanh);
    fast_rsqrt = flushed(|x: f64| x.sqrt().recip());
    fast_recip = flushed(f64::recip);
    fast_sin = flushed(libm::sin);
    fast_cos = flushed(libm::cos);
}
