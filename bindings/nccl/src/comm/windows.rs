//! The program's windows, as far as symfuse knows them.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::MutexGuard;

use crate::comm::{Comm, Rank};
use crate::lock::lock;
use crate::nccl::abi::IN_PROGRESS;
use crate::nccl::real;

/// A window that NCCL may still be registering.
pub struct Registration {
    pub addresses: Range<u64>,
    /// Where NCCL writes its handle.
    pub answer: usize,
}

#[derive(Default)]
pub struct Windows {
    pub pending: Vec<Registration>,
    /// The addresses of each handle.
    pub added: BTreeMap<u64, Range<u64>>,
}

impl Comm {
    /// Adds the windows whose registration has ended. One that symfuse cannot use stays a plain buffer to it.
    pub fn settled_windows(&self) -> MutexGuard<'_, Windows> {
        let mut windows = lock(&self.windows);
        // SAFETY: the program is in a call on it.
        if windows.pending.is_empty() || unsafe { real::state(self.handle()) } == IN_PROGRESS {
            return windows;
        }
        for Registration { addresses, answer } in mem::take(&mut windows.pending) {
            // SAFETY: the program keeps the variable until it learns that the registration has ended.
            let (window, bytes) = (unsafe { (answer as *const u64).read() }, addresses.end - addresses.start);
            // SAFETY: it is null, or a window of these ranks.
            let add =
                |rank: &Rank| window != 0 && unsafe { rank.comm.add_window(addresses.start, bytes, window) }.is_ok();
            if self.rank().is_some_and(add) {
                windows.added.insert(window, addresses);
            }
        }
        windows
    }

    pub fn remove_window(&self, window: u64) {
        if let (Some(_), Some(rank)) = (self.settled_windows().added.remove(&window), self.rank()) {
            let _ = rank.comm.remove_window(window);
        }
    }
}
