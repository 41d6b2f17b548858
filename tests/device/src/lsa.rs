//! Calls on ordinary memory, in every type, operator, group and unroll.

use symfuse_kernels::*;

use crate::{Listed, typed_kernels};

/// Moves the `count` elements from `skip` on.
#[inline(always)]
unsafe fn part<T: Element>(
    coop: impl Coop,
    comm: &DevComm,
    call: &Listed,
    op: impl Op<T>,
    skip: u64,
    count: impl Count,
) {
    let pointer = |index: u32| call.pointer::<T>(comm, index).wrapping_add(skip as usize);
    let destinations = from_fn(call.destinations, |index| pointer(call.sources + index));
    lsa_reduce_lsa_copy(coop, from_fn(call.sources, pointer), destinations, op, count);
}

#[inline(always)]
unsafe fn whole<T: Element>(coop: impl Coop, comm: &DevComm, call: &Listed, op: impl Op<T>) {
    part(coop, comm, call, op, 0, call.count);
}

/// The variants are sum, product, minimum and maximum.
#[inline(always)]
unsafe fn built_in<T: Element>(comm: &DevComm, call: &Listed) {
    let small = Block::this().unroll::<2>();
    match call.variant {
        0 => whole::<T>(Block::this(), comm, call, Sum),
        1 => whole::<T>(small, comm, call, Product),
        2 => whole::<T>(small, comm, call, Min),
        _ => whole::<T>(small, comm, call, Max),
    }
}

typed_kernels!(built_in:
    built_in_f32 = f32, built_in_f64 = f64, built_in_f16 = f16, built_in_bf16 = bf16,
    built_in_e4m3 = F8E4M3, built_in_e5m2 = F8E5M2, built_in_i8 = i8, built_in_u8 = u8,
    built_in_i16 = i16, built_in_u16 = u16, built_in_i32 = i32, built_in_u32 = u32,
    built_in_i64 = i64, built_in_u64 = u64,
);

#[inline(always)]
unsafe fn in_f32<T: Element>(comm: &DevComm, call: &Listed)
where
    SumInF32: Op<T>,
{
    whole::<T>(Block::this(), comm, call, SumInF32);
}

typed_kernels!(in_f32: in_f32_e4m3 = F8E4M3, in_f32_e5m2 = F8E5M2);

/// Group `index` of `groups` sums its part, with a 32-bit count.
#[inline(always)]
unsafe fn shared_out(coop: impl Coop, index: u32, groups: u32, comm: &DevComm, call: &Listed) {
    let boundary = |group: u32| call.count as u32 * group / groups;
    part::<bf16>(coop.unroll::<4>(), comm, call, Sum, boundary(index).into(), boundary(index + 1) - boundary(index));
}

#[inline(always)]
unsafe fn in_tiles<const N: u32>(comm: &DevComm, call: &Listed) {
    let tile = Tile::<N>::this();
    shared_out(tile, tile.index(), Block::this().size().div_ceil(N), comm, call);
}

pub const GROUP_KINDS: u64 = 8;

kernel! {
    /// The variant picks the kind of group.
    #[max_threads(512)]
    pub unsafe fn grouped(comm: DevComm, call: Listed) {
        let (block, pair) = (Block::this(), Warp::this().index() / 2);
        match call.variant {
            0 => in_tiles::<1>(&comm, &call),
            1 => in_tiles::<2>(&comm, &call),
            2 => in_tiles::<4>(&comm, &call),
            3 => in_tiles::<8>(&comm, &call),
            4 => in_tiles::<16>(&comm, &call),
            5 => in_tiles::<32>(&comm, &call),
            6 => shared_out(WarpSpan::new(2 * pair, 2, pair), pair, block.size().div_ceil(64), &comm, &call),
            _ => shared_out(block, block.index(), block.count(), &comm, &call),
        }
    }

    /// The variant is the unroll.
    #[max_threads(256)]
    pub unsafe fn unrolled(comm: DevComm, call: Listed) {
        macro_rules! unrolls {
            ($($packs:literal)*) => {
                match call.variant {
                    $($packs => whole::<f16>(Block::this().unroll::<$packs>(), &comm, &call, Sum),)*
                    _ => {}
                }
            };
        }
        unrolls!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
    }

    /// Misaligned wide elements move in rows as long as the group. The variant picks its size.
    #[max_threads(512)]
    pub unsafe fn wide_in_small_groups(comm: DevComm, call: Listed) {
        match (call.variant, Block::this().thread_rank()) {
            (0, 0) => whole::<u64>(Thread::this().unroll::<3>(), &comm, &call, Sum),
            (1, 0..4) => whole::<u64>(Tile::<4>::this().unroll::<12>(), &comm, &call, Sum),
            _ => {}
        }
    }

    /// The variant is a cap that the closure captures.
    #[max_threads(512)]
    pub unsafe fn capped_max(comm: DevComm, call: Listed) {
        let cap = call.variant as i32;
        whole(Block::this(), &comm, &call, |a: i32, b: i32| a.max(b).min(cap));
    }

    /// Its closure depends on the order, and panics on a zero that is in no source.
    #[max_threads(512)]
    pub unsafe fn remainders(comm: DevComm, call: Listed) {
        whole(Block::this().unroll::<4>(), &comm, &call, |a: u16, b: u16| a.wrapping_mul(31) % b);
    }

    /// Sums from the first source's offset on one team to the first destination's on another.
    #[max_threads(512)]
    pub unsafe fn over_teams(_comm: DevComm, call: Listed) {
        let (send, recv) = (call.place::<bf16>(0), call.place(call.sources));
        lsa_reduce_sum_copy(Block::this(), send.over(call.source_team), recv.over(call.destination_team), call.count);
    }

    /// Sums evenly spaced local buffers. The variant picks strides in elements or in bytes.
    #[max_threads(512)]
    pub unsafe fn over_strides(_comm: DevComm, call: Listed) {
        let spaced = |first: u32, count: u32| {
            let base = call.place::<f16>(first);
            let bytes = if count > 1 { call.place::<f16>(first + 1).byte_offset() - base.byte_offset() } else { 0 };
            if call.variant == 0 { strided(base.local(), bytes / 2, count) } else { strided_bytes(base.local(), bytes, count) }
        };
        local_reduce_sum_copy(Block::this(), spaced(0, call.sources), spaced(call.sources, call.destinations), call.count);
    }

    /// Sums into each thread's own array, and copies that out again.
    pub unsafe fn through_the_stack(comm: DevComm, call: Listed) {
        let (thread, mut own) = (Thread::this(), [0f32; 21]);
        let skip = u64::from(thread.index()) * 21;
        lsa_reduce_sum(thread, call.place(0).add(skip).over(&comm), own.as_mut_ptr(), 21);
        lsa_copy(thread, own.as_ptr(), call.place(call.sources).add(skip).over(&comm), 21);
    }

    #[max_threads(512)]
    pub unsafe fn copy_with_u32_count(_comm: DevComm, from: SymPtr<i8>, to: SymPtr<i8>, count: u32) {
        local_copy(Block::this(), from.local(), to.local(), count);
    }

    /// Stores its rank to every peer, through a window that it reads from NCCL's handle.
    pub unsafe fn greet_through_nccl_window(comm: DevComm, nccl_window: u64) {
        let rank = comm.lsa_team().rank();
        let slot = Window::from_nccl(nccl_window).at_byte::<u32>(0).add(rank.into());
        lsa_copy(Thread::this(), &(rank + 1), slot.over(&comm), 1);
    }

    pub unsafe fn echo(own: DevComm, small: u8, passed: DevComm, aligned: Aligned16, word: u32, out: SymPtr<u64>) {
        let ranks = [own, passed].map(|comm| u64::from(comm.world_team().rank() + 100 * comm.barriers()));
        let values = [small.into(), ranks[0], ranks[1], aligned.0[0], aligned.0[1], word.into()];
        out.local().cast::<[u64; 6]>().write(values);
    }
}

/// Copies in two halves, so that the second finds the stages as the first left them. The variant
/// picks the whole block, or its last thread alone.
#[cfg(not(symfuse_lacks = "bulk_copy"))]
#[inline(always)]
unsafe fn in_bulk<T: Element>(comm: &DevComm, call: &Listed) {
    for (skip, count) in [(0, call.count / 2), (call.count / 2, call.count.div_ceil(2))] {
        let pointer = |index: u32| call.pointer::<T>(comm, index).add(skip as usize);
        let destinations = from_fn(call.destinations, |index| pointer(1 + index));
        if call.variant == 0 {
            lsa_bulk_copy(Block::this(), pointer(0), destinations, count);
        } else if Block::this().thread_rank() == Block::this().size() - 1 {
            lsa_bulk_copy(Thread::this(), pointer(0), destinations, count);
        }
    }
}

#[cfg(not(symfuse_lacks = "bulk_copy"))]
typed_kernels!(in_bulk: in_bulk_u8 = u8, in_bulk_f32 = f32);

#[repr(C, align(16))]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Aligned16(pub [u64; 2]);
