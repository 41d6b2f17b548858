//! How a kernel tells the host what went wrong, without killing the CUDA context.
//!
//! The contract of every unsafe call: `sink` is the address of a live [`FaultSink`].

use core::fmt;
use core::mem::offset_of;

use crate::abi::{FaultRecord, FaultSink};
use crate::arch::{block_number, memory, thread};

macro_rules! fault_kinds {
    (|$a:ident, $b:ident| $($(#[$doc:meta])* $name:ident = $code:literal: $message:literal,)*) => {
        /// What went wrong in a kernel.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[repr(u32)]
        pub enum FaultKind {
            $($(#[$doc])* $name = $code,)*
        }

        impl FaultRecord {
            /// The fault, if there has been one.
            pub fn decode(self) -> Option<Fault> {
                let kind = match self.kind {
                    $($code => FaultKind::$name,)*
                    _ => return None,
                };
                Some(Fault { kind, block: self.block, details: self.details })
            }
        }

        impl fmt::Display for Fault {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let [$a, $b] = self.details;
                write!(f, "block {}: ", self.block)?;
                match self.kind {
                    $(FaultKind::$name => write!(f, $message),)*
                }
            }
        }
    };
}

fault_kinds! { |a, b|
    /// A peer did not reach a barrier, or send to a mailbox, in time.
    Timeout = 1: "rank {a} did not reach barrier or mailbox {b} in time; check that every rank makes the same launches, or raise the timeout",
    /// Not all peers reached a multimem barrier in time. Its counter cannot tell which.
    MultimemTimeout = 2: "{a} of the ranks did not reach multimem barrier {b} in time; check that every rank makes the same launches, or raise the timeout",
    /// A barrier index is not below the number of barriers.
    BarrierIndex = 3: "barrier index {a} is not below the device communicator's {b} barriers; create it with more",
    /// A range runs past the end of its window.
    OutOfWindow = 4: "a range ends at byte {a} of a window of {b} bytes; lower the offset or the count",
    /// A pointer is not aligned for its element or its access.
    Misaligned = 5: "address {a:#x} is not a multiple of {b} bytes; offsets and strides must be whole elements",
    /// A destination overlaps a source or another destination without being the same range.
    Overlap = 6: "the ranges at {a:#x} and {b:#x} overlap in part; make them the same range or disjoint",
    /// There is no source or no destination.
    EmptyOperand = 7: "there are {a} sources and {b} destinations; each side needs at least one",
    /// A count is negative, or its bytes do not fit in 64 bits.
    BadCount = 8: "the count is negative or too large for any buffer",
    /// A team has a member that this rank cannot load from, or does not have this rank in it.
    BadTeam = 9: "a team of {a} does not hold this rank or reaches outside the {b} ranks of the LSA team; derive it from `lsa_team()`",
    /// A store through a raw multicast pointer starts or ends inside a 4-byte word.
    MulticastEdge = 10: "{b} bytes at raw multicast address {a:#x} are not whole 4-byte words; use `SymPtr::multimem`, or the `experimental` feature",
    /// A multimem barrier was opened without a multicast group.
    NoMultimem = 11: "the device communicator has no multicast group; create it with `multimem(true)`",
    /// The emulated switch was given an ordinary address.
    NotMulticast = 12: "{a:#x} is not a multicast address; take it from `SymPtr::multimem`",
    /// The CPU back end saw an access outside every buffer.
    BadAddress = 13: "{b} bytes at {a:#x} are outside every buffer of this rank and its peers; check the offset, the count and the peer",
    /// A thread made a [`WarpSpan`](crate::WarpSpan) that it is not in.
    NotInSpan = 14: "warp {a} is not in the span that starts at warp {b}; only its own warps may use a span",
    /// A [`WarpSpan`](crate::WarpSpan)'s id is too large.
    SpanId = 15: "warp span id {a} is above {b}, the hardware's last",
    /// Device code panicked.
    Panic = 16: "the kernel panicked; run it on the CPU back end to see the message",
    /// A [`Mailbox`](crate::Mailbox) was opened where there is none.
    NoMailbox = 17: "the device communicator has no mailboxes; create it with `mailbox_threads(..)`",
    /// A side of an exchange does not have one pointer for each rank.
    PointerCount = 18: "an exchange got {a} pointers for {b} ranks; each side needs one per rank",
    /// A slot is not on the [`Board`](crate::Board).
    BoardSlot = 19: "slot {a} is not below the board's {b} slots; create the device communicator with more `board_slots(..)`",
    /// Nothing was posted to a slot of the [`Board`](crate::Board) in time.
    EmptySlot = 20: "nothing was posted to slot {a} of the board in time; check that some thread posts to every slot that is read",
    /// A peer that this rank needs has failed.
    PeerFailed = 21: "rank {a} has failed, and this rank needs it; see that rank's error",
    /// An index is not in its [`Slice`](crate::Slice).
    OutOfBounds = 22: "index {a} is out of bounds for a slice of {b} elements",
    /// A block took more [shared memory](crate::SharedMemory) than it has.
    SharedMemory = 23: "the kernel takes {a} bytes of shared memory and has {b}; raise `Grid::shared_bytes`",
    /// A [`Signal`](crate::Signal) did not reach its value in time.
    SignalTimeout = 24: "signal {a} still lacked {b} at the deadline; check that its senders run and add as much as is taken, or raise the timeout",
    /// Not all blocks of a rank reached a [`GridBarrier`](crate::GridBarrier) in time.
    GridTimeout = 25: "rank {a} did not bring all its blocks to the grid barrier in time; check that every block of every rank makes the same calls, or raise the timeout",
    /// A [`GridBarrier`](crate::GridBarrier) was used where there is none.
    NoGridBarrier = 26: "the device communicator has no grid barrier; create it with `grid_barrier(true)`",
    /// A [`DenseMailbox`](crate::DenseMailbox) was used by too large a team.
    TooManyRanks = 27: "{a} ranks are more than the {b} of a dense mailbox; use a `Mailbox`",
    /// A kernel has [rejected](crate::DevComm::reject) what it found in device memory.
    Rejected = 28: "the kernel rejected its input, with the values {a} and {b}",
    /// A [`PhaseBarrier`](crate::PhaseBarrier) was opened in a phase, or resumed outside one.
    PhaseOrder = 29: "phase {a} of barrier {b} is awaited twice or never; run one receiving kernel after each sending one, in graphs too",
    /// A block has fewer threads than its [`PhaseBarrier`](crate::PhaseBarrier) has peers.
    TooFewThreads = 30: "a block of {a} threads has a phase barrier with {b} peers; give it a thread for each",
}

/// The first thing that went wrong in a rank's kernels. Its text names the cause and the mend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    kind: FaultKind,
    block: u32,
    details: [u64; 2],
}

impl Fault {
    /// What went wrong.
    pub const fn kind(&self) -> FaultKind {
        self.kind
    }

    /// The rank that did not come, after a [`Timeout`](FaultKind::Timeout), a [`GridTimeout`](FaultKind::GridTimeout)
    /// or a [`PeerFailed`](FaultKind::PeerFailed).
    pub fn missing_rank(&self) -> Option<u32> {
        matches!(self.kind, FaultKind::Timeout | FaultKind::GridTimeout | FaultKind::PeerFailed)
            .then_some(self.details[0] as u32)
    }
}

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

/// Has this thread's misaligned or unmapped access end the launch with a fault. Reports that know no
/// better line name the caller's.
#[cfg(not(target_arch = "nvptx64"))]
#[track_caller]
pub fn report_violations() -> crate::arch::trace::Line {
    use crate::arch::simulated::{Violation, on_violation};

    extern "C-unwind" fn report(violation: Violation) {
        match violation {
            Violation::Misaligned { address, bytes } => raise(FaultKind::Misaligned, [address, bytes]),
            Violation::Unmapped { address, bytes } => raise(FaultKind::BadAddress, [address, bytes]),
        }
    }
    on_violation(report);
    crate::arch::trace::line()
}

#[cfg(all(target_arch = "nvptx64", symfuse_builder))]
#[panic_handler]
fn report_panic(_: &core::panic::PanicInfo<'_>) -> ! {
    raise(FaultKind::Panic, [0, 0]);
    thread::exit_after_panic()
}

/// Reports to the sink that the host gave this module.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn raise(kind: FaultKind, details: [u64; 2]) {
    // SAFETY: the host keeps the sink alive for as long as the module.
    unsafe { raise_to(thread::fault_sink(), kind, details) }
}

#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn raise_to(sink: u64, kind: FaultKind, details: [u64; 2]) {
    // SAFETY: the same contract.
    unsafe { record(sink, kind as u32, details, |_| {}) }
}

/// Fails the rank. If this is the first cause, `write_more` gets the address of its [`FaultRecord`].
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn record(sink: u64, kind: u32, [a, b]: [u64; 2], write_more: impl FnOnce(u64)) {
    // In the simulator, a thread that finds the rank failed may end the whole launch.
    let _turn = crate::arch::trace::keep_turn();
    // SAFETY: the sink is live and so is its record, which only the first thread to get here writes.
    unsafe {
        if !has_failed(sink) && memory::add_to_flag(sink + offset_of!(FaultSink, failed) as u64, 1) == 0 {
            if recorded_kind(sink) != 0 {
                return;
            }
            let record = record_of(sink);
            memory::store_bits(record + offset_of!(FaultRecord, block) as u64, 4, block_number().into());
            memory::store_bits(record + offset_of!(FaultRecord, details) as u64, 8, a);
            memory::store_bits(record + offset_of!(FaultRecord, details) as u64 + 8, 8, b);
            write_more(record);
            memory::release_fence();
            memory::store_flag(record + offset_of!(FaultRecord, kind) as u64, kind);
        }
    }
}

#[inline(always)]
pub unsafe fn record_of(sink: u64) -> u64 {
    // SAFETY: the sink is live.
    unsafe { memory::load_bits(sink + offset_of!(FaultSink, record) as u64, 8) }
}

#[inline(always)]
pub unsafe fn flags(sink: u64) -> u32 {
    // SAFETY: the sink is live.
    unsafe { memory::load_bits(sink + offset_of!(FaultSink, flags) as u64, 4) as u32 }
}

/// Zero until a cause is recorded. The host aborts by recording one, so this is a trip to its memory.
#[inline(always)]
pub unsafe fn recorded_kind(sink: u64) -> u32 {
    // SAFETY: the sink is live, and so is its record.
    unsafe { memory::load_flag::<false>(record_of(sink) + offset_of!(FaultRecord, kind) as u64) }
}

#[inline(always)]
pub unsafe fn has_failed(sink: u64) -> bool {
    // SAFETY: the sink is live.
    unsafe { failures(sink) != 0 }
}

/// The fence before a flag that publishes work. It tells whether the rank has failed, since work that a fault cut short
/// must not look finished. That load is used only after the fence, so that the two overlap.
#[inline(always)]
pub unsafe fn has_failed_at_fence(sink: u64) -> bool {
    // SAFETY: the sink is live.
    let failures = unsafe { failures(sink) };
    memory::release_fence();
    thread::zero_or_not(failures) != 0
}

/// Not zero if the rank has failed.
#[inline(always)]
pub unsafe fn failures(sink: u64) -> u32 {
    // SAFETY: the sink is live.
    unsafe { memory::load_flag::<false>(sink + offset_of!(FaultSink, failed) as u64) }
}
