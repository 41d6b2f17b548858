//! The one loop behind every building block.
//!
//! A call is cut where the first destination is 16-byte aligned. The [body](body) between the cuts
//! moves in packs; the few elements of the [edges](edges) go to the group's last threads, which a
//! small call leaves idle.

mod body;
mod edges;

use core::marker::PhantomData;
use core::ops::Range;

use self::body::{Aligned, Skewed};
use crate::arch::thread;
use crate::fault::{self, FaultKind};
use crate::op::Fold;
use crate::operand::Operand;
use crate::pack::PACK_BYTES;
use crate::pointer::{Load, Pointer, Store};
use crate::{Coop, Count, Element, checks};

/// The arguments of one call.
struct Call<T, C, S, D, O> {
    coop: C,
    sources: S,
    destinations: D,
    op: O,
    element: PhantomData<T>,
}

/// Folds the sources in order, and stores the result to every destination.
///
/// # Safety
///
/// The [contract of the building blocks](crate#the-contract-of-the-building-blocks).
#[inline(always)]
pub unsafe fn reduce_copy<T, C, S, D, O>(coop: C, sources: S, destinations: D, op: O, count: impl Count)
where
    T: Element,
    C: Coop,
    S: Operand<Pointer: Load<Element = T>>,
    D: Operand<Pointer: Store<Element = T>>,
    O: Fold<T>,
{
    let count = count.widen();
    if const { checks::ENABLED } && !checks::call(&sources, &destinations, count.and_then(|n| n.checked_mul(T::BYTES)))
    {
        return;
    }
    let bytes = count.unwrap_or(0) * T::BYTES;
    if const { D::Pointer::GRAIN > T::BYTES } && !can_store_edges(&destinations, bytes) {
        return;
    }

    let anchor = destinations.get(0).address() as u32;
    let differing =
        (sources.get(0).address() as u32 ^ anchor) | sources.differing_bits() | destinations.differing_bits();
    let aligned = u64::from(differing).is_multiple_of(PACK_BYTES);
    let body = body_range(anchor, bytes, aligned);

    let call = Call { coop, sources, destinations, op, element: PhantomData };
    // SAFETY: the edges and the body share out the caller's range, and the body is aligned as
    // each variant requires.
    unsafe {
        call.edges(body.clone(), bytes);
        // The shape keeps all sources' loads in flight together, and fills up with more packs.
        let sources = call.sources.count();
        if !aligned {
            if const { S::SINGLE } { call.body::<Skewed, 1>(body) } else { call.body::<Skewed, 2>(body) }
        } else if const { S::SINGLE } || sources == 1 {
            call.body::<Aligned, 1>(body);
        } else if const { C::UNROLL > 2 } && sources == 2 {
            call.body::<Aligned, 2>(body);
        } else if const { C::UNROLL > 4 } && sources <= 4 {
            call.body::<Aligned, 4>(body);
        } else {
            call.body::<Aligned, 8>(body);
        }
    }
}

/// The bytes that move in packs. A skewed source is read in the aligned packs around each of its
/// own, so a margin on both sides keeps those inside the caller's range.
#[inline(always)]
fn body_range(anchor: u32, bytes: u64, aligned: bool) -> Range<u64> {
    let margin = if aligned { 0 } else { PACK_BYTES };
    let start = (u64::from(anchor.wrapping_neg()) % PACK_BYTES + margin).min(bytes);
    start..start + (bytes - start).saturating_sub(margin) / PACK_BYTES * PACK_BYTES
}

/// Reports a raw multicast destination that would need part of a word, before anything is written.
#[inline(always)]
fn can_store_edges<D: Operand<Pointer: Store>>(destinations: &D, bytes: u64) -> bool {
    let anchor = destinations.get(0).address();
    (0..destinations.count()).all(|index| {
        thread::keep_rolled();
        let destination = destinations.get(index);
        let whole_words = (anchor | destination.address() | bytes).is_multiple_of(D::Pointer::GRAIN);
        let possible = whole_words || bytes == 0 || destination.stores_elements();
        if !possible {
            fault::raise(FaultKind::MulticastEdge, [destination.address(), bytes]);
        }
        possible
    })
}

impl<T, C, S, D: Operand, O> Call<T, C, S, D, O> {
    /// Visits the destinations in this rank's rotation.
    #[inline(always)]
    fn for_each_destination(&self, mut store: impl FnMut(D::Pointer)) {
        if const { D::SINGLE } {
            return store(self.destinations.get(0));
        }
        let first = self.destinations.first_to_store();
        let mut index = first;
        loop {
            thread::keep_rolled();
            store(self.destinations.get(index));
            index = if index + 1 < self.destinations.count() { index + 1 } else { 0 };
            if index == first {
                break;
            }
        }
    }
}
