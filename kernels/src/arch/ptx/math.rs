//! Floating-point arithmetic and conversions. Pairs of 16-bit floats travel as `u32`.

use core::arch::asm;

use super::instructions;

// SAFETY: they touch registers only.
instructions! {
    options(pure, nomem, nostack);
    pub fn add_f32(a: f32, b: f32) -> c: f32 = "add.rn.f32 {c}, {a}, {b};";
    pub fn mul_f32(a: f32, b: f32) -> c: f32 = "mul.rn.f32 {c}, {a}, {b};";
    pub fn div_f32(a: f32, b: f32) -> c: f32 = "div.rn.f32 {c}, {a}, {b};";
    pub fn min_f32(a: f32, b: f32) -> c: f32 = "min.f32 {c}, {a}, {b};";
    pub fn max_f32(a: f32, b: f32) -> c: f32 = "max.f32 {c}, {a}, {b};";
    pub fn add_f16x2(a: u32, b: u32) -> c: u32 = "add.rn.f16x2 {c}, {a}, {b};";
    pub fn mul_f16x2(a: u32, b: u32) -> c: u32 = "mul.rn.f16x2 {c}, {a}, {b};";
    pub fn min_f16x2(a: u32, b: u32) -> c: u32 = "min.f16x2 {c}, {a}, {b};";
    pub fn max_f16x2(a: u32, b: u32) -> c: u32 = "max.f16x2 {c}, {a}, {b};";
    pub fn min_bf16x2(a: u32, b: u32) -> c: u32 = "min.bf16x2 {c}, {a}, {b};";
    pub fn max_bf16x2(a: u32, b: u32) -> c: u32 = "max.bf16x2 {c}, {a}, {b};";

    pub fn round_f32(x: f32) -> y: f32 = "cvt.rni.f32.f32 {y}, {x};";
    pub fn floor_f32(x: f32) -> y: f32 = "cvt.rmi.f32.f32 {y}, {x};";
    pub fn ceil_f32(x: f32) -> y: f32 = "cvt.rpi.f32.f32 {y}, {x};";
    pub fn trunc_f32(x: f32) -> y: f32 = "cvt.rzi.f32.f32 {y}, {x};";
    pub fn fast_exp2(x: f32) -> y: f32 = "ex2.approx.ftz.f32 {y}, {x};";
    pub fn fast_log2(x: f32) -> y: f32 = "lg2.approx.ftz.f32 {y}, {x};";
    pub fn fast_tanh(x: f32) -> y: f32 = "tanh.approx.f32 {y}, {x};";
    pub fn fast_rsqrt(x: f32) -> y: f32 = "rsqrt.approx.ftz.f32 {y}, {x};";
    pub fn fast_recip(x: f32) -> y: f32 = "rcp.approx.ftz.f32 {y}, {x};";
    pub fn fast_sin(x: f32) -> y: f32 = "sin.approx.ftz.f32 {y}, {x};";
    pub fn fast_cos(x: f32) -> y: f32 = "cos.approx.ftz.f32 {y}, {x};";

    pub fn widen_f16x2(pair: u32) -> [low, high]: [f32; 2] =
        "{{ .reg .b16 l, h; mov.b32 {{l, h}}, {pair}; cvt.f32.f16 {low}, l; cvt.f32.f16 {high}, h; }}";
    pub fn narrow_f16x2([low, high]: [f32; 2]) -> pair: u32 = "cvt.rn.f16x2.f32 {pair}, {high}, {low};";
    pub fn narrow_bf16x2([low, high]: [f32; 2]) -> pair: u32 = "cvt.rn.bf16x2.f32 {pair}, {high}, {low};";
    fn spread_bytes(pair: u32) -> lanes: u32 = "prmt.b32 {lanes}, {pair}, 0, 0x1404;";
}

// These three work in place. With a register of their own for the result, ptxas makes other code.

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

/// Two bytes as the high bytes of two 16-bit lanes. Written as shifts, it takes three instructions.
#[inline(always)]
pub fn into_high_bytes(pair: u16) -> u32 {
    spread_bytes(pair.into())
}
