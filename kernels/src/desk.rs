//! How ranks find out that they are in different calls.
//!
//! The host signs each collective's launches. A hash of the signature goes with every packet and
//! with the greeting that opens a barrier, so a peer in another call seems not to have come, and
//! nothing of its memory is touched. That is all that a right call pays.
//!
//! A first block that has waited long puts a notice on its rank's desk: its hash, and how far its
//! barrier and mailbox have counted. A peer's notice with the same count and another hash ends the
//! wait. Both ranks then put their whole signatures out, and each reports the two.
//!
//! The contract of every call: `comm` is live. A signed launch gives each block the index of its own.

use core::mem::offset_of;

use crate::Block;
use crate::abi::{self, DESK_HEAD_BYTES, FaultRecord, GREETING_BYTES};
use crate::arch::{memory, thread, unrolled};
use crate::fault::{self, FaultKind};
use crate::patience::Patience;

pub const NOBODY: u32 = u32::MAX;

/// Where things are on a desk. The greetings follow.
const NOTICE: u64 = 0;
const HAS_SIGNATURE: u64 = 8;
const SIGNATURE: u64 = 16;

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
fn signed(comm: &abi::DevComm, count: u32) -> u64 {
    u64::from(count) << 32 | u64::from(comm.signature.hash)
}

#[inline(always)]
fn inbox(comm: &abi::DevComm, index: u32, owner: u32, sender: u32) -> u64 {
    on_desk(comm, owner, u64::from(DESK_HEAD_BYTES + (index * comm.resources.lsa_size + sender) * GREETING_BYTES))
}

/// Tells `peer` that barrier `index` has been opened at `epoch`. A sync must come before the next greeting.
#[inline(always)]
pub unsafe fn greet(comm: &abi::DevComm, index: u32, epoch: u32, peer: u32) {
    // SAFETY: the inbox is on the peer's desk.
    unsafe { memory::store_word(inbox(comm, index, peer, comm.resources.lsa_rank), signed(comm, epoch)) }
}

/// Waits for the same greeting from `peer`, or reports why it does not come.
#[inline(always)]
pub unsafe fn await_greeting(comm: &abi::DevComm, index: u32, epoch: u32, peer: u32) -> bool {
    let mut patience = Patience::default();
    // SAFETY: the inbox is on this rank's desk.
    unsafe {
        while memory::load_word(inbox(comm, index, comm.resources.lsa_rank, peer)) != signed(comm, epoch) {
            thread::keep_rolled();
            if patience.runs_out_or_ranks_differ(comm) {
                give_up(comm, index, peer);
                return false;
            }
        }
    }
    true
}

/// Counts wrap, so an old notice must go before its count comes round. No thread of the block is waiting.
#[inline(always)]
pub unsafe fn withdraw_notice(comm: &abi::DevComm) {
    if is_spokesman(comm) {
        // SAFETY: see the module's contract.
        unsafe { memory::store_word(on_desk(comm, comm.resources.lsa_rank, NOTICE), 0) }
    }
}

/// Posts this rank's notice, and finds a rank that waits at the same point in another call, or [`NOBODY`].
/// The caller is waiting for a first word from its peers.
#[inline(always)]
pub unsafe fn dissenter(comm: &abi::DevComm) -> u32 {
    if !is_spokesman(comm) {
        return NOBODY;
    }
    let (own, mut peer) = (comm.resources.lsa_rank, 0);
    // SAFETY: the counters change only when no thread of the block waits, and every rank has a desk.
    unsafe {
        let [unicast, multimem] = [false, true].map(|multimem| memory::load_bits(comm.saved_epoch(0, multimem), 4));
        let round = memory::load_bits(comm.resources.on_rank(comm.mailbox_base, own), 4);
        let notice = signed(comm, (unicast + multimem + round) as u32);
        memory::store_word(on_desk(comm, own, NOTICE), notice);
        while peer < comm.resources.lsa_size {
            thread::keep_rolled();
            let theirs = memory::peek_word(on_desk(comm, peer, NOTICE));
            if theirs >> 32 == notice >> 32 && theirs != notice && theirs != 0 {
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
    // SAFETY: see the module's contract. Only a rank's first fault is recorded.
    unsafe {
        if is_spokesman(comm) && !fault::has_failed(comm.fault_sink) {
            // Even after a timeout, a late peer can then tell why.
            publish_signature(comm);
            let peer = dissenter(comm);
            if peer != NOBODY && await_signature(comm, peer) {
                report_both(comm, peer);
            }
        }
        fault::raise_to(comm.fault_sink, FaultKind::Timeout, [comm.world_rank_of(missing), index].map(u64::from));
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
            if patience.runs_out(comm) {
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
            [comm.world_rank_of(peer).into(), 0],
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
