//! Floating-point arithmetic and conversions. Pairs of 16-bit floats travel as `u32`.

use core::arch::asm;

super::binary_instructions! {
    add_f32: f32 = "add.rn.f32";
    mul_f32: f32 = "mul.rn.f32";
    div_f32: f32 = "div.rn.f32";
    min_f32: f32 = "min.f32";
    max_f32: f32 = "max.f32";
    add_f16x2: u32 = "add.rn.f16x2";
    mul_f16x2: u32 = "mul.rn.f16x2";
    min_f16x2: u32 = "min.f16x2";
    max_f16x2: u32 = "max.f16x2";
    min_bf16x2: u32 = "min.bf16x2";
    max_bf16x2: u32 = "max.bf16x2";
}

#[inline(always)]
pub fn sqrt_f32(mut value: f32) -> f32 {
    // SAFETY: the instruction touches registers only.
    unsafe { asm!("sqrt.rn.f32 {0}, {0};", inout(reg32) value, options(pure, nomem, nostack)) };
    value
}

#[inline(always)]
pub fn mul_add_f32(a: f32, b: f32, mut c: f32) -> f32 {
    // SAFETY: the instruction touches registers only.
    unsafe {
        asm!("fma.rn.f32 {0}, {1}, {2}, {0};", inout(reg32) c, in(reg32) a, in(reg32) b, options(pure, nomem, nostack))
    };
    c
}

/// sm_80 has no such addition, so this multiplies by one as well.
#[inline(always)]
pub fn add_bf16x2(a: u32, mut b: u32) -> u32 {
    // SAFETY: the instruction touches registers only.
    unsafe {
        asm!(
            "fma.rn.bf16x2 {0}, {1}, {2}, {0};",
            inout(reg32) b, in(reg32) a, in(reg32) 0x3f80_3f80,
            options(pure, nomem, nostack),
        );
    }
    b
}

#[inline(always)]
pub fn add_f64(a: f64, b: f64) -> f64 {
    a + b
}

#[inline(always)]
pub fn mul_f64(a: f64, b: f64) -> f64 {
    a * b
}

#[inline(always)]
pub fn widen_f16x2(pair: u32) -> [f32; 2] {
    let (low, high);
    // SAFETY: the instructions touch registers only.
    unsafe {
        asm!(
            "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {}; cvt.f32.f16 {}, l; cvt.f32.f16 {}, h; }}",
            in(reg32) pair, out(reg32) low, out(reg32) high,
            options(pure, nomem, nostack),
        );
    }
    [low, high]
}

macro_rules! narrowing {
    ($($name:ident = $instruction:literal;)*) => {$(
        #[inline(always)]
        pub fn $name([low, high]: [f32; 2]) -> u32 {
            let pair;
            // SAFETY: the instruction touches registers only.
            unsafe {
                asm!(
                    concat!($instruction, " {}, {}, {};"),
                    out(reg32) pair, in(reg32) high, in(reg32) low,
                    options(pure, nomem, nostack),
                );
            }
            pair
        }
    )*};
}

narrowing! {
    narrow_f16x2 = "cvt.rn.f16x2.f32";
    narrow_bf16x2 = "cvt.rn.bf16x2.f32";
}

/// Two bytes as the high bytes of two 16-bit lanes. Written as shifts, it takes three instructions.
#[inline(always)]
pub fn into_high_bytes(pair: u16) -> u32 {
    let lanes;
    // SAFETY: the instruction touches registers only.
    unsafe {
        asm!("prmt.b32 {}, {}, 0, 0x1404;", out(reg32) lanes, in(reg32) u32::from(pair), options(pure, nomem, nostack))
    };
    lanes
}
