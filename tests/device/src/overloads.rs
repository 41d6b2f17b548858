//! The Rust spelling of each of NCCL's 39 overloads, as `docs/nccl-mapping.md` gives it.

use symfuse_kernels::*;

use crate::{Listed, with_switch};

/// What one side of a call stands for. The suite lists the same places in the call's table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    /// One local buffer.
    Local,
    /// Three local buffers, [`DISPL`] elements apart.
    Strided,
    /// One offset on all ranks.
    All,
    /// One offset on every second rank.
    EverySecond,
    /// Any three places.
    Scattered,
    Multicast,
    RawMulticast,
    /// Two multicast pointers.
    Multicasts,
}

pub const DISPL: u64 = 1001;

pub struct Overload {
    pub call: &'static str,
    pub source: Side,
    pub destination: Side,
}

/// Declares a kernel whose variant picks a call, and the list of its calls. The names in the
/// brackets are bound for the calls to use.
macro_rules! overloads {
    ($kernel:ident, $list:ident, $names:tt $($source:ident > $destination:ident: $call:expr;)*) => {
        pub const $list: &[Overload] =
            &[$(Overload { call: stringify!($call), source: Side::$source, destination: Side::$destination }),*];

        kernel! {
            #[max_threads(512)]
            pub unsafe fn $kernel(passed: DevComm, listed: Listed) {
                overloads!(@bind passed, listed, $names);
                let mut index = 0..;
                $(if index.next() == Some(listed.variant) { $call })*
            }
        }
    };
    (@bind $passed:ident, $listed:ident, [
        $coop:ident $comm:ident $team:ident $dst_team:ident $count:ident $op:ident $mm:ident
        $win:ident $src_off:ident $dst_off:ident $src:ident $dst:ident $src_ptr:ident $dst_ptr:ident
        $src_mc:ident $dst_mc:ident $n_src:ident $n_dst:ident $displ:ident
        $src_fn:ident $dst_fn:ident $src_mc_fn:ident $dst_mc_fn:ident
    ]) => {
        let ($coop, $comm) = (Block::this().unroll::<2>(), with_switch($passed));
        let ($team, $dst_team, $count, $op) = ($comm.lsa_team(), $listed.destination_team, $listed.count, Max);
        let $mm = $comm.multimem().unwrap_or(MultimemHandle::from_raw(0, $team));
        let ($n_src, $n_dst, $displ) = ($listed.sources, $listed.destinations, DISPL);
        let ($win, $src, $dst) = ($listed.arena, $listed.place::<f16>(0), $listed.place::<f16>($n_src));
        let ($src_off, $dst_off, $src_ptr, $dst_ptr) = ($src.byte_offset(), $dst.byte_offset(), $src.local(), $dst.local());
        let [$src_mc, $dst_mc] = [$src, $dst].map(|place| place.multimem($mm).address());
        let $src_fn = |index: u32| $listed.pointer::<f16>(&$comm, index);
        let $dst_fn = |index: u32| $src_fn($n_src + index);
        let $src_mc_fn = |index: u32| $listed.multicast::<f16>($mm, index);
        let $dst_mc_fn = |index: u32| $src_mc_fn($n_src + index);
        let _each_kernel_uses_some = ($dst_team, $displ, $src_mc, $dst_mc, $dst_mc_fn);
    };
}

#[cfg(any(not(target_arch = "nvptx64"), feature = "lsa"))]
overloads! { ordinary_overloads, ORDINARY,
    [coop comm team dst_team count op mm win src_off dst_off src dst src_ptr dst_ptr src_mc dst_mc n_src n_dst displ src_fn dst_fn src_mc_fn dst_mc_fn]
    All > Local: lsa_reduce_sum(coop, win.at_byte(src_off).over(&comm), dst_ptr, count);
    All > Local: lsa_reduce_sum(coop, win.at_byte(src_off).over(team), dst_ptr, count);
    All > Local: lsa_reduce_sum(coop, src.over(&comm), dst_ptr, count);
    All > Local: lsa_reduce_sum(coop, src.over(team), dst_ptr, count);
    Scattered > Local: lsa_reduce_sum(coop, from_fn(n_src, src_fn), dst_ptr, count);
    Strided > Local: local_reduce_sum(coop, strided(src_ptr, displ, n_src), dst_ptr, count);
    Strided > Local: local_reduce_sum(coop, from_fn(n_src, src_fn), dst_ptr, count);
    Local > All: lsa_copy(coop, src_ptr, win.at_byte(dst_off).over(&comm), count);
    Local > All: lsa_copy(coop, src_ptr, win.at_byte(dst_off).over(team), count);
    Local > All: lsa_copy(coop, src_ptr, dst.over(&comm), count);
    Local > All: lsa_copy(coop, src_ptr, dst.over(team), count);
    Local > Scattered: lsa_copy(coop, src_ptr, from_fn(n_dst, dst_fn), count);
    Local > Strided: local_copy(coop, src_ptr, strided(dst_ptr, displ, n_dst), count);
    Local > Strided: local_copy(coop, src_ptr, from_fn(n_dst, dst_fn), count);
    All > All: lsa_reduce_sum_copy::<f16>(coop, win.at_byte(src_off).over(&comm), win.at_byte(dst_off).over(&comm), count);
    All > All: lsa_reduce_sum_copy::<f16>(coop, win.at_byte(src_off).over(team), win.at_byte(dst_off).over(team), count);
    All > All: lsa_reduce_sum_copy(coop, src.over(&comm), dst.over(&comm), count);
    All > All: lsa_reduce_sum_copy(coop, src.over(team), dst.over(team), count);
    All > EverySecond: lsa_reduce_sum_copy(coop, src.over(team), dst.over(dst_team), count);
    Strided > Strided: local_reduce_sum_copy(coop, strided(src_ptr, displ, n_src), strided(dst_ptr, displ, n_dst), count);
    Scattered > Scattered: lsa_reduce_sum_lsa_copy(coop, from_fn(n_src, src_fn), from_fn(n_dst, dst_fn), count);
    Scattered > Scattered: lsa_reduce_lsa_copy(coop, from_fn(n_src, src_fn), from_fn(n_dst, dst_fn), op, count);
}

#[cfg(any(not(target_arch = "nvptx64"), feature = "multimem"))]
overloads! { multimem_overloads, MULTIMEM,
    [coop comm team dst_team count op mm win src_off dst_off src dst src_ptr dst_ptr src_mc dst_mc n_src n_dst displ src_fn dst_fn src_mc_fn dst_mc_fn]
    Multicast > Local: multimem_reduce_sum(coop, src.multimem(mm), dst_ptr, count);
    RawMulticast > Local: multimem_reduce_sum(coop, MulticastPtr::from_raw(src_mc), dst_ptr, count);
    Multicast > Local: multimem_reduce_sum(coop, win.at_byte(src_off).multimem(mm), dst_ptr, count);
    Local > Multicast: multimem_copy(coop, src_ptr, dst.multimem(mm), count);
    Local > RawMulticast: multimem_copy(coop, src_ptr, MulticastPtr::from_raw(dst_mc), count);
    Local > Multicast: multimem_copy(coop, src_ptr, win.at_byte(dst_off).multimem(mm), count);
    Multicast > Multicast: multimem_reduce_sum_copy::<f16>(coop, win.at_byte(src_off).multimem(mm), win.at_byte(dst_off).multimem(mm), count);
    Multicast > Multicast: multimem_reduce_sum_copy(coop, src.multimem(mm), dst.multimem(mm), count);
    RawMulticast > RawMulticast: multimem_reduce_sum_copy::<f16>(coop, MulticastPtr::from_raw(src_mc), MulticastPtr::from_raw(dst_mc), count);
    All > Multicast: lsa_reduce_sum_multimem_copy(coop, src.over(team), dst.multimem(mm), count);
    All > RawMulticast: lsa_reduce_sum_multimem_copy(coop, src.over(team), MulticastPtr::from_raw(dst_mc), count);
    Scattered > Multicasts: lsa_reduce_sum_multimem_copy(coop, from_fn(n_src, src_fn), from_fn(n_dst, dst_mc_fn), count);
    Multicast > All: multimem_reduce_sum_lsa_copy(coop, src.multimem(mm), dst.over(team), count);
    RawMulticast > All: multimem_reduce_sum_lsa_copy(coop, MulticastPtr::from_raw(src_mc), dst.over(team), count);
    Multicasts > Scattered: multimem_reduce_sum_lsa_copy(coop, from_fn(n_src, src_mc_fn), from_fn(n_dst, dst_fn), count);
    Multicasts > Multicasts: multimem_reduce_sum_multimem_copy(coop, from_fn(n_src, src_mc_fn), from_fn(n_dst, dst_mc_fn), count);
    Scattered > Multicasts: lsa_reduce_multimem_copy(coop, from_fn(n_src, src_fn), from_fn(n_dst, dst_mc_fn), op, count);
}
