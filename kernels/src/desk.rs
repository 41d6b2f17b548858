//! How ranks find out that they are in different calls, or that one has failed.
//!
//! The host signs each collective's launches. A hash of the signature goes with every packet and
//! with the greeting that opens a barrier, so a peer in another call seems not to have come, and
//! nothing of its memory is touched. The number of calls that the rank was refused goes into the
//! hash, so that the call after a refused one cannot pair with the peers' call before.
//!
//! A first block that has waited long puts a notice on its rank's desk: its hash, and how far its
//! barrier and mailbox have counted. A peer's notice with the same count and another hash ends the
//! wait, and so does a peer's refusal at that count. Both ranks then put their whole signatures out,
//! and each reports the two.
//!
//! A rank that fails leaves a farewell on every desk. What a peer has loaded from it may be poison
//! from then on, so no barrier passes once that is there.
//!
//! The contract of every call: `comm` is live. A signed launch gives each block the index of its own.

use core::mem::offset_of;

use crate::Block;
use crate::abi::{self, DESK_HEAD_BYTES, FaultRecord, GREETING_BYTES};
use crate::arch::{memory, thread, unrolled};
use crate::fault::{self, FaultKind};
use crate::patience::Patience;

pub const NOBODY: u32 = u32::MAX;

/// Where things are on a desk. The farewells and the greetings follow.
const NOTICE: u64 = 0;
const HAS_SIGNATURE: u64 = 8;
/// The count at the last refusal, and how many there have been.
const REFUSALS: u64 = 16;
const SIGNATURE: u64 = 24;

/// The farewells. An abort ends no peer's wait: its program may be about to abort that peer too.
const FAILED: u64 = 1;
const ABORTED: u64 = 2;

#[inline(always)]
pub fn is_signed(comm: &abi::DevComm) -> bool {
    comm.signature.hash != 0
}

/// The first block takes part in every call, so it speaks for its rank.
#[inline(always)]
fn is_spokesman(comm: &abi::DevComm) -> bool {
    is_signed(comm) && Block::this().index() == 0
}

#[inline(always)]
fn on_desk(comm: &abi::DevComm, lsa_rank: u32, offset: u64) -> u64 {
    comm.resources.on_rank(comm.desk_base + offset, lsa_rank)
}

#[inline(always)]
unsafe fn refusals(comm: &abi::DevComm, lsa_rank: u32) -> u32 {
    // SAFETY: every rank has a desk.
    unsafe { memory::peek_word(on_desk(comm, lsa_rank, REFUSALS)) as u32 }
}

/// What the peers must have too, or zero if the launch is not signed. Then it loads from `spare`,
/// because a load behind a branch would wait for the caller's others.
#[inline(always)]
pub unsafe fn hash(comm: &abi::DevComm, spare: u64) -> u32 {
    // Otherwise the desk's address would hold two registers until the kernel's end.
    let own_refusals = on_desk(comm, thread::opaque_32(comm.resources.lsa_rank), REFUSALS);
    let (address, mask) = if is_signed(comm) { (own_refusals, u32::MAX) } else { (spare, 0) };
    // SAFETY: a signed launch has a desk, and only an earlier kernel has written the word.
    comm.signature.hash ^ unsafe { memory::load_bits(address, 4) } as u32 & mask
}

/// Never zero, as a new desk is.
#[inline(always)]
fn signed(hash: u32, count: u32) -> u64 {
    u64::from(count) << 32 | u64::from(hash.max(1))
}

/// Row 0 has the farewells, and the others the barriers' greetings.
#[inline(always)]
fn inbox(comm: &abi::DevComm, row: u32, owner: u32, sender: u32) -> u64 {
    on_desk(comm, owner, u64::from(DESK_HEAD_BYTES + (row * comm.resources.lsa_size + sender) * GREETING_BYTES))
}

/// How far this rank's calls have come. No thread of its first block is between two waits.
#[inline(always)]
unsafe fn count(comm: &abi::DevComm) -> u32 {
    // SAFETY: the counters change only when no thread of the block waits.
    unsafe {
        let [unicast, multimem] = [false, true].map(|multimem| memory::load_bits(comm.saved_epoch(0, multimem), 4));
        let round = memory::load_bits(comm.resources.on_rank(comm.mailbox_base, comm.resources.lsa_rank), 4);
        (unicast + multimem + round) as u32
    }
}

/// Takes the place of a call that was refused. One thread does it.
#[cfg(feature = "entries")]
#[inline(always)]
pub unsafe fn post_refusal(comm: &abi::DevComm) {
    let own = comm.resources.lsa_rank;
    // SAFETY: see the module's contract.
    unsafe {
        let refusals = refusals(comm, own).wrapping_add(1).max(1);
        memory::store_word(on_desk(comm, own, REFUSALS), signed(refusals, count(comm)));
        for index in 0..comm.barriers {
            thread::keep_rolled();
            let mailbox = comm.resources.on_rank(comm.mailbox(index, comm.resources.lsa_size), own);
            memory::store_bits(mailbox + 4, 4, refusals.into());
        }
    }
}

/// Tells `peer` that barrier `index` has been opened at `epoch`. A sync must come before the next greeting.
#[inline(always)]
pub unsafe fn greet(comm: &abi::DevComm, index: u32, [hash, epoch]: [u32; 2], peer: u32) {
    // SAFETY: the inbox is on the peer's desk.
    unsafe { memory::store_word(inbox(comm, 1 + index, peer, comm.resources.lsa_rank), signed(hash, epoch)) }
}

/// Waits for the same greeting from `peer`, or reports why it does not come.
#[inline(always)]
pub unsafe fn await_greeting(comm: &abi::DevComm, index: u32, [hash, epoch]: [u32; 2], peer: u32) -> bool {
    let (mut patience, inbox) = (Patience::default(), inbox(comm, 1 + index, comm.resources.lsa_rank, peer));
    // SAFETY: the inbox is on this rank's desk.
    unsafe {
        // A peer may have greeted and then given up.
        while farewell(comm, peer) | (memory::load_word(inbox) ^ signed(hash, epoch)) != 0 {
            thread::keep_rolled();
            if patience.is_time_to_look() && patience.look(comm, peer, true) {
                give_up(comm, index, peer);
                return false;
            }
        }
    }
    true
}

/// Not zero if `peer` has failed. The launch is signed.
#[inline(always)]
pub unsafe fn farewell(comm: &abi::DevComm, peer: u32) -> u64 {
    // SAFETY: the inbox is on this rank's desk.
    unsafe { memory::peek_word(inbox(comm, 0, comm.resources.lsa_rank, peer)) }
}

/// Tells every peer that this rank has failed, before any later store of this thread.
#[inline(always)]
pub unsafe fn bid_farewell(comm: &abi::DevComm) {
    if comm.desk_base == 0 {
        return;
    }
    // SAFETY: every rank has a desk.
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
    if is_spokesman(comm) {
        // SAFETY: see the module's contract.
        unsafe { memory::store_word(on_desk(comm, comm.resources.lsa_rank, NOTICE), 0) }
    }
}

/// Whether it is hopeless to wait on for a first word from `missing`.
#[inline(always)]
pub unsafe fn will_never_come(comm: &abi::DevComm, missing: u32) -> bool {
    // SAFETY: see the module's contract.
    is_spokesman(comm) && unsafe { farewell(comm, missing) == FAILED || dissenter(comm) != NOBODY }
}

/// Posts this rank's notice, and finds a rank that waits at the same point in another call or was
/// refused there, or [`NOBODY`]. The caller is the spokesman, and waits for a first word from its peers.
#[inline(always)]
unsafe fn dissenter(comm: &abi::DevComm) -> u32 {
    let (own, mut peer) = (comm.resources.lsa_rank, 0);
    // SAFETY: every rank has a desk.
    unsafe {
        let (count, own_refusals) = (count(comm), refusals(comm, own));
        let notice = signed(comm.signature.hash ^ own_refusals, count);
        memory::store_word(on_desk(comm, own, NOTICE), notice);
        while peer < comm.resources.lsa_size {
            thread::keep_rolled();
            let [theirs, refused] = [NOTICE, REFUSALS].map(|offset| memory::peek_word(on_desk(comm, peer, offset)));
            let is_here = |word: u64| (word >> 32) as u32 == count && word != 0;
            if is_here(theirs) && theirs != notice || is_here(refused) && refused as u32 > own_refusals {
                return peer;
            }
            peer += 1;
        }
    }
    NOBODY
}

/// Reports why LSA rank `missing` has not come to barrier or mailbox `index`.
#[inline(always)]
pub unsafe fn give_up(comm: &abi::DevComm, index: u32, missing: u32) {
    let (mut kind, mut details) = (FaultKind::Timeout as u32, [comm.world_rank_of(missing), index]);
    // SAFETY: see the module's contract. Only a rank's first fault is recorded.
    unsafe {
        if is_signed(comm) && farewell(comm, missing) != 0 {
            kind = FaultKind::PeerFailed as u32;
        }
        if is_spokesman(comm) && !fault::has_failed(comm.fault_sink) {
            // Even after a timeout, a late peer can then tell why.
            publish_signature(comm);
            let peer = dissenter(comm);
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

/// The rank is about to fail, so this is its last.
#[inline(always)]
unsafe fn publish_signature(comm: &abi::DevComm) {
    let own = comm.resources.lsa_rank;
    // SAFETY: see the module's contract.
    unsafe {
        unrolled!(word < abi::SIGNATURE_WORDS => {
            memory::store_word(on_desk(comm, own, SIGNATURE + 8 * word as u64), comm.signature.words[word]);
        });
        memory::release_fence();
        memory::store_word(on_desk(comm, own, HAS_SIGNATURE), 1);
    }
}

/// The peer publishes it as soon as it has seen this rank's notice.
#[inline(always)]
unsafe fn await_signature(comm: &abi::DevComm, peer: u32) -> bool {
    let mut patience = Patience::default();
    // SAFETY: see the module's contract.
    unsafe {
        while memory::load_word(on_desk(comm, peer, HAS_SIGNATURE)) == 0 {
            thread::keep_rolled();
            if patience.runs_out(comm, peer) {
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
                    memory::store_bits(at + 8, 8, memory::peek_word(on_desk(comm, peer, SIGNATURE + 8 * word as u64)));
                });
            },
        );
    }
}
