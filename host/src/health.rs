//! The record of why a rank has failed, which its kernels and the host both write.

use std::sync::atomic::{AtomicU32, Ordering};

use symfuse_kernels::abi::{ABORTED, FaultRecord, MISMATCH};

use crate::signature::explain_mismatch;
use crate::{Error, Result};

/// A record in host memory, and its rank.
#[derive(Clone, Copy)]
pub(crate) struct Health<'a> {
    kind: &'a AtomicU32,
    record: *const FaultRecord,
    rank: u32,
}

impl Health<'_> {
    /// # Safety
    ///
    /// `record` is aligned, and outlives the result.
    pub unsafe fn at(record: *const FaultRecord, rank: u32) -> Self {
        // SAFETY: the same contract, and `kind` is only accessed atomically.
        Self { kind: unsafe { AtomicU32::from_ptr((&raw const (*record).kind).cast_mut()) }, record, rank }
    }

    /// It makes no driver call.
    pub fn check(self) -> Result<()> {
        let rank = self.rank;
        let record = match self.kind.load(Ordering::Acquire) {
            0 => return Ok(()),
            ABORTED => return Err(Error::Aborted { rank }),
            // SAFETY: a kernel writes `kind` last, and nothing after it.
            _ => unsafe { self.record.read_volatile() },
        };
        Err(match record.decode() {
            Some(fault) => Error::Kernel { rank, fault },
            None if record.kind == MISMATCH => explain_mismatch([rank, record.details[0] as u32], record.signatures),
            None => Error::Unsupported(format!("a kernel failed on rank {rank}; its PTX is newer than this library")),
        })
    }

    /// Kernels that wait look here every few milliseconds. An earlier cause stays.
    pub fn abort(self) {
        let _ = self.kind.compare_exchange(0, ABORTED, Ordering::Release, Ordering::Relaxed);
    }
}
