//! How long a thread polls for a peer.
//!
//! The contract of every call: `comm` is live.

use core::mem::offset_of;

use crate::abi::{self, Status, WATCHED};
use crate::arch::{memory, thread};
use crate::fault;
use crate::sync::call_check::{self, NOBODY};

/// The clock and the fault flag cost more than a poll, so they are read only this often. The simulator has
/// a thread poll again only after a change, or a long while.
const POLLS_PER_LOOK: u32 = if cfg!(target_arch = "nvptx64") { 256 } else { 1 };
/// An abort and the peers' calls are further away still. These are a few milliseconds.
const POLLS_PER_LONG_LOOK: u32 = 16 * POLLS_PER_LOOK;

/// The state of one wait.
#[derive(Default)]
pub struct Deadline {
    polls: u32,
    /// Zero until the first look.
    start: u64,
}

impl Deadline {
    /// Follows each poll that found nothing from LSA rank `missing`, or from [`NOBODY`] in particular.
    /// Tells whether the time is up or this rank has failed.
    #[inline(always)]
    pub unsafe fn has_passed(&mut self, comm: &abi::DevComm, missing: u32) -> bool {
        // SAFETY: the same contract.
        self.is_time_to_look() && unsafe { self.look(comm, missing, false) }
    }

    /// The first half of [`has_passed`](Self::has_passed), for a caller that has to work out who is missing.
    #[inline(always)]
    pub fn is_time_to_look(&mut self) -> bool {
        thread::relax();
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(POLLS_PER_LOOK)
    }

    /// Whether the wait has lasted until a look.
    #[inline(always)]
    pub fn is_long(&self) -> bool {
        self.start != 0
    }

    /// The second half. A call's first word may never come because the peer is in another call.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn look(&mut self, comm: &abi::DevComm, missing: u32, is_first_word: bool) -> bool {
        let now = thread::now_ns();
        if self.start == 0 {
            self.start = now;
        }
        let waited = now.saturating_sub(self.start);
        // SAFETY: the same contract.
        unsafe {
            if waited >= comm.timeout_ns || fault::has_failed(comm.fault_sink) {
                return true;
            }
            if !self.polls.is_multiple_of(POLLS_PER_LONG_LOOK) {
                return false;
            }
            if fault::flags(comm.fault_sink) & WATCHED != 0 {
                let rank = if missing == NOBODY { NOBODY } else { comm.world_rank_of(missing) };
                let waiting = fault::record_of(comm.fault_sink) + offset_of!(Status, waiting) as u64;
                memory::store_word(waiting, waited >> abi::WAIT_UNIT_BITS << 32 | u64::from(rank));
            }
            fault::recorded_kind(comm.fault_sink) != 0 || is_first_word && call_check::will_never_come(comm, missing)
        }
    }
}

/// Polls until the count at `word`, which `sender` or [`NOBODY`] in particular raises, reaches `target`. Tells how much
/// it lacks at the deadline, or else zero.
#[inline(always)]
pub unsafe fn await_count<const ACQUIRE: bool>(comm: &abi::DevComm, word: u64, target: u32, sender: u32) -> u32 {
    let mut deadline = Deadline::default();
    loop {
        thread::keep_rolled();
        // SAFETY: the caller's word is valid.
        let seen = unsafe { memory::load_flag::<ACQUIRE>(word) };
        // Counts wrap, and a sender may be ahead.
        if seen.wrapping_sub(target) as i32 >= 0 {
            return 0;
        }
        // SAFETY: the same contract.
        if unsafe { deadline.has_passed(comm, sender) } {
            return target.wrapping_sub(seen);
        }
    }
}
