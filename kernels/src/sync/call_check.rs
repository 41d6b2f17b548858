//! The call check: the memory in which ranks find out that they are in different calls, or that one has failed.
//!
//! The host signs each collective's launches. A hash of the signature goes with every packet and
//! with the handshake that opens a barrier, so a peer in another call seems not to have come, and
//! nothing of its memory is touched. The number of calls that the rank was refused goes into the
//! hash, so that the call after a refused one cannot pair with the peers' call before.
//!
//! A first block that has waited long puts a notice in its rank's call check: its hash, and how far its
//! calls have come. A peer's notice with the same count and another hash ends the
//! wait, and so does a peer's refusal at that count.
//!
//! A rank that fails sets its failure flag on every peer. What a peer has loaded from it may be poison
//! from then on, so no barrier passes once that is set.
//!
//! The contract of every call: `comm` is live. A signed launch gives each block the index of its own.

use crate::abi::{self, CHECK_HEAD_BYTES, HANDSHAKE_BYTES};
use crate::arch::{memory, thread};
use crate::coop::Block;
use crate::fault;

pub const NOBODY: u32 = u32::MAX;

/// Where things are in a rank's call check. The failure flags and the handshakes follow.
const NOTICE: u64 = 0;
pub(super) const HAS_SIGNATURE: u64 = 8;
/// The count at the last refusal, and how many there have been.
const REFUSALS: u64 = 16;
pub(super) const SIGNATURE: u64 = 24;
/// How many calls have gone through rings, dense mailboxes and phase barriers, whose own counters are in other windows.
const CALLS: u64 = SIGNATURE + 8 * abi::SIGNATURE_WORDS as u64;

/// The values of a failure flag. An abort ends no peer's wait: its program may be about to abort that peer too.
const FAILED: u64 = 1;
const ABORTED: u64 = 2;

#[inline(always)]
pub fn is_signed(comm: &abi::DevComm) -> bool {
    comm.signature.hash != 0
}

/// The first block takes part in every call, so it speaks for its rank.
#[inline(always)]
pub(super) fn is_signed_first_block(comm: &abi::DevComm) -> bool {
    is_signed(comm) && Block::this().index() == 0
}

#[inline(always)]
pub(super) fn address_on(comm: &abi::DevComm, lsa_rank: u32, offset: u64) -> u64 {
    comm.resources.on_rank(comm.check_base + offset, lsa_rank)
}

#[inline(always)]
pub(super) unsafe fn refusals(comm: &abi::DevComm, lsa_rank: u32) -> u32 {
    // SAFETY: every rank has a call check.
    unsafe { memory::peek_word(address_on(comm, lsa_rank, REFUSALS)) as u32 }
}

/// What the peers must have too, or zero if the launch is not signed. Then it loads from `spare`,
/// because a load behind a branch would wait for the caller's others.
#[inline(always)]
pub unsafe fn hash(comm: &abi::DevComm, spare: u64) -> u32 {
    // Otherwise the call check's address would hold two registers until the kernel's end.
    let own_refusals = address_on(comm, thread::opaque_32(comm.resources.lsa_rank), REFUSALS);
    let (address, mask) = if is_signed(comm) { (own_refusals, u32::MAX) } else { (spare, 0) };
    // SAFETY: a signed launch has a call check, and only an earlier kernel has written the word.
    comm.signature.hash ^ unsafe { memory::load_bits(address, 4) } as u32 & mask
}

/// Never zero, as new memory is.
#[inline(always)]
pub(super) fn signed(hash: u32, count: u32) -> u64 {
    u64::from(count) << 32 | u64::from(hash.max(1))
}

/// Row 0 has the failure flags, and the others the barriers' handshakes.
#[inline(always)]
pub(super) fn inbox(comm: &abi::DevComm, row: u32, owner: u32, sender: u32) -> u64 {
    address_on(comm, owner, u64::from(CHECK_HEAD_BYTES + (row * comm.resources.lsa_size + sender) * HANDSHAKE_BYTES))
}

/// How far this rank's calls have come. No thread of its first block is between two waits.
#[inline(always)]
unsafe fn count(comm: &abi::DevComm) -> u32 {
    // SAFETY: the counters change only when no thread of the block waits.
    unsafe {
        let [unicast, multimem] = [false, true].map(|multimem| memory::load_bits(comm.saved_epoch(0, multimem), 4));
        let round = memory::load_bits(comm.resources.on_rank(comm.mailbox_base, comm.resources.lsa_rank), 4);
        let calls = memory::peek_word(address_on(comm, comm.resources.lsa_rank, CALLS));
        (unicast + multimem + round + calls) as u32
    }
}

/// Ends a call that has moved neither the barrier nor the mailbox. One thread of a block does it, when none waits.
#[inline(always)]
pub unsafe fn count_call(comm: &abi::DevComm) {
    if is_signed_first_block(comm) {
        // SAFETY: see the module's contract.
        unsafe {
            withdraw_notice(comm);
            memory::add_to_flag(address_on(comm, comm.resources.lsa_rank, CALLS), 1);
        }
    }
}

/// Takes the place of a call that was refused. One thread does it.
#[inline(always)]
pub unsafe fn post_refusal(comm: &abi::DevComm) {
    let own = comm.resources.lsa_rank;
    // SAFETY: see the module's contract.
    unsafe {
        let refusals = refusals(comm, own).wrapping_add(1).max(1);
        memory::store_word(address_on(comm, own, REFUSALS), signed(refusals, count(comm)));
        for index in 0..comm.barriers {
            thread::keep_rolled();
            let mailbox = comm.resources.on_rank(comm.mailbox(index, comm.resources.lsa_size), own);
            memory::store_bits(mailbox + 4, 4, refusals.into());
        }
    }
}

/// Not zero if `peer` has failed. The launch is signed.
#[inline(always)]
pub unsafe fn failure_flag(comm: &abi::DevComm, peer: u32) -> u64 {
    // SAFETY: the inbox is in this rank's call check.
    unsafe { memory::peek_word(inbox(comm, 0, comm.resources.lsa_rank, peer)) }
}

/// Tells every peer that this rank has failed, before any later store of this thread.
#[inline(always)]
pub unsafe fn set_failure_flags(comm: &abi::DevComm) {
    if comm.check_base == 0 {
        return;
    }
    // SAFETY: every rank has a call check.
    unsafe {
        let (mut peer, why) = (0, if fault::recorded_kind(comm.fault_sink) == abi::ABORTED { ABORTED } else { FAILED });
        while peer < comm.resources.lsa_size {
            thread::keep_rolled();
            memory::store_word(inbox(comm, 0, peer, comm.resources.lsa_rank), why);
            peer += 1;
        }
    }
    memory::release_fence();
}

/// Counts wrap, so an old notice must go before its count comes round. No thread of the block is waiting.
#[inline(always)]
pub unsafe fn withdraw_notice(comm: &abi::DevComm) {
    if is_signed_first_block(comm) {
        // SAFETY: see the module's contract.
        unsafe { memory::store_word(address_on(comm, comm.resources.lsa_rank, NOTICE), 0) }
    }
}

/// Whether it is hopeless to wait on for a first word from `missing`.
#[inline(always)]
pub unsafe fn will_never_come(comm: &abi::DevComm, missing: u32) -> bool {
    // SAFETY: see the module's contract.
    is_signed_first_block(comm) && unsafe { failure_flag(comm, missing) == FAILED || mismatched_peer(comm) != NOBODY }
}

/// Whether `missing` has failed, and no first block is waiting that would tell more of why.
#[inline(always)]
pub unsafe fn has_broken_off(comm: &abi::DevComm, missing: u32) -> bool {
    // SAFETY: see the module's contract.
    is_signed(comm)
        && unsafe {
            failure_flag(comm, missing) == FAILED
                && memory::peek_word(address_on(comm, comm.resources.lsa_rank, NOTICE)) == 0
        }
}

/// Posts this rank's notice, and finds a rank that waits at the same point in another call or was
/// refused there, or [`NOBODY`]. The caller is in the first block, and waits for a first word from its peers.
#[inline(always)]
pub(super) unsafe fn mismatched_peer(comm: &abi::DevComm) -> u32 {
    let (own, mut peer) = (comm.resources.lsa_rank, 0);
    // SAFETY: every rank has a call check.
    unsafe {
        let (count, own_refusals) = (count(comm), refusals(comm, own));
        let notice = signed(comm.signature.hash ^ own_refusals, count);
        memory::store_word(address_on(comm, own, NOTICE), notice);
        while peer < comm.resources.lsa_size {
            thread::keep_rolled();
            let [theirs, refused] = [NOTICE, REFUSALS].map(|offset| memory::peek_word(address_on(comm, peer, offset)));
            let is_here = |word: u64| (word >> 32) as u32 == count && word != 0;
            if is_here(theirs) && theirs != notice || is_here(refused) && refused as u32 > own_refusals {
                return peer;
            }
            peer += 1;
        }
    }
    NOBODY
}
