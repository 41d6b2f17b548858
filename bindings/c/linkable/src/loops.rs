//! The loops: for each type and each pairing of ordinary and multicast memory, one for a thread and
//! two for any number of warps.

use symfuse_kernels::*;

#[cfg(not(symfuse_lacks = "multimem"))]
use crate::operands::Switch;
use crate::operands::{Members, Spaced};

/// Who makes a call together.
#[derive(Clone, Copy)]
pub enum Scope {
    Thread,
    Warp,
    Block,
    /// These two have half the unroll, and half the registers.
    LeanWarp,
    LeanBlock,
}

/// Sources and destinations.
#[repr(C)]
pub struct Between<S, D>(pub S, pub D);

pub trait Route: Sized {
    unsafe fn sum(self, group: impl Coop, count: u64);

    #[inline(always)]
    unsafe fn run(self, scope: Scope, count: u64) {
        const LARGEST_BLOCK: u32 = 32;
        // SAFETY: the crate's contract, and a span stops at its block's end.
        unsafe {
            match scope {
                Scope::Thread => by_a_thread(self, count),
                Scope::Warp => by_warps(self, count, Warp::this().index(), 1),
                Scope::Block => by_warps(self, count, 0, LARGEST_BLOCK),
                Scope::LeanWarp => by_lean_warps(self, count, Warp::this().index(), 1),
                Scope::LeanBlock => by_lean_warps(self, count, 0, LARGEST_BLOCK),
            }
        }
    }
}

/// Leaves a comment in the PTX, which the builder turns into the function's limit. Without one the
/// assembler takes some 200 registers, and a block of 512 threads cannot have more than 128.
#[inline(always)]
fn limit_registers<const MOST: u32>() {
    // SAFETY: a comment.
    #[cfg(target_arch = "nvptx64")]
    unsafe {
        core::arch::asm!("// symfuse max_registers {}", const MOST, options(nomem, nostack))
    }
}

// The C convention passes the operands in registers, where Rust's would use the stack.

#[inline(never)]
unsafe extern "C" fn by_a_thread(route: impl Route, count: u64) {
    limit_registers::<64>();
    // SAFETY: the crate's contract.
    unsafe { route.sum(Thread::this().unroll::<8>(), count) }
}

#[inline(never)]
unsafe extern "C" fn by_warps(route: impl Route, count: u64, first_warp: u32, warps: u32) {
    limit_registers::<128>();
    // SAFETY: the crate's contract. The primitives never synchronise, so the span's barrier is not used.
    unsafe { route.sum(WarpSpan::new(first_warp, warps, 0), count) }
}

#[inline(never)]
unsafe extern "C" fn by_lean_warps(route: impl Route, count: u64, first_warp: u32, warps: u32) {
    limit_registers::<64>();
    // SAFETY: as in `by_warps`.
    unsafe { route.sum(WarpSpan::new(first_warp, warps, 0).unroll::<8>(), count) }
}

macro_rules! routes {
    ($($element:ident: $from:ident.$read:ident() => $to:ident.$write:ident() by $block:ident;)*) => {$(
        impl<T: $element> Route for Between<$from<T>, $to<T>> {
            #[inline(always)]
            unsafe fn sum(self, group: impl Coop, count: u64) {
                // SAFETY: the crate's contract.
                unsafe { $block(group, self.0.$read(), self.1.$write(), count) }
            }
        }
    )*};
}

routes! {
    Element: Spaced.sources() => Spaced.destinations() by lsa_reduce_sum_copy;
    Element: Members.peers() => Members.peers() by lsa_reduce_sum_copy;
}

#[cfg(not(symfuse_lacks = "multimem"))]
routes! {
    MultimemCopy: Spaced.sources() => Switch.pointer() by lsa_reduce_sum_multimem_copy;
    MultimemSum: Switch.pointer() => Spaced.destinations() by multimem_reduce_sum_lsa_copy;
    MultimemSum: Switch.pointer() => Switch.pointer() by multimem_reduce_sum_copy;
}
