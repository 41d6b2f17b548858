//! Packed fp8 conversions, from sm_89 on. Narrowing rounds to nearest even and saturates.

use super::ptx::instructions;

// SAFETY: they touch registers only.
instructions! {
    options(pure, nomem, nostack);
    pub fn f16x2_from_e4m3(pair: u16) -> wide: u32 = "cvt.rn.f16x2.e4m3x2 {wide}, {pair};";
    pub fn e4m3_from_f16x2(wide: u32) -> pair: u16 = "cvt.rn.satfinite.e4m3x2.f16x2 {pair}, {wide};";
    pub fn e5m2_from_f16x2(wide: u32) -> pair: u16 = "cvt.rn.satfinite.e5m2x2.f16x2 {pair}, {wide};";
    pub fn e4m3_from_f32x2([low, high]: [f32; 2]) -> pair: u16 = "cvt.rn.satfinite.e4m3x2.f32 {pair}, {high}, {low};";
    pub fn e5m2_from_f32x2([low, high]: [f32; 2]) -> pair: u16 = "cvt.rn.satfinite.e5m2x2.f32 {pair}, {high}, {low};";
}
