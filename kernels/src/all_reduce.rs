//! Whole all-reduce kernel bodies, made of the building blocks.
//!
//! Each block of each rank reduces one share of the buffer and stores it to every rank, between
//! two barriers. Per rank, `(n - 1) / n` of the buffer crosses the links in each direction.
//!
//! The ranks are those of the LSA team, so across nodes the result is the node's.
//!
//! # The contract of an all-reduce
//!
//! - Every thread of every rank makes the call, with the same windows, offsets, count and grid.
//! - The group is [`Block::this`], with any unroll.
//! - There is a barrier for each block, and all blocks of all ranks can run at the same time.
//! - `send` and `recv` are valid for `count` elements, and are the same range or disjoint.
//! - Earlier kernels, not this one, wrote `send`.

use core::ops::Range;

use crate::{Block, Coop, DevComm, Element, LsaBarrier, Op, SymPtr, Timeout, lsa_reduce_lsa_copy};

/// Shares start at multiples of this, so that a warp's access is whole cache lines and only the
/// first and the last share have edges.
const SHARE_ALIGNMENT: u64 = 512;

/// Folds all ranks' `send` with `op`, in rank order, into all ranks' `recv`.
///
/// # Errors
///
/// [`Timeout`] if a rank is missing.
///
/// # Safety
///
/// The [contract of an all-reduce](self#the-contract-of-an-all-reduce).
#[inline(always)]
pub unsafe fn lsa<T: Element>(
    block: impl Coop,
    comm: &DevComm,
    send: SymPtr<T>,
    recv: SymPtr<T>,
    op: impl Op<T>,
    count: u64,
) -> Result<(), Timeout> {
    // SAFETY: the shares are disjoint, and the barriers keep every rank's other work away from them.
    unsafe {
        let mut barrier = LsaBarrier::open(block, comm, Block::this().index());
        barrier.arrive_relaxed();
        let Range { start, end } = own_share(comm, recv, count);
        barrier.wait()?;
        lsa_reduce_lsa_copy(block, send.add(start).over(comm), recv.add(start).over(comm), op, end - start);
        barrier.sync()
    }
}

/// Has the switch sum all ranks' `send` into all ranks' `recv`. Its order of addition is not
/// stated, so the bits may differ from [`lsa`]'s. It needs sm_90 or later.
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
    count: u64,
) -> Result<(), Timeout> {
    let group = crate::MultimemHandle::from_raw(comm.0.multicast_base, comm.lsa_team());
    // SAFETY: the shares are disjoint, and the barriers keep every rank's other work away from them.
    unsafe {
        let mut barrier = LsaBarrier::open_multimem(block, comm, Block::this().index());
        barrier.arrive_relaxed();
        let Range { start, end } = own_share(comm, recv, count);
        barrier.wait()?;
        crate::multimem_reduce_sum_copy(
            block,
            send.add(start).multimem(group),
            recv.add(start).multimem(group),
            end - start,
        );
        barrier.sync()
    }
}

/// The elements that this block of this rank reduces. They may be none.
#[inline(always)]
fn own_share<T: Element>(comm: &DevComm, recv: SymPtr<T>, count: u64) -> Range<u64> {
    let (block, team) = (Block::this(), comm.lsa_team());
    let unit = SHARE_ALIGNMENT / T::BYTES;
    let lead = recv.byte_offset() % SHARE_ALIGNMENT / T::BYTES;
    let length = (lead + count).div_ceil(unit).div_ceil(u64::from(block.count() * team.size())) * unit;
    let boundary = |share: u32| (u64::from(share) * length).saturating_sub(lead).min(count);
    let share = block.index() * team.size() + team.rank();
    boundary(share)..boundary(share + 1)
}
