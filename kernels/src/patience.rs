//! How long a thread polls for a peer.

use core::fmt;

use crate::arch::thread;
use crate::{abi, fault};

/// The clock and the fault flag cost more than a poll, so they are read only this often.
const POLLS_PER_LOOK: u32 = if cfg!(target_arch = "nvptx64") { 256 } else { 8 };

/// A peer did not come in time, or this rank has failed in another way.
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
        thread::relax();
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(POLLS_PER_LOOK) && {
            let now = thread::now_ns();
            if self.deadline == 0 {
                self.deadline = now.saturating_add(comm.timeout_ns);
            }
            // SAFETY: the same contract.
            now >= self.deadline || unsafe { fault::has_failed(comm.fault_sink) }
        }
    }
}
