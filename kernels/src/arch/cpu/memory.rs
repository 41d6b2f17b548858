//! Loads and stores that stop the kernel where the hardware would fault, and count remote bytes.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use super::links::Access;
use super::thread::{exit, with_current};
use crate::fault::{self, FaultKind};
use crate::pack::{PACK_BYTES, Pack};

/// Returns only if the access is aligned and inside memory that the kernel may use.
fn admit(address: u64, bytes: u64, access: Access) {
    with_current(|thread| {
        let machine = &thread.launch.machine;
        let owner = machine.owner(address, bytes);
        let problem = if !address.is_multiple_of(bytes) {
            FaultKind::Misaligned
        } else if let Some(owner) = owner {
            thread.follow(thread.path.get().after(access, owner != machine.rank));
            if owner != machine.rank && access != Access::Peek {
                let traffic = &thread.launch.traffic;
                let counter = if access == Access::Store { &traffic.stored } else { &traffic.loaded };
                counter.set(counter.get() + bytes);
            }
            if matches!(access, Access::Load | Access::Store) {
                thread.take_turns();
            }
            return;
        } else if thread.stack.contains(&address)
            || thread.shared.contains(&address) && address + bytes <= thread.shared.end
            || machine.private.iter().any(|range| range.contains(&address))
        {
            return;
        } else {
            FaultKind::BadAddress
        };
        fault::raise(problem, [address, bytes]);
        exit()
    });
}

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

fn flag<'launch>(address: u64, access: Access) -> &'launch AtomicU32 {
    admit(address, 4, access);
    // SAFETY: admitted memory outlives the launch, and flags are only accessed atomically.
    unsafe { AtomicU32::from_ptr(address as *mut u32) }
}

pub unsafe fn load_flag<const ACQUIRE: bool>(address: u64) -> u32 {
    flag(address, Access::Poll).load(if ACQUIRE { Ordering::Acquire } else { Ordering::Relaxed })
}

pub unsafe fn store_flag(address: u64, value: u32) {
    flag(address, Access::Store).store(value, Ordering::Relaxed);
}

pub unsafe fn add_to_flag(address: u64, value: u32) -> u32 {
    flag(address, Access::Store).fetch_add(value, Ordering::Relaxed)
}

fn word<'launch>(address: u64, access: Access) -> &'launch AtomicU64 {
    admit(address, 8, access);
    // SAFETY: admitted memory outlives the launch, and words are only accessed atomically.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

pub unsafe fn load_word(address: u64) -> u64 {
    word(address, Access::Poll).load(Ordering::Acquire)
}

pub unsafe fn peek_word(address: u64) -> u64 {
    word(address, Access::Peek).load(Ordering::Relaxed)
}

pub unsafe fn store_word(address: u64, value: u64) {
    word(address, Access::Store).store(value, Ordering::Relaxed);
}

pub fn release_fence() {
    with_current(|thread| thread.follow(thread.path.get().after_fence()));
    fence(Ordering::AcqRel);
}

fn packet<'launch>(address: u64, access: Access) -> &'launch [AtomicU64; 2] {
    admit(address, PACK_BYTES, access);
    // SAFETY: admitted memory outlives the launch, and packets are only accessed atomically.
    unsafe { &*(address as *const [AtomicU64; 2]) }
}

pub unsafe fn load_packet(address: u64) -> [u64; 2] {
    packet(address, Access::Poll).each_ref().map(|half| half.load(Ordering::Relaxed))
}

pub unsafe fn store_packet(address: u64, halves: [u64; 2]) {
    packet(address, Access::Store).iter().zip(halves).for_each(|(half, bits)| half.store(bits, Ordering::Relaxed));
}
