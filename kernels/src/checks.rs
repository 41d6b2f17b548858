//! Checks of what the contract of the blocks leaves to the caller. The CPU back end always runs
//! them; on the GPU they are compiled only with the `checks` feature.

use crate::element::Registers;
use crate::fault::{self, FaultKind};
use crate::operand::Operand;
use crate::pointer::Pointer;
use crate::{Count, Element, Team};

pub const ENABLED: bool = cfg!(any(feature = "checks", not(target_arch = "nvptx64")));

/// Reports a fault and returns `false` if checks are on and `holds` is false.
#[inline(always)]
pub fn require(holds: bool, kind: FaultKind, [a, b]: [impl Into<u64>; 2]) -> bool {
    if ENABLED && !holds {
        fault::raise(kind, [a.into(), b.into()]);
        return false;
    }
    true
}

#[inline(always)]
pub fn team_is_reachable(team: Team, lsa_rank: u32, lsa_size: u32) -> bool {
    let reachable = |member: u32| {
        let rank = i64::from(lsa_rank) + (i64::from(member) - i64::from(team.rank())) * i64::from(team.stride());
        (0..i64::from(lsa_size)).contains(&rank)
    };
    let holds = team.rank() < team.size() && reachable(0) && reachable(team.size() - 1);
    require(holds, FaultKind::BadTeam, [team.size(), lsa_size])
}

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
    count: impl Count,
) -> Option<u64> {
    let count = count.widen();
    if const { ENABLED } && !call(sources, destinations, count) {
        return None;
    }
    Some(count.unwrap_or(0) * T::BYTES)
}

#[inline(always)]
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

#[inline(always)]
fn is_aligned_and_in_bounds<O: Operand>(operand: &O, bytes: u64) -> bool {
    let element = <O::Pointer as Pointer>::Element::BYTES;
    operand.check(bytes)
        && (0..operand.count()).all(|index| {
            let address = operand.get(index).address();
            require(address.is_multiple_of(element), FaultKind::Misaligned, [address, element])
        })
}

#[inline(always)]
fn is_same_or_apart(operand: &impl Operand, own_bytes: u64, start: u64, bytes: u64) -> bool {
    (0..operand.count()).all(|index| {
        let other = operand.get(index).identity();
        let is_apart = other.abs_diff(start) >= if other < start { own_bytes } else { bytes };
        require(is_apart || (other, own_bytes) == (start, bytes), FaultKind::Overlap, [other, start])
    })
}
