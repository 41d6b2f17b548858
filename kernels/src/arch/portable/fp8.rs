//! The fp8 conversions without their instructions, giving the same bits. They are free of
//! branches, which `float8`'s are not, because sm_80 runs them in its hot loop.

use super::math;

#[inline(always)]
pub fn f16x2_from_e4m3(pair: u16) -> u32 {
    const TIMES_256: u32 = 0x5c00_5c00;
    let spread = u32::from(pair & 0xff) | u32::from(pair >> 8) << 16;
    let magnitude = spread & 0x007f_007f;
    // Only NaN, 0x7f, carries into bit 7, which then completes an all-ones exponent.
    let nan = (magnitude + 0x0001_0001) & 0x0080_0080;
    // The product corrects the exponent's bias and normalises subnormals.
    math::mul_f16x2((spread & 0x0080_0080) << 8 | (magnitude | nan) << 7, TIMES_256)
}

#[inline(always)]
fn narrow<const MANTISSA_BITS: u32, const BIAS: u32>(value: f32, largest: f32) -> u16 {
    let dropped = 23 - MANTISSA_BITS;
    let magnitude = (value.to_bits() & 0x7fff_ffff).min(largest.to_bits());
    let rounded = magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    let normal = (rounded >> dropped).wrapping_sub((127 - BIAS) << MANTISSA_BITS);
    // Adding a number whose last place is the subnormal step lets the adder do the rounding.
    let anchor = (128 - BIAS + dropped) << 23;
    let subnormal = (f32::from_bits(magnitude) + f32::from_bits(anchor)).to_bits() - anchor;
    let code = if magnitude < (128 - BIAS) << 23 { subnormal } else { normal };
    if value.is_nan() { 0x7f } else { (code | value.to_bits() >> 24 & 0x80) as u16 }
}

#[inline(always)]
pub fn e4m3_from_f32x2([low, high]: [f32; 2]) -> u16 {
    narrow::<3, 7>(low, 448.0) | narrow::<3, 7>(high, 448.0) << 8
}

#[inline(always)]
pub fn e5m2_from_f32x2([low, high]: [f32; 2]) -> u16 {
    narrow::<2, 15>(low, 57344.0) | narrow::<2, 15>(high, 57344.0) << 8
}

#[inline(always)]
pub fn e4m3_from_f16x2(wide: u32) -> u16 {
    e4m3_from_f32x2(math::widen_f16x2(wide))
}

#[inline(always)]
pub fn e5m2_from_f16x2(wide: u32) -> u16 {
    e5m2_from_f32x2(math::widen_f16x2(wide))
}
