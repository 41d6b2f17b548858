//! Filling memory with one value.

use crate::arch::pack::{PACK_BYTES, Pack, into_word};
use crate::arch::{thread, trace};
use crate::coop::Coop;
use crate::memory::contract;
use crate::memory::operand::Destination;
use crate::memory::pointer::{Pointer, Store};
use crate::types::count::Count;
use crate::types::element::Element;

/// Stores `value` to `count` elements of every destination.
///
/// # Safety
///
/// The [contract of the primitives](crate#the-contract-of-the-primitives).
#[inline(always)]
#[track_caller]
pub unsafe fn fill<T: Element>(coop: impl Coop, destinations: impl Destination<T>, value: T, count: impl Count) {
    let _line = trace::line();
    let Some(bytes) = contract::bytes_of_call::<T>(&destinations, &destinations, count.widen()) else { return };
    let (own, threads, bits) = (u64::from(coop.thread_rank()), u64::from(coop.size()), into_word(value));
    for step in 0..destinations.count() {
        thread::keep_rolled();
        let to = destinations.get((destinations.first_to_store() + step) % destinations.count());
        let head = bytes.min(to.address().wrapping_neg() % PACK_BYTES);
        let body = (bytes - head) / PACK_BYTES * PACK_BYTES;
        let (mut pack, mut edge) = (own * PACK_BYTES, own * T::BYTES);
        // SAFETY: the aligned body and the elements around it make up the caller's range.
        unsafe {
            while pack < body {
                to.store_pack(head + pack, Pack::splat(bits, T::BYTES));
                pack += threads * PACK_BYTES;
            }
            while edge < bytes - body {
                thread::keep_rolled();
                to.store_grain(if edge < head { edge } else { edge + body }, T::BYTES, bits);
                edge += threads * T::BYTES;
            }
        }
    }
}
