//! The one loop behind every primitive.
//!
//! A call is cut where its pointers are aligned. The [body](body) between the cuts
//! moves in packs; the few elements of the [edges](edges) go to the group's last threads, which a
//! small call leaves idle.

mod access;
mod body;
#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub mod bulk;
mod edges;
#[cfg(not(target_arch = "nvptx64"))]
pub mod erased;
pub mod work;

use core::marker::PhantomData;
use core::ops::Range;

use self::access::{Aligned, Interleaved};
#[cfg(not(target_arch = "nvptx64"))]
use self::erased::{ErasedOperand, Typed};
use self::work::{Plain, Work};
use crate::arch::pack::PACK_BYTES;
use crate::arch::{thread, trace};
use crate::coop::{Block, Coop};
use crate::fault::{self, FaultKind};
use crate::memory::comm::DevComm;
use crate::memory::contract;
use crate::memory::operand::{Destination, Operand, Source};
use crate::memory::pointer::{Load, Pointer, Store};
use crate::types::count::Count;
use crate::types::element::{Element, Registers};
use crate::types::op::Op;

/// The arguments of one call.
struct Call<T, C, S, D, O> {
    coop: C,
    sources: S,
    destinations: D,
    op: O,
    turn: Turn,
    element: PhantomData<T>,
}

/// A group's place among `of` groups of one size that share a call. They take the warps' tiles in
/// turn, so together they sweep the memory in order, which suits it better than a range for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// This group's number, from 0.
    pub index: u32,
    /// How many groups there are.
    pub of: u32,
}

impl Turn {
    /// The only group.
    pub const ALONE: Self = Self { index: 0, of: 1 };

    /// This block among those of its grid.
    #[inline(always)]
    pub fn among_blocks() -> Self {
        Self { index: Block::this().index(), of: Block::this().count() }
    }

    /// This block among those of all ranks of the LSA team.
    #[inline(always)]
    pub fn among_ranks(comm: &DevComm) -> Self {
        let (Self { index, of }, team) = (Self::among_blocks(), comm.lsa_team());
        Self { index: index * team.size() + team.rank(), of: of * team.size() }
    }

    /// Does this group's share of an [`lsa_reduce_lsa_copy`](crate::lsa_reduce_lsa_copy) of `count` elements.
    ///
    /// # Safety
    ///
    /// The [contract of the primitives](crate#the-contract-of-the-primitives), for all the groups
    /// as one. They have one size and unroll, each index below `of` occurs once, and their pointers agree
    /// modulo 256 bytes, as those into one window do on all ranks.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn reduce_copy<T: Element>(
        self,
        coop: impl Coop,
        sources: impl Source<T>,
        destinations: impl Destination<T>,
        op: impl Op<T>,
        count: impl Count,
    ) {
        let _line = trace::line();
        // SAFETY: the same contract.
        unsafe { run(coop, self, sources, destinations, Plain(op), count) }
    }
}

/// How a call's bytes are shared out.
struct Cut {
    bytes: u64,
    /// What moves in packs.
    body: Range<u64>,
    /// Whether all pointers agree modulo 16.
    aligned: bool,
}

/// Does the work `op` on the sources in order, and stores the result to every destination.
///
/// # Safety
///
/// The [contract of the primitives](crate#the-contract-of-the-primitives).
#[inline(always)]
pub unsafe fn run<T, C, S, D, O>(coop: C, turn: Turn, sources: S, destinations: D, op: O, count: impl Count)
where
    T: Element,
    C: Coop,
    S: Operand<Pointer: Load<Element = T>>,
    D: Operand<Pointer: Store<Element = O::Output>>,
    O: Work<T>,
{
    #[cfg(not(target_arch = "nvptx64"))]
    if const { !S::Pointer::IS_MULTICAST && !D::Pointer::IS_MULTICAST } {
        let (work, count) = (Typed::new(op), count.widen());
        macro_rules! erased {
            ($single:literal, $work:expr) => {{
                let sources = ErasedOperand::<T::Bits, $single>::of(&sources);
                let destinations = ErasedOperand::<_, false>::of(&destinations);
                // SAFETY: the same contract, and the same call.
                unsafe { run_call(Call::new(coop, turn, sources, destinations, $work), count) }
            }};
        }
        return if const { S::SINGLE && O::HOOKED } {
            erased!(true, work.erased())
        } else if const { O::HOOKED } {
            erased!(false, work.erased())
        } else if const { S::SINGLE } {
            erased!(true, Plain(work.erased()))
        } else {
            erased!(false, Plain(work.erased()))
        };
    }
    // SAFETY: the same contract.
    unsafe { run_call(Call::new(coop, turn, sources, destinations, op), count.widen()) }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
unsafe fn run_call<T, C, S, D, O>(call: Call<T, C, S, D, O>, count: Option<u64>)
where
    T: Element,
    C: Coop,
    S: Operand<Pointer: Load<Element = T>>,
    D: Operand<Pointer: Store<Element = O::Output>>,
    O: Work<T>,
{
    let Some(Cut { bytes, body, aligned }) = call.cut(count) else { return };
    // SAFETY: the edges and the body share out the caller's range, and the body is aligned as
    // each variant requires.
    unsafe {
        if call.turn.index == call.turn.of - 1 {
            call.edges(body.clone(), bytes);
        }
        // The shape keeps all sources' loads in flight together, and fills up with more packs.
        let sources = call.sources.count();
        if !aligned {
            call.misaligned_body(body);
        } else if const { S::SINGLE } || sources == 1 {
            call.body::<Aligned, 1>(body);
        } else if const { C::UNROLL > 2 } && sources == 2 {
            call.body::<Aligned, 2>(body);
        } else {
            call.body::<Aligned, 8>(body);
        }
    }
}

/// As many `unit`s of the `bytes` at `address` as fit, from the first multiple of `alignment` on.
/// Both are powers of two.
#[inline(always)]
fn whole_units(address: u32, alignment: u64, bytes: u64, unit: u64) -> Range<u64> {
    let start = (u64::from(address.wrapping_neg()) % alignment).min(bytes);
    start..start + (bytes - start) / unit * unit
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

impl<T: Element, C: Coop, S: Operand, D: Operand<Pointer: Store>, O: Work<T>> Call<T, C, S, D, O> {
    /// The narrowest store that is always possible, in the sources' bytes like all offsets.
    const GRAIN: u64 = if O::RESIZES { T::BYTES } else { D::Pointer::GRAIN };
    const INTERLEAVES: bool = Interleaved::<T, C>::APPLIES && !O::RESIZES;

    #[inline(always)]
    fn new(coop: C, turn: Turn, sources: S, destinations: D, op: O) -> Self {
        Self { coop, sources, destinations, op, turn, element: PhantomData }
    }

    /// `None` after a fault, when nothing may be written.
    #[inline(always)]
    fn cut(&self, count: Option<u64>) -> Option<Cut> {
        let Self { sources, destinations, .. } = self;
        let bytes = contract::bytes_of_call::<T>(sources, destinations, count)?;
        if const { Self::GRAIN > T::BYTES } && !can_store_edges(destinations, bytes) {
            return None;
        }
        // A destination counts as aligned where a source at the same element would be.
        let as_source =
            |bits: u32| if O::RESIZES { (bits / O::Output::BYTES as u32).wrapping_mul(T::BYTES as u32) } else { bits };
        let anchor = as_source(destinations.get(0).address() as u32);
        let differing = (sources.get(0).address() as u32 ^ anchor)
            | sources.differing_bits()
            | as_source(destinations.differing_bits());
        let aligned = u64::from(differing).is_multiple_of(PACK_BYTES);
        let body = if aligned {
            whole_units(anchor, PACK_BYTES, bytes, PACK_BYTES)
        } else if const { Self::INTERLEAVES } {
            // Any start would do, so the side with more pointers gets whole cache lines.
            let anchor = if sources.count() > destinations.count() { sources.get(0).address() as u32 } else { anchor };
            whole_units(anchor, u64::from(C::LANES) * T::BYTES, bytes, u64::from(C::LANES) * PACK_BYTES)
        } else {
            // A source is read in the aligned packs around each of its own, which must be in range too.
            let packs = whole_units(anchor, PACK_BYTES, bytes.saturating_sub(PACK_BYTES), PACK_BYTES);
            (packs.start + PACK_BYTES).min(packs.end)..packs.end
        };
        Some(Cut { bytes, body, aligned })
    }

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
