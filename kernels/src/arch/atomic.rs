//! Each type's atomic operations: the instruction for the GPU, beside what it computes for the CPU.
//!
//! The contract of every call is that of the [other accesses](super). The address is generic.

use bytemuck::{Pod, must_cast};
use half::{bf16, f16};

pub use super::back_end::atomic::fence;
use super::back_end::atomic::{load, store, update};
use super::order::Strong;

pub trait Numbers: Pod {
    unsafe fn load(at: Strong) -> Self;
    unsafe fn store(at: Strong, value: Self);
    unsafe fn compare_exchange(at: Strong, expected: Self, value: Self) -> Self;
}

pub trait Sums: Numbers {
    unsafe fn add(at: Strong, value: Self) -> Self;
}

pub trait Words: Numbers {
    unsafe fn exchange(at: Strong, value: Self) -> Self;
}

pub trait Integers: Words + Sums {
    unsafe fn min(at: Strong, value: Self) -> Self;
    unsafe fn max(at: Strong, value: Self) -> Self;
    unsafe fn and(at: Strong, value: Self) -> Self;
    unsafe fn or(at: Strong, value: Self) -> Self;
    unsafe fn xor(at: Strong, value: Self) -> Self;
}

/// Implements a trait whose methods each replace `old` by something made of it and `value`.
macro_rules! updates {
    ($trait:ident for $type:ty, $bits:ty, $register:ident: |$old:ident, $value:ident, $is_shared:tt| $($name:ident = $text:expr, $new:expr;)*) => {
        impl $trait for $type {$(
            #[inline(always)]
            unsafe fn $name(at: Strong, $value: Self) -> Self {
                // SAFETY: see the module's contract.
                must_cast(unsafe { update!(at, $bits, $register, $text, [$value], |$old: Self, $is_shared| Some($new)) })
            }
        )*}
    };
}

macro_rules! numbers {
    ($($($type:ty),*: $bits:ty, $register:ident, $size:literal;)*) => {$($(
        impl Numbers for $type {
            #[inline(always)]
            unsafe fn load(at: Strong) -> Self {
                // SAFETY: see the module's contract.
                must_cast(unsafe { load!(at, $bits, $register, $size) })
            }

            #[inline(always)]
            unsafe fn store(at: Strong, value: Self) {
                // SAFETY: see the module's contract.
                unsafe { store!(at, $register, $size, must_cast::<_, $bits>(value)) }
            }

            #[inline(always)]
            unsafe fn compare_exchange(at: Strong, expected: Self, value: Self) -> Self {
                let [expected, value]: [$bits; 2] = must_cast([expected, value]);
                // SAFETY: see the module's contract.
                must_cast(unsafe {
                    update!(at, $bits, $register, concat!("cas.b", $size), [expected, value], |old: $bits, _| {
                        (old == expected).then_some(value)
                    })
                })
            }
        }
    )*)*};
}

numbers! {
    f16, bf16: u16, reg16, 16;
    u32, i32, f32: u32, reg32, 32;
    u64, i64, f64: u64, reg64, 64;
}

macro_rules! integers {
    ($($type:ty: $bits:ty, $register:ident, $sign:literal, $size:literal;)*) => {$(
        updates!(Words for $type, $bits, $register: |_old, value, _| exchange = concat!("exch.b", $size), value;);
        updates!(Sums for $type, $bits, $register: |old, value, _| add = concat!("add.u", $size), old.wrapping_add(value););
        updates! { Integers for $type, $bits, $register: |old, value, _|
            min = concat!("min.", $sign, $size), Ord::min(old, value);
            max = concat!("max.", $sign, $size), Ord::max(old, value);
            and = concat!("and.b", $size), old & value;
            or = concat!("or.b", $size), old | value;
            xor = concat!("xor.b", $size), old ^ value;
        }
    )*};
}

integers! {
    u32: u32, reg32, "u", 32;
    i32: u32, reg32, "s", 32;
    u64: u64, reg64, "u", 64;
    i64: u64, reg64, "s", 64;
}

updates!(Words for f32, u32, reg32: |_old, value, _| exchange = "exch.b32", value;);
updates!(Words for f64, u64, reg64: |_old, value, _| exchange = "exch.b64", value;);
updates!(Sums for f32, u32, reg32: |old, value, is_shared| add = "add.f32", super::cpu::atomic::add_f32_in(is_shared, old, value););
updates!(Sums for f64, u64, reg64: |old, value, _| add = "add.f64", super::math::add_f64(old, value););
updates! { Sums for f16, u16, reg16: |old, value, _|
    add = "add.noftz.f16", f16::from_bits(super::math::add_f16x2(old.to_bits().into(), value.to_bits().into()) as u16);
}
#[cfg(not(symfuse_lacks = "bf16_atomics"))]
updates! { Sums for bf16, u16, reg16: |old, value, _|
    add = "add.noftz.bf16", bf16::from_bits(super::math::add_bf16x2(old.to_bits().into(), value.to_bits().into()) as u16);
}
