//! Loads and stores that stop the kernel where the hardware would fault, and count remote bytes.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use symfuse_simulator::Access;
use symfuse_simulator::thread::{admit, count_fence};

use crate::arch::pack::{PACK_BYTES, Pack};

pub unsafe fn load_pack<const GLOBAL: bool>(address: u64) -> Pack {
    admit(address, PACK_BYTES, Access::Load);
    // SAFETY: admitted, and the caller rules out races.
    unsafe { (address as *const Pack).read() }
}

pub unsafe fn store_pack<const GLOBAL: bool>(address: u64, pack: Pack) {
    admit(address, PACK_BYTES, Access::Store);
    // SAFETY: admitted, and the caller rules out races.
    unsafe { (address as *mut Pack).write(pack) }
}

pub unsafe fn load_bits(address: u64, bytes: u64) -> u64 {
    admit(address, bytes, Access::Load);
    let mut bits = [0; 8];
    // SAFETY: admitted, at most 8 bytes, and the caller rules out races.
    unsafe { (address as *const u8).copy_to_nonoverlapping(bits.as_mut_ptr(), bytes as usize) };
    u64::from_le_bytes(bits)
}

pub unsafe fn store_bits(address: u64, bytes: u64, bits: u64) {
    admit(address, bytes, Access::Store);
    // SAFETY: admitted, at most 8 bytes, and the caller rules out races.
    unsafe { (address as *mut u8).copy_from_nonoverlapping(bits.to_le_bytes().as_ptr(), bytes as usize) }
}

type Packet = [AtomicU64; 2];

/// A flag, a word or a packet.
fn atomic<'launch, A>(address: u64, access: Access) -> &'launch A {
    admit(address, size_of::<A>() as u64, access);
    // SAFETY: admitted memory outlives the launch, and these are only accessed atomically.
    unsafe { &*(address as *const A) }
}

pub unsafe fn load_flag<const ACQUIRE: bool>(address: u64) -> u32 {
    atomic::<AtomicU32>(address, Access::Poll).load(if ACQUIRE { Ordering::Acquire } else { Ordering::Relaxed })
}

pub unsafe fn store_flag(address: u64, value: u32) {
    atomic::<AtomicU32>(address, Access::Store).store(value, Ordering::Relaxed);
}

pub unsafe fn add_to_flag(address: u64, value: u32) -> u32 {
    atomic::<AtomicU32>(address, Access::Store).fetch_add(value, Ordering::Relaxed)
}

pub unsafe fn load_word(address: u64) -> u64 {
    atomic::<AtomicU64>(address, Access::Poll).load(Ordering::Acquire)
}

pub unsafe fn peek_word(address: u64) -> u64 {
    atomic::<AtomicU64>(address, Access::Peek).load(Ordering::Relaxed)
}

pub unsafe fn store_word(address: u64, value: u64) {
    atomic::<AtomicU64>(address, Access::Store).store(value, Ordering::Relaxed);
}

pub fn release_fence() {
    count_fence();
    fence(Ordering::AcqRel);
}

pub unsafe fn load_packet(address: u64) -> [u64; 2] {
    atomic::<Packet>(address, Access::Poll).each_ref().map(|half| half.load(Ordering::Relaxed))
}

pub unsafe fn store_packet(address: u64, halves: [u64; 2]) {
    for (half, bits) in atomic::<Packet>(address, Access::Store).iter().zip(halves) {
        half.store(bits, Ordering::Relaxed);
    }
}
