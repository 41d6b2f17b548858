//! How a kernel keeps in step with its peers.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

/// The barrier, and the way that a call takes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Link {
    /// The state of the blocks' [`PhaseBarrier`]s.
    pub barrier: SymPtr<u8>,
    /// From a place in the inbox's first bank to the same in its second. Zero if the call works in the caller's windows.
    pub bank_bytes: u64,
    /// Not zero if a sender only arrives, and leaves the wait to [`symfuse_moe_await`].
    pub is_split: u64,
}

impl Link {
    /// Whether the call works in the caller's windows, where it must first meet its peers.
    #[inline(always)]
    pub(crate) fn is_direct(self) -> bool {
        self.bank_bytes == 0
    }

    /// `place`, in `bank`.
    #[inline(always)]
    pub(crate) fn in_bank<T>(self, bank: u32, place: SymPtr<T>) -> SymPtr<T> {
        place.cast::<u8>().add(u64::from(bank) * self.bank_bytes).cast()
    }

    /// The first half of a direct call's opening phase, after which the peers' earlier kernels have left their windows.
    #[inline(always)]
    pub(crate) fn begin_meeting(self, barrier: &mut PhaseBarrier) {
        if self.is_direct() {
            barrier.arrive_relaxed();
        }
    }

    #[inline(always)]
    pub(crate) fn end_meeting(self, barrier: &mut PhaseBarrier) -> Result<(), Timeout> {
        if self.is_direct() { barrier.wait() } else { Ok(()) }
    }

    /// Begins a kernel that only reads the inbox, and tells from which bank.
    #[inline(always)]
    pub(crate) unsafe fn filled_bank(self, comm: &DevComm) -> Result<u32, Timeout> {
        // SAFETY: see the crate's contract.
        unsafe { Ok(PhaseBarrier::open(comm, self.barrier)?.last_bank()) }
    }

    /// Publishes what the block has sent.
    #[inline(always)]
    pub(crate) fn end_sending(self, mut barrier: PhaseBarrier) -> Result<(), Timeout> {
        barrier.arrive();
        if self.is_split == 0 { barrier.wait_relaxed() } else { Ok(()) }
    }
}

kernel! {
    /// Waits for what the peers have sent in a split call.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_await(comm: DevComm, link: Link) -> Result<(), Timeout> {
        use_all_registers();
        // SAFETY: see the crate's contract.
        unsafe {
            PhaseBarrier::resume(&comm, link.barrier).map(drop)
        }
    }
}
