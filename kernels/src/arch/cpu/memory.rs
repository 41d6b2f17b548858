//! Loads and stores, which the simulator makes, checks and counts.

use bytemuck::{Pod, must_cast};
use symfuse_simulator::{Access, Order, Scope};

use super::simulated::{self as thread, Strong};
use crate::arch::pack::{PACK_BYTES, Pack};

pub unsafe fn load_pack<const GLOBAL: bool>(address: u64) -> Pack {
    must_cast(thread::load(address, PACK_BYTES))
}

pub unsafe fn store_pack<const GLOBAL: bool>(address: u64, pack: Pack) {
    // SAFETY: the same contract.
    unsafe { thread::store(address, PACK_BYTES, must_cast(pack)) }
}

pub unsafe fn load_streaming(address: u64) -> Pack {
    // SAFETY: the same contract.
    unsafe { load_pack::<true>(address) }
}

pub unsafe fn store_streaming(address: u64, pack: Pack) {
    // SAFETY: the same contract.
    unsafe { store_pack::<true>(address, pack) }
}

pub unsafe fn prefetch(_address: u64) {}

pub unsafe fn load_bits(address: u64, bytes: u64) -> u64 {
    thread::load(address, bytes) as u64
}

pub unsafe fn store_bits(address: u64, bytes: u64, bits: u64) {
    // SAFETY: the same contract.
    unsafe { thread::store(address, bytes, bits.into()) }
}

pub unsafe fn load_value<T: Pod>(address: u64) -> T {
    let (mut value, step) = (T::zeroed(), align_of::<T>().min(16));
    for (at, piece) in (address..).step_by(step).zip(bytemuck::bytes_of_mut(&mut value).chunks_mut(step)) {
        piece.copy_from_slice(&thread::load(at, step as u64).to_le_bytes()[..step]);
    }
    value
}

pub unsafe fn store_value<T: Pod>(address: u64, value: T) {
    let (mut bits, step) = ([0; 16], align_of::<T>().min(16));
    for (at, piece) in (address..).step_by(step).zip(bytemuck::bytes_of(&value).chunks(step)) {
        bits[..step].copy_from_slice(piece);
        // SAFETY: the same contract.
        unsafe { thread::store(at, step as u64, u128::from_le_bytes(bits)) };
    }
}

/// A flag, a word or half a packet.
fn strong(address: u64, bytes: u64, acquires: bool) -> Strong {
    Strong { address, bytes, order: Order { acquires, releases: false }, scope: Scope::System }
}

pub unsafe fn load_flag<const ACQUIRE: bool>(address: u64) -> u32 {
    strong(address, 4, ACQUIRE).load(Access::Poll) as u32
}

pub unsafe fn store_flag(address: u64, value: u32) {
    // SAFETY: the same contract.
    unsafe { strong(address, 4, false).store(value.into()) }
}

pub unsafe fn add_to_flag(address: u64, value: u32) -> u32 {
    // SAFETY: the same contract.
    unsafe { strong(address, 4, false).update(&|old, _| Some(old + u64::from(value))) as u32 }
}

pub unsafe fn load_word(address: u64) -> u64 {
    strong(address, 8, true).load(Access::Poll)
}

pub unsafe fn peek_word(address: u64) -> u64 {
    strong(address, 8, false).load(Access::Peek)
}

pub unsafe fn store_word(address: u64, value: u64) {
    // SAFETY: the same contract.
    unsafe { strong(address, 8, false).store(value) }
}

pub fn release_fence() {
    thread::fence(Order { acquires: true, releases: true }, Scope::System, false);
}

pub unsafe fn load_packet(address: u64) -> [u64; 2] {
    [address, address + 8].map(|half| strong(half, 8, false).load(Access::Poll))
}

pub unsafe fn store_packet(address: u64, [low, high]: [u64; 2]) {
    // SAFETY: the same contract.
    unsafe {
        store_word(address, low);
        store_word(address + 8, high);
    }
}
