//! The ready-made kernels that the host crate launches.

#![allow(non_camel_case_types, reason = "types are spelled as in the entries' names")]

mod bodies;
mod constants;
mod control;
#[cfg(not(target_arch = "nvptx64"))]
mod on_host;

pub use self::bodies::{DIVISOR_SHIFT, EVERY_RANK, FENCED, Parts, Pull, Push, SHARED, TO_ALL};
pub use self::control::Step;
#[cfg(not(target_arch = "nvptx64"))]
pub use self::control::symfuse_control;
#[cfg(not(target_arch = "nvptx64"))]
pub use self::on_host::fold_on_host;
#[cfg(not(target_arch = "nvptx64"))]
use crate::Kernel;
use crate::{Block, Coop, DevComm, Max, Min, Product, Sum, SumOver, Timeout, bf16, f16, kernel};

type e4m3 = crate::F8E4M3;
type e5m2 = crate::F8E5M2;

/// Declares `symfuse_FAMILY_TYPE` for each type, and for the host a list of them.
macro_rules! entries {
    ($list:ident: $args:ty, $family:expr, [$($type:ident)*], $parameters:tt => $body:expr) => {
        #[cfg(not(target_arch = "nvptx64"))]
        pub(crate) const $list: &[Kernel<$args>] = &[$({
            entries!(@one $family, $type, $parameters => $body);
            entry
        }),*];
        $(#[cfg(target_arch = "nvptx64")]
        const _: () = {
            entries!(@one $family, $type, $parameters => $body);
        };)*
    };
    (@one $family:expr, $type:ident, $parameters:tt => $body:expr) => {
        #[allow(dead_code, reason = "a copy has no use for it")]
        type T = $type;
        kernel! {
            @named concat!("symfuse_", $family, "_", stringify!($type)),
            #[max_threads(512)]
            unsafe fn entry $parameters -> Result<(), Timeout> {
                // SAFETY: the launch keeps the bodies' contract.
                unsafe { $body }
            }
        }
    };
}

/// Declares the entries of each operator, in a module of their own, and the ways to find them.
macro_rules! operators {
    ($($module:ident: $name:literal, $op:expr, $unroll:expr, $types:tt;)*) => {
        $(mod $module {
            use super::*;

            entries!(PULL: (Pull,), concat!("pull_", $name), $types, (comm: DevComm, pull: Pull) =>
                pull.run::<T>(Block::this().unroll::<{ $unroll }>(), &comm, $op(&comm, pull.flags))
            );
            entries!(PUSH: (Push,), concat!("push_", $name), $types, (comm: DevComm, push: Push) =>
                push.reduce::<T>(Block::this().unroll::<{ $unroll }>(), &comm, $op(&comm, 0))
            );
        })*

        /// The entries that reduce between barriers.
        #[cfg(not(target_arch = "nvptx64"))]
        pub const PULLS: &[&[Kernel<(Pull,)>]] = &[$($module::PULL,)* MULTIMEM, MULTIMEM_FP8];

        /// The entries that use mailboxes.
        #[cfg(not(target_arch = "nvptx64"))]
        pub const PUSHES: &[&[Kernel<(Push,)>]] = &[$($module::PUSH,)* EXCHANGE];
    };
}

#[inline(always)]
fn average(comm: &DevComm, flags: u32) -> SumOver {
    constants::sum_over(comm.lsa_team().size().max(flags >> DIVISOR_SHIFT))
}

// Signed sums and products have the bits of unsigned ones, and use their entries. Converting fp8 in
// software leaves too few registers for the default unroll, and so does widening e5m2. The rarer
// operators take less to save code and build time.
operators! {
    sum: "sum", |_, _| Sum, 16, [f32 f64 f16 bf16 u8 u16 u32 u64];
    sum_e4m3: "sum", |_, _| Sum, if cfg!(symfuse_lacks = "fp8") { 8 } else { 16 }, [e4m3];
    sum_e5m2: "sum", |_, _| Sum, if cfg!(symfuse_lacks = "fp8") { 8 } else { 12 }, [e5m2];
    product: "product", |_, _| Product, 8, [f32 f64 f16 bf16 e4m3 e5m2 u8 u16 u32 u64];
    min: "min", |_, _| Min, 8, [f32 f64 f16 bf16 e4m3 e5m2 u8 u16 u32 u64 i8 i16 i32 i64];
    max: "max", |_, _| Max, 8, [f32 f64 f16 bf16 e4m3 e5m2 u8 u16 u32 u64 i8 i16 i32 i64];
    mean: "average", average, 8, [f32 f64 f16 bf16];
    rare_mean: "average", average, 2, [e4m3 e5m2 u8 u16 u32 u64 i8 i16 i32 i64];
}

entries!(EXCHANGE: (Push,), "push_copy", [u8], (comm: DevComm, push: Push) => push.exchange(&comm));
entries!(COPY: (Parts, u64), "parts_copy", [u8], (comm: DevComm, parts: Parts, _scalar: u64) => parts.copy(&comm));
entries!(SCALE: (Parts, u64), "parts_scale", [f32 f64 f16 bf16 e4m3 e5m2 u8 u16 u32 u64],
    (comm: DevComm, parts: Parts, scalar: u64) => parts.scale::<T>(&comm, scalar)
);
// For averages across nodes.
entries!(DIVIDE: (Parts, u64), "parts_divide", [f32 f64 bf16 u8 u32 u64 i8 i32 i64],
    (comm: DevComm, parts: Parts, divisor: u64) => parts.divide::<T>(&comm, divisor)
);

/// The entries that copy, scale or divide parts.
#[cfg(not(target_arch = "nvptx64"))]
pub const PARTS: &[&[Kernel<(Parts, u64)>]] = &[COPY, SCALE, DIVIDE];

#[cfg(not(symfuse_lacks = "multimem"))]
entries!(MULTIMEM: (Pull,), "multimem_sum", [f32 f64 f16 bf16 u32 u64],
    (comm: DevComm, pull: Pull) => pull.through_the_switch::<T>(&comm)
);
#[cfg(not(symfuse_lacks = "fp8_multimem"))]
entries!(MULTIMEM_FP8: (Pull,), "multimem_sum", [e4m3 e5m2],
    (comm: DevComm, pull: Pull) => pull.through_the_switch::<T>(&comm)
);

/// The entry of this name among `lists`.
#[cfg(not(target_arch = "nvptx64"))]
pub fn find<A: Copy>(lists: &[&[Kernel<A>]], name: &str) -> Option<Kernel<A>> {
    lists.iter().copied().flatten().find(|kernel| kernel.name() == name).copied()
}
