//! Packed fp8 conversions, from sm_89 on. Narrowing rounds to nearest even and saturates.

use core::arch::asm;

#[inline(always)]
pub fn f16x2_from_e4m3(pair: u16) -> u32 {
    let wide;
    // SAFETY: the instruction touches registers only.
    unsafe { asm!("cvt.rn.f16x2.e4m3x2 {}, {};", out(reg32) wide, in(reg16) pair, options(pure, nomem, nostack)) };
    wide
}

macro_rules! narrowing {
    ($format:literal: $from_f16:ident, $from_f32:ident) => {
        #[inline(always)]
        pub fn $from_f16(wide: u32) -> u16 {
            let pair;
            // SAFETY: the instruction touches registers only.
            unsafe {
                asm!(
                    concat!("cvt.rn.satfinite.", $format, ".f16x2 {}, {};"),
                    out(reg16) pair, in(reg32) wide,
                    options(pure, nomem, nostack),
                );
            }
            pair
        }

        #[inline(always)]
        pub fn $from_f32([low, high]: [f32; 2]) -> u16 {
            let pair;
            // SAFETY: the instruction touches registers only.
            unsafe {
                asm!(
                    concat!("cvt.rn.satfinite.", $format, ".f32 {}, {}, {};"),
                    out(reg16) pair, in(reg32) high, in(reg32) low,
                    options(pure, nomem, nostack),
                );
            }
            pair
        }
    };
}

narrowing!("e4m3x2": e4m3_from_f16x2, e4m3_from_f32x2);
narrowing!("e5m2x2": e5m2_from_f16x2, e5m2_from_f32x2);
