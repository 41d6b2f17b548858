//! How long a thread polls for a peer.

use core::fmt;

use crate::arch::thread;
use crate::{abi, desk, fault};

/// The clock and the fault flag cost more than a poll, so they are read only this often.
const POLLS_PER_LOOK: u32 = if cfg!(target_arch = "nvptx64") { 256 } else { 8 };
/// An abort and the peers' calls are further away still. These are a few milliseconds.
const POLLS_PER_LONG_LOOK: u32 = 16 * POLLS_PER_LOOK;

/// A peer did not come in time, or this rank has been aborted or has failed in another way.
///
/// The host has been told the cause. The kernel should end without touching peers' memory. A late
/// peer may still write to this rank's windows, until its own kernel ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timeout;

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the kernel gave up waiting for a peer")
    }
}

impl core::error::Error for Timeout {}

/// The state of one wait.
#[derive(Default)]
pub struct Patience {
    polls: u32,
    /// Zero until the first look.
    deadline: u64,
}

impl Patience {
    /// Follows each poll that found nothing. Tells whether the time is up or this rank has failed.
    ///
    /// # Safety
    ///
    /// `comm` is live.
    #[inline(always)]
    pub unsafe fn runs_out(&mut self, comm: &abi::DevComm) -> bool {
        // SAFETY: the same contract.
        unsafe { self.ends::<false>(comm) }
    }

    /// The same for a first word from the peers, which may never come because they are in another call.
    ///
    /// # Safety
    ///
    /// `comm` is live.
    #[inline(always)]
    pub unsafe fn runs_out_or_ranks_differ(&mut self, comm: &abi::DevComm) -> bool {
        // SAFETY: the same contract.
        unsafe { self.ends::<true>(comm) }
    }

    #[inline(always)]
    unsafe fn ends<const COMPARES: bool>(&mut self, comm: &abi::DevComm) -> bool {
        thread::relax();
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(POLLS_PER_LOOK) && {
            let now = thread::now_ns();
            if self.deadline == 0 {
                self.deadline = now.saturating_add(comm.timeout_ns);
            }
            // SAFETY: the same contract.
            unsafe {
                now >= self.deadline
                    || fault::has_failed(comm.fault_sink)
                    || self.polls.is_multiple_of(POLLS_PER_LONG_LOOK)
                        && (fault::has_record(comm.fault_sink) || COMPARES && desk::dissenter(comm) != desk::NOBODY)
            }
        }
    }
}
