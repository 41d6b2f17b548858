//! How a signed launch opens a barrier: each rank sends every peer its hash, and waits for the same from them.
//!
//! The contract is that of the [call check](super::call_check).

use core::cell::Cell;

use super::call_check::{failure_flag, inbox, signed};
use super::deadline::Deadline;
use super::diagnosis::give_up;
use crate::abi;
use crate::arch::{memory, thread};

/// Tells `peer` that barrier `index` has been opened at `epoch`. A sync must come before the next handshake.
#[inline(always)]
pub unsafe fn send(comm: &abi::DevComm, index: u32, [hash, epoch]: [u32; 2], peer: u32) {
    // SAFETY: the inbox is in the peer's call check.
    unsafe { memory::store_word(inbox(comm, 1 + index, peer, comm.resources.lsa_rank), signed(hash, epoch)) }
}

/// Waits for the same handshake from `peer`, or reports why it does not come. It sets `was_long` if the wait lasted.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn receive(
    comm: &abi::DevComm,
    index: u32,
    [hash, epoch]: [u32; 2],
    peer: u32,
    was_long: &Cell<bool>,
) -> bool {
    let (mut deadline, inbox) = (Deadline::default(), inbox(comm, 1 + index, comm.resources.lsa_rank, peer));
    // SAFETY: the inbox is in this rank's call check.
    unsafe {
        // A peer may have sent it and then given up.
        while failure_flag(comm, peer) | (memory::load_word(inbox) ^ signed(hash, epoch)) != 0 {
            thread::keep_rolled();
            if deadline.is_time_to_look() && deadline.look(comm, peer, true) {
                give_up(comm, index, peer);
                return false;
            }
        }
    }
    was_long.set(was_long.get() | deadline.is_long());
    true
}
