//! Functions of an `f32`, which `core` lacks.
//!
//! These give the same bits on both back ends, and every NaN that they return is `0x7fff_ffff`. The [`fast`] ones are
//! single instructions, and only come close.

use crate::arch::math;
pub use crate::types::float::{div, mul_add, sqrt};

macro_rules! from_libm {
    ($($(#[$doc:meta])* $name:ident($($parameter:ident),*) = $function:ident;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name($($parameter: f32),*) -> f32 {
            // The product changes nothing but a NaN.
            math::mul_f32(libm::$function($($parameter),*), 1.0)
        }
    )*};
}

from_libm! {
    /// `e` to the power of `x`, within 1 ulp.
    exp(x) = expf;
    /// 2 to the power of `x`, within 1 ulp.
    exp2(x) = exp2f;
    /// `exp(x) - 1`, within 1 ulp.
    exp_m1(x) = expm1f;
    /// The natural logarithm, within 1 ulp.
    ln(x) = logf;
    /// `ln(1 + x)`, within 1 ulp.
    ln_1p(x) = log1pf;
    /// The logarithm to the base 2, within 1 ulp.
    log2(x) = log2f;
    /// `x` to the power of `y`, within 1 ulp.
    powf(x, y) = powf;
    /// The hyperbolic tangent, within 3 ulp.
    tanh(x) = tanhf;
    /// The error function, within 1 ulp.
    erf(x) = erff;
    /// The sine, within 1 ulp.
    sin(x) = sinf;
    /// The cosine, within 1 ulp.
    cos(x) = cosf;
}

/// `1 / sqrt(x)`, within 2 ulp.
#[inline(always)]
pub fn rsqrt(x: f32) -> f32 {
    div(1.0, sqrt(x))
}

/// The nearest whole number. Halves go away from zero.
#[inline(always)]
pub fn round(x: f32) -> f32 {
    // With 0.5 itself, the largest number below it would be rounded up to 1.
    trunc(x + 0.5f32.next_down().copysign(x))
}

macro_rules! instructions {
    ($($(#[$doc:meta])* $name:ident = $instruction:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(x: f32) -> f32 {
            crate::arch::math::$instruction(x)
        }
    )*};
}

instructions! {
    /// The nearest whole number. Halves go to the even one.
    round_ties_even = round_f32;
    /// The whole number at or below `x`.
    floor = floor_f32;
    /// The whole number at or above `x`.
    ceil = ceil_f32;
    /// The whole part of `x`.
    trunc = trunc_f32;
}

/// The hardware's approximations. The CPU back end gives values within the same bounds, but not the same bits.
///
/// All but `tanh` take subnormal arguments and results for zeros.
pub mod fast {
    use core::f32::consts::{LN_2, LOG2_E};

    instructions! {
        /// 2 to the power of `x`, with a relative error of up to 2⁻²².
        exp2 = fast_exp2;
        /// The logarithm to the base 2. Its error is up to 2⁻²²: absolute between 0.5 and 2, and relative elsewhere.
        log2 = fast_log2;
        /// The hyperbolic tangent, with a relative error of up to 2⁻¹⁰.
        tanh = fast_tanh;
        /// `1 / sqrt(x)`, with a relative error of up to 2⁻²².
        rsqrt = fast_rsqrt;
        /// `1 / x`, with a relative error of up to 2⁻²³.
        recip = fast_recip;
        /// The sine, with an absolute error of up to 2⁻²⁰ between -π and π.
        sin = fast_sin;
        /// The cosine, likewise.
        cos = fast_cos;
    }

    /// `e` to the power of `x`, with a relative error of up to `(2 + |x|)` times 2⁻²³.
    #[inline(always)]
    pub fn exp(x: f32) -> f32 {
        exp2(x * LOG2_E)
    }

    /// The natural logarithm. Its error is up to 2⁻²¹: absolute between 0.5 and 2, and relative elsewhere.
    #[inline(always)]
    pub fn ln(x: f32) -> f32 {
        log2(x) * LN_2
    }
}
