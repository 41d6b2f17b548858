//! Finds out why a peer has not come, and reports it. Ranks that are in different calls publish their
//! whole signatures, and each reports the two.
//!
//! The contract is that of the [call check](super::call_check).

use core::mem::offset_of;

use super::call_check::{
    HAS_SIGNATURE, NOBODY, SIGNATURE, address_on, failure_flag, is_signed, is_signed_first_block, mismatched_peer,
    refusals,
};
use super::deadline::Deadline;
use crate::abi::{self, FaultRecord};
use crate::arch::{memory, thread, unrolled};
use crate::fault::{self, FaultKind};

/// Reports why LSA rank `missing` has not come to barrier or mailbox `index`.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn give_up(comm: &abi::DevComm, index: u32, missing: u32) {
    let (mut kind, mut details) = (FaultKind::Timeout as u32, [comm.world_rank_of(missing), index]);
    // SAFETY: see the module's contract. Only a rank's first fault is recorded.
    unsafe {
        if is_signed(comm) && failure_flag(comm, missing) != 0 {
            kind = FaultKind::PeerFailed as u32;
        }
        if is_signed_first_block(comm) && !fault::has_failed(comm.fault_sink) {
            // Even after a timeout, a late peer can then tell why.
            publish_signature(comm);
            let peer = mismatched_peer(comm);
            if peer != NOBODY {
                let [ours, theirs] = [comm.resources.lsa_rank, peer].map(|rank| refusals(comm, rank));
                let (own, other) = (comm.rank, comm.world_rank_of(peer));
                if ours != theirs {
                    (kind, details) = (abi::REFUSED, if ours > theirs { [own, other] } else { [other, own] });
                } else if await_signature(comm, peer) {
                    report_both(comm, peer);
                }
            }
        }
        fault::record(comm.fault_sink, kind, details.map(u64::from), |_| {});
    }
}

/// Follows a signed launch's long wait that has ended well. A peer that came early may have given up since, and left its
/// memory to its caller. This rank then fails too.
#[inline(always)]
pub unsafe fn has_stayed(comm: &abi::DevComm, peer: u32) -> bool {
    // SAFETY: see the module's contract.
    unsafe {
        let has_left = failure_flag(comm, peer) != 0;
        if has_left {
            fault::raise_to(comm.fault_sink, FaultKind::PeerFailed, [comm.world_rank_of(peer).into(), 0]);
        }
        !has_left
    }
}

/// The same for every peer and any launch, by one thread.
#[inline(always)]
pub unsafe fn have_all_stayed(comm: &abi::DevComm) -> bool {
    let mut peer = if is_signed(comm) { 0 } else { comm.resources.lsa_size };
    while peer < comm.resources.lsa_size {
        thread::keep_rolled();
        // SAFETY: the same contract.
        if !unsafe { has_stayed(comm, peer) } {
            return false;
        }
        peer = thread::opaque_32(peer + 1);
    }
    true
}

/// The rank is about to fail, so this is its last.
#[inline(always)]
unsafe fn publish_signature(comm: &abi::DevComm) {
    let own = comm.resources.lsa_rank;
    // SAFETY: see the module's contract.
    unsafe {
        unrolled!(word < abi::SIGNATURE_WORDS => {
            memory::store_word(address_on(comm, own, SIGNATURE + 8 * word as u64), comm.signature.words[word]);
        });
        memory::release_fence();
        memory::store_word(address_on(comm, own, HAS_SIGNATURE), 1);
    }
}

/// The peer publishes it as soon as it has seen this rank's notice.
#[inline(always)]
unsafe fn await_signature(comm: &abi::DevComm, peer: u32) -> bool {
    let mut deadline = Deadline::default();
    // SAFETY: see the module's contract.
    unsafe {
        while memory::load_word(address_on(comm, peer, HAS_SIGNATURE)) == 0 {
            thread::keep_rolled();
            if deadline.has_passed(comm, peer) {
                return false;
            }
        }
    }
    true
}

#[inline(always)]
unsafe fn report_both(comm: &abi::DevComm, peer: u32) {
    // SAFETY: see the module's contract, and the record has room for both.
    unsafe {
        fault::record(
            comm.fault_sink,
            abi::MISMATCH,
            [comm.rank, comm.world_rank_of(peer)].map(u64::from),
            #[inline(always)]
            |record| {
                unrolled!(word < abi::SIGNATURE_WORDS => {
                    let at = record + (offset_of!(FaultRecord, signatures) + 16 * word) as u64;
                    memory::store_bits(at, 8, comm.signature.words[word]);
                    let theirs = memory::peek_word(address_on(comm, peer, SIGNATURE + 8 * word as u64));
                    memory::store_bits(at + 8, 8, theirs);
                });
            },
        );
    }
}
