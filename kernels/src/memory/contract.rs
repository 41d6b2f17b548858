//! The [checks](crate::checks) of a primitive's operands and count.

use crate::checks::{ENABLED, require};
use crate::fault::FaultKind;
use crate::memory::operand::Operand;
use crate::memory::pointer::Pointer;
use crate::types::count::Count;
use crate::types::element::{Element, Registers};

/// `count`, if the call may go ahead.
#[inline(always)]
pub fn count(count: impl Count) -> Option<u64> {
    let count = count.widen();
    require(count.is_some(), FaultKind::BadCount, [0u32; 2]).then_some(count.unwrap_or(0))
}

/// The bytes in `count` elements, if the call may go ahead. Every thread of the group comes to the same answer.
#[inline(always)]
pub fn bytes_of_call<T: Element>(
    sources: &impl Operand,
    destinations: &impl Operand,
    count: Option<u64>,
) -> Option<u64> {
    if const { ENABLED } && !call(sources, destinations, count) {
        return None;
    }
    let count = count.unwrap_or(0);
    (sources.has_room(count) && destinations.has_room(count)).then_some(count * T::BYTES)
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn call<S: Operand, D: Operand>(sources: &S, destinations: &D, count: Option<u64>) -> bool {
    let counts = [sources.count(), destinations.count()];
    let bytes = |element: u64| count.and_then(|count| count.checked_mul(element));
    let lengths = bytes(<S::Pointer as Pointer>::Element::BYTES).zip(bytes(<D::Pointer as Pointer>::Element::BYTES));
    let (read, written) = lengths.unwrap_or_default();
    require(lengths.is_some(), FaultKind::BadCount, [0u32; 2])
        && require(counts[0] > 0 && counts[1] > 0, FaultKind::EmptyOperand, counts)
        && is_aligned_and_in_bounds(sources, read)
        && is_aligned_and_in_bounds(destinations, written)
        && (0..destinations.count()).all(|index| {
            let start = destinations.get(index).identity();
            is_same_or_apart(sources, read, start, written) && is_same_or_apart(destinations, written, start, written)
        })
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn is_aligned_and_in_bounds<O: Operand>(operand: &O, bytes: u64) -> bool {
    let element = <O::Pointer as Pointer>::Element::BYTES;
    operand.check(bytes)
        && (0..operand.count()).all(|index| {
            let address = operand.get(index).address();
            require(address.is_multiple_of(element), FaultKind::Misaligned, [address, element])
        })
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
fn is_same_or_apart(operand: &impl Operand, own_bytes: u64, start: u64, bytes: u64) -> bool {
    (0..operand.count()).all(|index| {
        let other = operand.get(index).identity();
        let is_apart = other.abs_diff(start) >= if other < start { own_bytes } else { bytes };
        require(is_apart || (other, own_bytes) == (start, bytes), FaultKind::Overlap, [other, start])
    })
}
