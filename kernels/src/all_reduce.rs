//! Whole all-reduce kernel bodies, made of the primitives.
//!
//! The ranks are those of the LSA team, so across nodes the result is the node's. Each body gives [`Timeout`]
//! if one of them is missing.
//!
//! # The contract of an all-reduce
//!
//! - Every thread of every rank makes the call, with the same windows, offsets, count and grid.
//! - The group is [`Block::this`], with any unroll.
//! - There is a barrier or a mailbox for each block, and all blocks of all ranks can run at the same time.
//! - `send` and `recv` are valid for `count` elements, and are the same range or disjoint.
//! - Each body calls [`await_earlier_kernels`], so the kernel may start early. If it touches global
//!   memory before the body, it makes that call itself first.
//! - Earlier kernels, not this one, wrote `send` and last used `recv`: a block works on any part of them.

use core::ops::Range;

use crate::arch::trace;
use crate::coop::{Block, Coop};
use crate::fault::Timeout;
use crate::memory::comm::DevComm;
use crate::memory::contract;
#[cfg(not(symfuse_lacks = "multimem"))]
use crate::memory::multimem::{MultimemHandle, MultimemSum};
use crate::memory::window::SymPtr;
use crate::reduce::core_loop::Turn;
#[cfg(not(symfuse_lacks = "multimem"))]
use crate::reduce::core_loop::{run, work::Plain};
use crate::sync::barrier::LsaBarrier;
use crate::sync::mailbox::{Mailbox, Shots};
use crate::sync::overlap::await_earlier_kernels;
use crate::types::count::Count;
use crate::types::element::Element;
use crate::types::op::Op;
#[cfg(not(symfuse_lacks = "multimem"))]
use crate::types::op::Sum;

/// The parts of a push start at multiples of this, so that a warp's access is whole cache lines.
const PART_ALIGNMENT: u64 = 256;

/// Folds all ranks' `send` with `op`, in rank order, into all ranks' `recv`, through the blocks'
/// [`Mailbox`]es. It is the quickest way for small messages, and needs no window.
///
/// # Safety
///
/// The [contract of an all-reduce](self#the-contract-of-an-all-reduce).
#[inline(always)]
#[track_caller]
pub unsafe fn push<T: Element>(
    block: impl Coop,
    comm: &DevComm,
    shots: Shots,
    send: *const T,
    recv: *mut T,
    op: impl Op<T>,
    count: impl Count,
) -> Result<(), Timeout> {
    let _line = trace::line();
    let Range { start, end } = own_part::<T>(contract::count(count).ok_or(Timeout)?);
    // SAFETY: the blocks' parts are disjoint, and the same on all ranks.
    unsafe {
        let mut mailbox = Mailbox::open(block, comm, Block::this().index()).awaiting_earlier_kernels();
        mailbox.all_reduce(shots, send.add(start as usize), recv.add(start as usize), op, end - start)
    }
}

/// The elements that this block takes when the grid pushes `count`. They may be none, and start at a
/// multiple of 256 bytes.
#[inline(always)]
pub fn own_part<T: Element>(count: u64) -> Range<u64> {
    let (index, unit) = (Block::this().index(), PART_ALIGNMENT / T::BYTES);
    let part = count.div_ceil((unit * u64::from(Block::this().count())).max(1)) * unit;
    count.min(u64::from(index) * part)..count.min(u64::from(index + 1) * part)
}

/// Gives the bits of [`push`] with the least traffic: between two barriers, each block of each rank
/// loads its share from all ranks and stores the result to them. Of `S` bytes and `n` ranks, each
/// rank loads `(n - 1)S / n` from its peers and stores as many.
///
/// # Safety
///
/// The [contract of an all-reduce](self#the-contract-of-an-all-reduce).
#[inline(always)]
#[track_caller]
pub unsafe fn pull<T: Element>(
    block: impl Coop,
    comm: &DevComm,
    send: SymPtr<T>,
    recv: SymPtr<T>,
    op: impl Op<T>,
    count: impl Count,
) -> Result<(), Timeout> {
    let _line = trace::line();
    // SAFETY: the same contract.
    unsafe {
        await_earlier_kernels(comm);
        let barrier = LsaBarrier::open(block, comm, Block::this().index());
        barrier.around(
            #[inline(always)]
            || Turn::among_ranks(comm).reduce_copy(block, send.over(comm), recv.over(comm), op, count),
        )
    }
}

/// Has the switch sum all ranks' `send` into all ranks' `recv`. Its order of addition is not
/// stated, so the bits may differ from [`pull`]'s. It needs sm_90 or later.
///
/// # Safety
///
/// The [contract of an all-reduce](self#the-contract-of-an-all-reduce). `comm` has a multicast group.
#[cfg(not(symfuse_lacks = "multimem"))]
#[inline(always)]
#[track_caller]
pub unsafe fn multimem<T: MultimemSum>(
    block: impl Coop,
    comm: &DevComm,
    send: SymPtr<T>,
    recv: SymPtr<T>,
    count: impl Count,
) -> Result<(), Timeout> {
    let _line = trace::line();
    let group = MultimemHandle::from_raw(comm.0.multicast_base, comm.lsa_team());
    let (send, recv) = (send.multimem(group), recv.multimem(group));
    // SAFETY: the same contract.
    unsafe {
        await_earlier_kernels(comm);
        let barrier = LsaBarrier::open_multimem(block, comm, Block::this().index());
        barrier.around(
            #[inline(always)]
            || run(block, Turn::among_ranks(comm), send, recv, Plain(Sum), count),
        )
    }
}
