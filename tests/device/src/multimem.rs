//! Calls through the switch, in every type that it has.

use symfuse_kernels::*;

use crate::{Listed, typed_kernels, with_switch};

#[inline(always)]
unsafe fn to_switch<T: MultimemCopy>(comm: &DevComm, call: &Listed) {
    let group = comm.multimem().unwrap();
    let sources = from_fn(call.sources, |index| call.pointer::<T>(comm, index));
    let destinations = from_fn(call.destinations, |index| call.multicast(group, call.sources + index));
    lsa_reduce_sum_multimem_copy(Block::this().unroll::<2>(), sources, destinations, call.count);
}

/// Variant 0 stores to ordinary memory, and variant 1 through the switch.
#[inline(always)]
unsafe fn from_switch<T: MultimemSum>(comm: &DevComm, call: &Listed) {
    let (block, group) = (Block::this().unroll::<2>(), comm.multimem().unwrap());
    let sources = from_fn(call.sources, |index| call.multicast::<T>(group, index));
    if call.variant == 0 {
        let destinations = from_fn(call.destinations, |index| call.pointer(comm, call.sources + index));
        multimem_reduce_sum_lsa_copy(block, sources, destinations, call.count);
    } else {
        let destinations = from_fn(call.destinations, |index| call.multicast(group, call.sources + index));
        multimem_reduce_sum_multimem_copy(block, sources, destinations, call.count);
    }
}

typed_kernels!(to_switch:
    to_switch_f32 = f32, to_switch_f64 = f64, to_switch_f16 = f16, to_switch_bf16 = bf16,
    to_switch_e4m3 = F8E4M3, to_switch_e5m2 = F8E5M2, to_switch_i8 = i8, to_switch_u8 = u8,
    to_switch_i16 = i16, to_switch_u16 = u16, to_switch_i32 = i32, to_switch_u32 = u32,
    to_switch_i64 = i64, to_switch_u64 = u64,
);
typed_kernels!(from_switch:
    from_switch_f32 = f32, from_switch_f64 = f64, from_switch_f16 = f16, from_switch_bf16 = bf16,
    from_switch_i32 = i32, from_switch_u32 = u32, from_switch_i64 = i64, from_switch_u64 = u64,
);
#[cfg(any(feature = "emulated-switch", not(symfuse_lacks = "fp8_multimem")))]
typed_kernels!(from_switch: from_switch_e4m3 = F8E4M3, from_switch_e5m2 = F8E5M2);

kernel! {
    #[max_threads(512)]
    pub unsafe fn all_reduce_in_place(comm: DevComm, data: SymPtr<bf16>, count: u64) -> Result<(), Timeout> {
        all_reduce::multimem(Block::this(), &with_switch(comm), data, data, count)
    }

    pub unsafe fn take_turns_through_switch(comm: DevComm, slots: SymPtr<u32>, first: u32, rounds: u32) -> Result<(), Timeout> {
        let (block, comm) = (Block::this(), with_switch(comm));
        let barrier = LsaBarrier::open_multimem(block, &comm, block.index());
        crate::barrier::rounds(block, barrier, comm.lsa_team(), slots.add(2 * u64::from(block.index())), first..first + rounds)
    }
}
