//! Whole all-reduce kernel bodies, made of the building blocks.
//!
//! The ranks are those of the LSA team, so across nodes the result is the node's.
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

use crate::arch::thread;
use crate::reduce_copy::{Turn, reduce_copy};
use crate::{
    Block, Coop, Count, DevComm, Element, LsaBarrier, Mailbox, Op, Shots, SymPtr, Timeout, await_earlier_kernels,
    checks,
};

/// The parts of a push start at multiples of this, so that a warp's access is whole cache lines.
const PART_ALIGNMENT: u64 = 256;

/// Folds all ranks' `send` with `op`, in rank order, into all ranks' `recv`, through the blocks'
/// [`Mailbox`]es. It is the quickest way for small messages, and needs no window.
///
/// # Errors
///
/// [`Timeout`] if a rank is missing.
///
/// # Safety
///
/// The [contract of an all-reduce](self#the-contract-of-an-all-reduce).
#[inline(always)]
pub unsafe fn push<T: Element>(
    block: impl Coop,
    comm: &DevComm,
    shots: Shots,
    send: *const T,
    recv: *mut T,
    op: impl Op<T>,
    count: impl Count,
) -> Result<(), Timeout> {
    let Range { start, end } = own_part::<T>(checks::count(count).ok_or(Timeout)?);
    // SAFETY: the blocks' parts are disjoint, and the same on all ranks.
    unsafe {
        let mut mailbox = Mailbox::open(block, comm, Block::this().index()).awaiting_earlier_kernels();
        mailbox.all_reduce(shots, send.add(start as usize), recv.add(start as usize), op, end - start)
    }
}

/// The elements of a push that this block takes. They may be none.
#[inline(always)]
pub(crate) fn own_part<T: Element>(count: u64) -> Range<u64> {
    let (index, unit) = (Block::this().index(), PART_ALIGNMENT / T::BYTES);
    let part = count.div_ceil((unit * u64::from(Block::this().count())).max(1)) * unit;
    count.min(u64::from(index) * part)..count.min(u64::from(index + 1) * part)
}

/// Gives the bits of [`push`] with the least traffic: between two barriers, each block of each rank
/// loads its share from all ranks and stores the result to them. Of `S` bytes and `n` ranks, each
/// rank loads `(n - 1)S / n` from its peers and stores as many.
///
/// # Errors
///
/// [`Timeout`] if a rank is missing.
///
/// # Safety
///
/// The [contract of an all-reduce](self#the-contract-of-an-all-reduce).
#[inline(always)]
pub unsafe fn pull<T: Element>(
    block: impl Coop,
    comm: &DevComm,
    send: SymPtr<T>,
    recv: SymPtr<T>,
    op: impl Op<T>,
    count: impl Count,
) -> Result<(), Timeout> {
    // SAFETY: the same contract.
    unsafe {
        await_earlier_kernels(comm);
        let barrier = LsaBarrier::open(block, comm, Block::this().index());
        between_barriers(
            comm,
            barrier,
            #[inline(always)]
            || reduce_copy(block, Turn::among_ranks(comm), send.over(comm), recv.over(comm), op, count),
        )
    }
}

/// Has the switch sum all ranks' `send` into all ranks' `recv`. Its order of addition is not
/// stated, so the bits may differ from [`pull`]'s. It needs sm_90 or later.
///
/// # Errors
///
/// [`Timeout`] if a rank is missing.
///
/// # Safety
///
/// The [contract of an all-reduce](self#the-contract-of-an-all-reduce). `comm` has a multicast group.
#[cfg(not(symfuse_lacks = "multimem"))]
#[inline(always)]
pub unsafe fn multimem<T: crate::MultimemSum>(
    block: impl Coop,
    comm: &DevComm,
    send: SymPtr<T>,
    recv: SymPtr<T>,
    count: impl Count,
) -> Result<(), Timeout> {
    let group = crate::MultimemHandle::from_raw(comm.0.multicast_base, comm.lsa_team());
    let (send, recv) = (send.multimem(group), recv.multimem(group));
    // SAFETY: the same contract.
    unsafe {
        await_earlier_kernels(comm);
        let barrier = LsaBarrier::open_multimem(block, comm, Block::this().index());
        between_barriers(
            comm,
            barrier,
            #[inline(always)]
            || reduce_copy(block, Turn::among_ranks(comm), send, recv, crate::Sum, count),
        )
    }
}

/// Runs `work` while no rank's other kernels do.
#[inline(always)]
pub(crate) fn between_barriers(
    comm: &DevComm,
    mut barrier: LsaBarrier<impl Coop>,
    work: impl FnOnce(),
) -> Result<(), Timeout> {
    barrier.meet()?;
    // The peers' blocks have their places on the GPU now, however large the grid.
    if comm.allows_overlap() {
        thread::let_next_kernel_start();
    }
    work();
    barrier.sync()
}
