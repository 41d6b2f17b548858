//! An emulated multicast switch: each multimem instruction as ordinary accesses to every rank.
//! Its addresses come from [`crate::abi::emulated_multicast_base`].

use crate::arch::pack::Pack;
use crate::arch::{SwitchAdd, SwitchStore, memory, thread};
use crate::fault::{self, FaultKind};
use crate::types::element::Element;
use crate::types::op::{Fold, Sum};

/// The ordinary addresses behind a multicast one. A real switch adds in no stated order; this one
/// goes from the last rank to the first, so that code which expects rank order fails here too.
#[inline(always)]
fn members(address: u64) -> impl Iterator<Item = u64> {
    let (size, stride) = (address >> 56, (address >> 48 & 0xff) << 32);
    if size == 0 {
        fault::raise(FaultKind::NotMulticast, [address, 0]);
    }
    (0..size).rev().map(move |rank| {
        thread::keep_rolled();
        (address & ((1 << 48) - 1)) + rank * stride
    })
}

#[inline(always)]
fn sum<T: Element>(mut packs: impl Iterator<Item = Pack>) -> Pack {
    let first = Fold::<T>::start(&Sum, packs.next().unwrap_or_default());
    Fold::<T>::finish(&Sum, packs.fold(first, |sum, pack| Fold::<T>::fold(&Sum, sum, pack)))
}

macro_rules! switch_add {
    ($($type:ty),*) => {$(
        impl SwitchAdd for $type {
            #[cfg_attr(target_arch = "nvptx64", inline(always))]
            unsafe fn load_sum_pack(address: u64) -> Pack {
                // SAFETY: the caller's address is valid on every member.
                sum::<Self>(members(address).map(|member| unsafe { memory::load_pack::<true>(member) }))
            }

            #[cfg_attr(target_arch = "nvptx64", inline(always))]
            unsafe fn load_sum_word(address: u64) -> u64 {
                let bytes = size_of::<Self>().max(4) as u64;
                // SAFETY: the caller's address is valid on every member.
                let load = |member| Pack::splat(unsafe { memory::load_bits(member, bytes) }, bytes);
                sum::<Self>(members(address).map(load)).first(bytes)
            }
        }
    )*};
}

switch_add!(f32, f64, half::f16, half::bf16, i32, u32, i64, u64, float8::F8E4M3, float8::F8E5M2);

impl<T> SwitchStore for T {
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn multicast_pack(address: u64, pack: Pack) {
        // SAFETY: the caller's address is valid on every member.
        members(address).for_each(|member| unsafe { memory::store_pack::<true>(member, pack) });
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn multicast_word(address: u64, bytes: u64, bits: u64) {
        // SAFETY: the caller's address is valid on every member.
        members(address).for_each(|member| unsafe { memory::store_bits(member, bytes, bits) });
    }

    #[inline(always)]
    unsafe fn multicast_undefined(address: u64, bytes: u64, bits: u64) {
        // SAFETY: the same contract.
        unsafe { Self::multicast_word(address, bytes, bits) }
    }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn increment(address: u64) {
    for member in members(address) {
        // SAFETY: the caller's address is valid on every member.
        unsafe { memory::add_to_flag(member, 1) };
    }
}

/// There is only one mapping here.
#[inline(always)]
pub fn alias_fence() {}
