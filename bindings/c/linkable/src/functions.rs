//! The functions, with their parameters in the header's order. A `u64` before an offset is an `ncclWindow_t`.

#![allow(clippy::too_many_arguments)]

use symfuse_kernels::{Element, Team};
#[cfg(not(symfuse_lacks = "multimem"))]
use symfuse_kernels::{MultimemCopy, MultimemSum};

use crate::loops::{Between, Route, Scope};
#[cfg(not(symfuse_lacks = "multimem"))]
use crate::operands::Switch;
use crate::operands::{Members, Spaced};

/// Defines functions, and a macro `$export!("TYPE", T)` that exports them for one type.
macro_rules! functions {
    ($export:ident<T: $element:ident> { $($name:ident($($parameter:ident: $type:ty),*) = $from:expr => $to:expr;)* }) => {
        $(#[inline(always)]
        pub unsafe fn $name<T: $element>(scope: Scope, $($parameter: $type,)* count: u64) {
            // SAFETY: the crate's contract.
            unsafe { Between($from, $to).run(scope, count) }
        })*

        #[cfg(target_arch = "nvptx64")]
        macro_rules! $export {
            ($label:literal, $same_bits:ty) => {
                const _: () = {
                    type T = $same_bits;
                    $(export!($name, $label, ($($parameter: $type),*));)*
                };
            };
        }
        #[cfg(target_arch = "nvptx64")]
        pub(crate) use $export;
    };
}

functions!(ordinary<T: Element> {
    lsa_reduce_sum(src: u64, offset: u64, team: Team, dst: *mut T) =
        Spaced::<T>::peers(src, offset, team) => Spaced::one(dst);
    lsa_copy(src: *mut T, dst: u64, offset: u64, team: Team) = Spaced::one(src) => Spaced::<T>::peers(dst, offset, team);
    lsa_reduce_sum_copy(src: u64, src_offset: u64, src_team: Team, dst: u64, dst_offset: u64, dst_team: Team) =
        Members::<T>::of(src, src_offset, src_team) => Members::<T>::of(dst, dst_offset, dst_team);
    local_reduce_sum(sources: i32, src: *mut T, stride: u64, dst: *mut T) =
        Spaced::local(sources, src, stride) => Spaced::one(dst);
    local_copy(src: *mut T, destinations: i32, dst: *mut T, stride: u64) =
        Spaced::one(src) => Spaced::local(destinations, dst, stride);
    local_reduce_sum_copy(sources: i32, src: *mut T, src_stride: u64, destinations: i32, dst: *mut T, dst_stride: u64) =
        Spaced::local(sources, src, src_stride) => Spaced::local(destinations, dst, dst_stride);
});

#[cfg(not(symfuse_lacks = "multimem"))]
functions!(to_the_switch<T: MultimemCopy> {
    multimem_copy(src: *mut T, dst: *mut T) = Spaced::one(src) => Switch(dst);
    lsa_reduce_sum_multimem_copy(src: u64, offset: u64, team: Team, dst: *mut T) =
        Spaced::<T>::peers(src, offset, team) => Switch(dst);
});

#[cfg(not(symfuse_lacks = "multimem"))]
functions!(from_the_switch<T: MultimemSum> {
    multimem_reduce_sum(src: *mut T, dst: *mut T) = Switch(src) => Spaced::one(dst);
    multimem_reduce_sum_copy(src: *mut T, dst: *mut T) = Switch(src) => Switch(dst);
    multimem_reduce_sum_lsa_copy(src: *mut T, dst: u64, offset: u64, team: Team) =
        Switch(src) => Spaced::<T>::peers(dst, offset, team);
});
