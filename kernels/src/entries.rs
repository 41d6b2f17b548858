//! The ready-made kernels that the host crate launches.

#![allow(non_camel_case_types, reason = "types are spelled as in the entries' names")]

use crate::{Block, Coop, DevComm, Max, Min, Product, Shots, Sum, SymPtr, Timeout, all_reduce, bf16, f16, kernel};

type e4m3 = crate::F8E4M3;
type e5m2 = crate::F8E5M2;

/// The parameters of an entry that works between barriers: the two buffers, and the count in elements.
pub type PullArgs = (SymPtr<u8>, SymPtr<u8>, u64);
/// The parameters of an entry that pushes: this rank's two addresses, the count, and 1 or 2 shots.
pub type PushArgs = (u64, u64, u64, u32);

#[inline(always)]
fn typed<T>(bytes: SymPtr<u8>) -> SymPtr<T> {
    bytes.window().at_byte(bytes.byte_offset())
}

/// Declares `symfuse_all_reduce_FAMILY_TYPE` for each type, and for the host a list of them.
macro_rules! entries {
    ($list:ident: $args:ty, $family:expr, [$($type:ident)*], $parameters:tt => $body:expr) => {
        #[cfg(not(target_arch = "nvptx64"))]
        pub(crate) const $list: &[crate::Kernel<$args>] = &[$({
            entries!(@one $family, $type, $parameters => $body);
            entry
        }),*];
        $(#[cfg(target_arch = "nvptx64")]
        const _: () = {
            entries!(@one $family, $type, $parameters => $body);
        };)*
    };
    (@one $family:expr, $type:ident, $parameters:tt => $body:expr) => {
        type T = $type;
        kernel! {
            @named concat!("symfuse_all_reduce_", $family, "_", stringify!($type)),
            #[max_threads(512)]
            unsafe fn entry $parameters -> Result<(), Timeout> {
                // SAFETY: the launch keeps the contract of an all-reduce.
                unsafe { $body }
            }
        }
    };
}

/// Declares the entries of each operator, in a module of their own, and the ways to find them.
macro_rules! operators {
    ($($module:ident: $name:literal, $op:ident, $unroll:expr, $types:tt;)*) => {
        $(mod $module {
            use super::*;

            entries!(PULL: PullArgs, concat!("pull_", $name), $types,
                (comm: DevComm, send: SymPtr<u8>, recv: SymPtr<u8>, count: u64) => {
                    let block = Block::this().unroll::<{ $unroll }>();
                    all_reduce::pull::<T>(block, &comm, typed(send), typed(recv), $op, count)
                }
            );
            entries!(PUSH: PushArgs, concat!("push_", $name), $types,
                (comm: DevComm, send: u64, recv: u64, count: u64, shots: u32) => {
                    let shots = if shots == 1 { Shots::One } else { Shots::Two };
                    let block = Block::this().unroll::<{ $unroll }>();
                    all_reduce::push(block, &comm, shots, send as *const T, recv as *mut T, $op, count)
                }
            );
        })*

        /// The entry of this name that works between barriers.
        #[cfg(not(target_arch = "nvptx64"))]
        pub fn find_pull(name: &str) -> Option<crate::Kernel<PullArgs>> {
            let lists = [$($module::PULL,)* MULTIMEM, MULTIMEM_FP8];
            lists.into_iter().flatten().find(|kernel| kernel.name() == name).copied()
        }

        /// The entry of this name that pushes.
        #[cfg(not(target_arch = "nvptx64"))]
        pub fn find_push(name: &str) -> Option<crate::Kernel<PushArgs>> {
            [$($module::PUSH),*].into_iter().flatten().find(|kernel| kernel.name() == name).copied()
        }
    };
}

// Signed sums and products have the bits of unsigned ones, and use their entries. Converting fp8 in
// software leaves too few registers for the default unroll, and the rarer operators halve it to
// halve their code and build time.
operators! {
    sum: "sum", Sum, 16, [f32 f64 f16 bf16 u8 u16 u32 u64];
    sum_fp8: "sum", Sum, if cfg!(symfuse_lacks = "fp8") { 8 } else { 16 }, [e4m3 e5m2];
    product: "product", Product, 8, [f32 f64 f16 bf16 e4m3 e5m2 u8 u16 u32 u64];
    min: "min", Min, 8, [f32 f64 f16 bf16 e4m3 e5m2 u8 u16 u32 u64 i8 i16 i32 i64];
    max: "max", Max, 8, [f32 f64 f16 bf16 e4m3 e5m2 u8 u16 u32 u64 i8 i16 i32 i64];
}

#[cfg(not(symfuse_lacks = "multimem"))]
macro_rules! multimem_entries {
    ($list:ident, $types:tt) => {
        entries!($list: PullArgs, "multimem_sum", $types,
            (comm: DevComm, send: SymPtr<u8>, recv: SymPtr<u8>, count: u64) =>
                all_reduce::multimem::<T>(Block::this(), &comm, typed(send), typed(recv), count)
        );
    };
}

#[cfg(not(symfuse_lacks = "multimem"))]
multimem_entries!(MULTIMEM, [f32 f64 f16 bf16 u32 u64]);
#[cfg(not(symfuse_lacks = "fp8_multimem"))]
multimem_entries!(MULTIMEM_FP8, [e4m3 e5m2]);
