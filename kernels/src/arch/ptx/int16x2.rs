//! Arithmetic on pairs of 16-bit integers, from sm_90 on.

use super::ptx::instructions;

// SAFETY: they touch registers only.
instructions! {
    options(pure, nomem, nostack);
    pub fn add(a: u32, b: u32) -> c: u32 = "add.u16x2 {c}, {a}, {b};";
    pub fn min_signed(a: u32, b: u32) -> c: u32 = "min.s16x2 {c}, {a}, {b};";
    pub fn max_signed(a: u32, b: u32) -> c: u32 = "max.s16x2 {c}, {a}, {b};";
    pub fn min_unsigned(a: u32, b: u32) -> c: u32 = "min.u16x2 {c}, {a}, {b};";
    pub fn max_unsigned(a: u32, b: u32) -> c: u32 = "max.u16x2 {c}, {a}, {b};";
}
