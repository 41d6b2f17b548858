//! What `core` lacks for `f32`. Both back ends give the same bits.

use crate::arch::math;

/// The correctly rounded square root.
#[inline(always)]
pub fn sqrt(value: f32) -> f32 {
    math::sqrt_f32(value)
}

/// `a * b + c` in one instruction, rounded once. The compiler never fuses the two by itself.
#[inline(always)]
pub fn mul_add(a: f32, b: f32, c: f32) -> f32 {
    math::mul_add_f32(a, b, c)
}

/// The correctly rounded `a / b`. Unlike the operator, it gives the GPU's NaN on the CPU too.
#[inline(always)]
pub fn div(a: f32, b: f32) -> f32 {
    math::div_f32(a, b)
}
