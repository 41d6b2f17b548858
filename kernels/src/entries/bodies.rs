//! What the ready-made kernels do. The host composes every collective from these few moves.
//!
//! Their contract is [that of an all-reduce](crate::all_reduce#the-contract-of-an-all-reduce), for
//! the ranges that their parameters describe.

use bytemuck::{Pod, Zeroable};

use super::constants::{Over, Times, sum_over};
use crate::all_reduce::{between_barriers, own_part};
use crate::arch::{inlined, thread};
use crate::mailbox::Flow;
use crate::op::Fold;
use crate::pack::Pack;
use crate::pointer::GlobalPtr;
use crate::reduce_copy::{Turn, reduce_copy};
use crate::{Block, Coop, DevComm, Element, LsaBarrier, Mailbox, Op, Sum, SymPtr, Team, Timeout};
use crate::{await_earlier_kernels, fault, from_fn};

/// The result goes to `to` on every rank, not only on this one.
pub const TO_ALL: u32 = 1;
/// All ranks share one reduction, rather than each doing its own.
pub const SHARED: u32 = 2;
/// A copy touches peers' memory, so it runs between barriers.
pub const FENCED: u32 = 4;

/// From this bit of a pull's flags on, if not zero: what an average divides by, in place of the number of ranks.
pub const DIVISOR_SHIFT: u32 = 8;

/// In place of a rank: all of them.
pub const EVERY_RANK: u32 = u32::MAX;

/// A reduction of all ranks' `from`, between barriers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Pull {
    pub from: SymPtr<u8>,
    pub to: SymPtr<u8>,
    pub count: u64,
    /// [`TO_ALL`] and [`SHARED`].
    pub flags: u32,
    pub reserved: u32,
}

/// A reduction or an exchange through the mailboxes, between this rank's own addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Push {
    pub from: u64,
    pub to: u64,
    pub count: u64,
    /// The bytes between what goes to one rank and to the next.
    pub from_step: u64,
    /// For an exchange, the bytes between what comes from one rank and from the next.
    pub to_step: u64,
    /// Where an exchange puts what comes from other ranks than `sender`.
    pub unwanted: u64,
    /// For an exchange, the one rank whose data is wanted, or [`EVERY_RANK`].
    pub sender: u32,
    /// For a reduction, 1 or 2 shots of an all-reduce, or 0 for a reduce-scatter.
    pub shots: u32,
}

/// A copy of evenly spaced parts. A step may span ranks, so that each part is on another.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Parts {
    pub from: u64,
    pub from_step: u64,
    pub to: SymPtr<u8>,
    pub to_step: u64,
    /// The elements in a part, and in all parts together: the last ones may be short.
    pub count: u64,
    pub total: u64,
    pub parts: u32,
    /// [`TO_ALL`] and [`FENCED`].
    pub flags: u32,
}

#[inline(always)]
fn receivers(comm: &DevComm, flags: u32) -> Team {
    if flags & TO_ALL != 0 { comm.lsa_team() } else { Team::new(1, 0, 1) }
}

/// A step with no peer may end a call whose earlier steps have failed, and must then fail too.
#[inline(always)]
unsafe fn earlier_failures(comm: &DevComm) -> u32 {
    // SAFETY: `comm` is live.
    if comm.0.signature.output.bytes == 0 { 0 } else { unsafe { fault::failures(comm.0.fault_sink) } }
}

/// The whole block is here. None of its stores may follow the poison.
#[inline(always)]
unsafe fn end_after(failures: u32) -> Result<(), Timeout> {
    if failures == 0 {
        return Ok(());
    }
    // SAFETY: earlier kernels counted the failures, so all threads have the same.
    unsafe { Block::this().sync() };
    Err(Timeout)
}

impl Pull {
    #[inline(always)]
    pub(super) unsafe fn run<T: Element>(
        self,
        block: impl Coop,
        comm: &DevComm,
        op: impl Op<T>,
    ) -> Result<(), Timeout> {
        let (from, to) = (self.from.cast::<T>().over(comm), self.to.cast::<T>().over(receivers(comm, self.flags)));
        let turn = if self.flags & SHARED != 0 { Turn::among_ranks(comm) } else { Turn::among_blocks() };
        // SAFETY: see the module's contract.
        unsafe {
            await_earlier_kernels(comm);
            let barrier = LsaBarrier::open(block, comm, Block::this().index());
            between_barriers(
                comm,
                barrier,
                #[inline(always)]
                || reduce_copy(block, turn, from, to, op, self.count),
            )
        }
    }

    #[cfg(not(symfuse_lacks = "multimem"))]
    #[inline(always)]
    pub(super) unsafe fn through_the_switch<T: crate::MultimemSum>(self, comm: &DevComm) -> Result<(), Timeout> {
        // SAFETY: see the module's contract.
        unsafe { crate::all_reduce::multimem::<T>(Block::this(), comm, self.from.cast(), self.to.cast(), self.count) }
    }
}

impl Push {
    #[inline(always)]
    pub(super) unsafe fn reduce<T: Element>(
        self,
        block: impl Coop,
        comm: &DevComm,
        op: impl Op<T>,
    ) -> Result<(), Timeout> {
        let (part, flow) = (own_part::<T>(self.count), Flow { shots: self.shots, step: self.from_step });
        let [from, to] = [self.from, self.to].map(|address| address + part.start * T::BYTES);
        // SAFETY: see the module's contract. The blocks' parts are disjoint, and the same on all ranks.
        unsafe {
            let mut mailbox = Mailbox::open(block, comm, Block::this().index()).awaiting_earlier_kernels();
            mailbox.reduce(flow, from as *const T, to as *mut T, op, (part.end - part.start) * T::BYTES)
        }
    }

    #[inline(always)]
    pub(super) unsafe fn exchange(self, comm: &DevComm) -> Result<(), Timeout> {
        let (part, ranks) = (own_part::<u8>(self.count), comm.lsa_team().size());
        let from = from_fn(ranks, |rank| (self.from + u64::from(rank) * self.from_step + part.start) as *const u8);
        let to = from_fn(ranks, |rank| {
            let is_wanted = self.sender == EVERY_RANK || self.sender == rank;
            (if is_wanted { self.to + u64::from(rank) * self.to_step } else { self.unwanted } + part.start) as *mut u8
        });
        // SAFETY: see the module's contract. The blocks' parts are disjoint, and the same on all ranks.
        unsafe {
            let mut mailbox = Mailbox::open(Block::this(), comm, Block::this().index()).awaiting_earlier_kernels();
            mailbox.exchange(from, to, part.end - part.start)
        }
    }
}

impl Parts {
    #[inline(always)]
    pub(super) unsafe fn copy(self, comm: &DevComm) -> Result<(), Timeout> {
        let (block, to_ranks) = (Block::this(), receivers(comm, self.flags));
        // SAFETY: see the module's contract.
        unsafe {
            let mut work = inlined(
                #[inline(always)]
                |()| {
                    self.for_own_parts::<u8>(
                        comm,
                        #[inline(always)]
                        |turn, from, to, count| {
                            reduce_copy(block, turn, from, to.over(to_ranks), Sum, count);
                        },
                    );
                },
            );
            await_earlier_kernels(comm);
            if self.flags & FENCED == 0 {
                let failures = earlier_failures(comm);
                work(());
                return end_after(failures);
            }
            between_barriers(
                comm,
                LsaBarrier::open(block, comm, block.index()),
                #[inline(always)]
                || work(()),
            )
        }
    }

    /// Multiplies by the element in the low bits of `scalar`, on this rank.
    #[inline(always)]
    pub(super) unsafe fn scale<T: Element>(self, comm: &DevComm, scalar: u64) -> Result<(), Timeout> {
        // SAFETY: see the module's contract.
        unsafe { self.map::<T>(Block::this().unroll::<8>(), comm, Times(Pack::splat(scalar, T::BYTES))) }
    }

    /// Divides as an average does, on this rank. The high half of `divisor` is what floats have been divided by already.
    #[inline(always)]
    pub(super) unsafe fn divide<T: Element>(self, comm: &DevComm, divisor: u64) -> Result<(), Timeout>
    where
        Over: Fold<T>,
    {
        let over = Over { whole: sum_over(divisor as u32), so_far: ((divisor >> 32) as u32).max(1) };
        // SAFETY: see the module's contract.
        unsafe { self.map::<T>(Block::this().unroll::<2>(), comm, over) }
    }

    /// `op` uses its first source only. With one source it would not run, and the cache serves the second load.
    #[inline(always)]
    unsafe fn map<T: Element>(self, block: impl Coop, comm: &DevComm, op: impl Fold<T> + Copy) -> Result<(), Timeout> {
        // SAFETY: see the module's contract.
        unsafe {
            await_earlier_kernels(comm);
            let failures = earlier_failures(comm);
            self.for_own_parts::<T>(
                comm,
                #[inline(always)]
                |turn, from, to, count| {
                    reduce_copy(block, turn, from_fn(2, |_| from), GlobalPtr::<T>::new(to.local() as u64), op, count);
                },
            );
            end_after(failures)
        }
    }

    /// The blocks are dealt out to the parts, so that all parts move at once. Each rank starts at its own.
    #[inline(always)]
    fn for_own_parts<T: Element>(self, comm: &DevComm, visit: impl Fn(Turn, GlobalPtr<T>, SymPtr<T>, u64)) {
        let (blocks, parts) = (Block::this().count().max(1), self.parts.max(1));
        let (turns, mut task) = ((blocks / parts).max(1), Block::this().index());
        while task < turns * parts {
            thread::keep_rolled();
            let part = u64::from((task + comm.lsa_team().rank()) % parts);
            let count = self.total.saturating_sub(part * self.count).min(self.count);
            let from = GlobalPtr::new(self.from + part * self.from_step);
            if count > 0 {
                visit(Turn { index: task / parts, of: turns }, from, self.to.add(part * self.to_step).cast(), count);
            }
            task += blocks;
        }
    }
}
