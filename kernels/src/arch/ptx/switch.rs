//! The multimem instructions, which the NVLink switch carries out on every rank of a team.

use core::arch::asm;

use super::ptx::instructions;
use super::{SwitchAdd, SwitchStore};
use crate::arch::pack::Pack;

macro_rules! load_sum {
    ($form:expr, $class:ident: $word:ty, $address:expr) => {{
        let sum: $word;
        asm!(
            concat!("multimem.ld_reduce.relaxed.sys.global.add", $form, " {}, [{}];"),
            out($class) sum, in(reg64) $address,
            options(nostack),
        );
        sum
    }};
}

macro_rules! switch_add {
    ($type:ty, $class:ident: $word:ty, $form:expr, |$address:ident| $pack:expr) => {
        impl SwitchAdd for $type {
            #[inline(always)]
            unsafe fn load_sum_pack($address: u64) -> Pack {
                // SAFETY: the caller's multicast address is valid and aligned.
                unsafe { $pack }
            }

            #[inline(always)]
            unsafe fn load_sum_word(address: u64) -> u64 {
                // SAFETY: the caller's multicast address is valid and aligned.
                unsafe { load_sum!($form, $class: $word, address).into() }
            }
        }
    };
    (vector $type:ty, $accumulator:literal, $form:literal) => {
        switch_add!($type, reg32: u32, concat!($accumulator, $form), |address| {
            let (a, b, c, d);
            asm!(
                concat!(
                    "multimem.ld_reduce.relaxed.sys.global.add", $accumulator, ".v4", $form,
                    " {{{}, {}, {}, {}}}, [{}];",
                ),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
                options(nostack),
            );
            Pack([a, b, c, d])
        });
    };
    // Integers and f64 have no vector form.
    (scalar $type:ty, $class:ident: $word:ty, $form:literal, [$($at:literal),*]) => {
        switch_add!($type, $class: $word, $form, |address| {
            bytemuck::must_cast([$(load_sum!($form, $class: $word, address + $at)),*])
        });
    };
}

switch_add!(vector f32, "", ".f32");
switch_add!(vector half::f16, ".acc::f32", ".f16x2");
switch_add!(vector half::bf16, ".acc::f32", ".bf16x2");
#[cfg(not(symfuse_lacks = "fp8_multimem"))]
switch_add!(vector float8::F8E4M3, ".acc::f16", ".e4m3x4");
#[cfg(not(symfuse_lacks = "fp8_multimem"))]
switch_add!(vector float8::F8E5M2, ".acc::f16", ".e5m2x4");
switch_add!(scalar u32, reg32: u32, ".u32", [0, 4, 8, 12]);
switch_add!(scalar i32, reg32: u32, ".u32", [0, 4, 8, 12]);
switch_add!(scalar u64, reg64: u64, ".u64", [0, 8]);
switch_add!(scalar i64, reg64: u64, ".u64", [0, 8]);
switch_add!(scalar f64, reg64: u64, ".f64", [0, 8]);

// SAFETY: the caller's multicast address is valid and aligned.
instructions! {
    options(nostack);
    unsafe fn store_128(to: u64, [a, b, c, d]: [u32; 4]) =
        "multimem.st.relaxed.sys.global.v4.f32 [{to}], {{{a}, {b}, {c}, {d}}};";
    unsafe fn store_64(to: u64, bits: u64) = "multimem.st.relaxed.sys.global.b64 [{to}], {bits};";
    unsafe fn store_32(to: u64, bits: u32) = "multimem.st.relaxed.sys.global.b32 [{to}], {bits};";
    pub unsafe fn increment(counter: u64) = "multimem.red.relaxed.sys.global.add.u32 [{counter}], 1;";
    /// Orders accesses through a multicast address with those through an ordinary one.
    pub fn alias_fence() = "fence.proxy.alias;";
}

impl<T> SwitchStore for T {
    #[inline(always)]
    unsafe fn multicast_pack(address: u64, pack: Pack) {
        // SAFETY: the same contract.
        unsafe { store_128(address, pack.0) }
    }

    #[inline(always)]
    unsafe fn multicast_word(address: u64, bytes: u64, bits: u64) {
        // SAFETY: the same contract.
        unsafe { if bytes == 8 { store_64(address, bits) } else { store_32(address, bits as u32) } }
    }

    #[inline(always)]
    unsafe fn multicast_undefined(address: u64, bytes: u64, bits: u64) {
        // SAFETY: the `experimental` feature accepts what the hardware does.
        unsafe { super::memory::store_bits(address, bytes, bits) }
    }
}
