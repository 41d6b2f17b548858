//! The GPU's instructions, as inline PTX.
//!
//! `core::sync::atomic` is never used here: the NVPTX back end drops orders and scopes from it.

#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub mod bulk;
pub mod math;
pub mod memory;
pub mod thread;

/// Defines functions that are one instruction on 32-bit registers.
macro_rules! binary_instructions {
    ($($name:ident: $type:ty = $instruction:literal;)*) => {$(
        #[inline(always)]
        pub fn $name(a: $type, b: $type) -> $type {
            let result;
            // SAFETY: the instruction touches registers only.
            unsafe {
                core::arch::asm!(
                    concat!($instruction, " {}, {}, {};"),
                    out(reg32) result, in(reg32) a, in(reg32) b,
                    options(pure, nomem, nostack),
                );
            }
            result
        }
    )*};
}

pub(super) use binary_instructions;
