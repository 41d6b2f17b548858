//! How a kernel that has failed ends, so that nobody takes its output for a result.

use core::mem::offset_of;

use crate::abi::{self, ABORTED, FATAL, FaultRecord, REJECTION_BYTES, Status, WATCHED};
use crate::arch::{memory, thread, trace, unrolled};
use crate::coop::{Block, Coop};
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::comm::DevComm;
use crate::sync::call_check;

/// How long a fatal fault waits for the host to tell its cause.
const REPORT_NS: u64 = 5_000_000_000;

/// Sets every bit of `count` elements, which is a NaN in every float type. A kernel whose wait has
/// failed does that to its output, so that old contents cannot pass for a result.
///
/// The group's threads share the work, and do not wait for each other.
///
/// # Safety
///
/// `output` is valid for `count` elements on this rank, and no peer takes it for an input any more.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
#[track_caller]
pub unsafe fn poison<T: bytemuck::Pod>(coop: impl Coop, output: *mut T, count: u64) {
    let _line = trace::line();
    let (start, end) = (output as u64, output as u64 + count * size_of::<T>() as u64);
    let mut word = start / 8 * 8 + 8 * u64::from(coop.thread_rank());
    // SAFETY: every store is aligned, and inside the caller's range.
    unsafe {
        while word < end {
            thread::keep_rolled();
            if start <= word && word + 8 <= end {
                memory::store_bits(word, 8, u64::MAX);
            } else {
                let mut byte = word.max(start);
                while byte < end.min(word + 8) {
                    thread::keep_rolled();
                    memory::store_bits(byte, 1, u64::MAX);
                    byte = thread::opaque(byte + 1);
                }
            }
            word += 8 * u64::from(coop.size());
        }
    }
}

/// Ends a thread whose kernel has failed. Other blocks may have ended well, so each poisons the whole output.
///
/// # Safety
///
/// `comm` is live, and so is its output.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub unsafe fn conclude(comm: &abi::DevComm) {
    // Only the host's own calls have a call check, an output or a fatal end.
    if !call_check::is_signed(comm) {
        return;
    }
    let abi::Output { keeps_own_part, address, bytes } = comm.signature.output;
    let (mut part, parts) = (0, if keeps_own_part == 0 { 1 } else { comm.size });
    // SAFETY: the same contract. The peers hear of the failure before an in-place input changes.
    unsafe {
        call_check::set_failure_flags(comm);
        while part < parts {
            thread::keep_rolled();
            if keeps_own_part == 0 || part != comm.rank {
                poison(Block::this(), (address + u64::from(part) * bytes) as *mut u8, bytes);
            }
            part += 1;
        }
        if fault::flags(comm.fault_sink) & FATAL != 0 && Block::this().thread_rank() == 0 {
            raise_alarm(comm.fault_sink);
        }
    }
}

/// A trap fails the program's next synchronise, after which it may exit. So the cause is told first.
#[inline(always)]
unsafe fn raise_alarm(sink: u64) {
    let start = thread::now_ns();
    // SAFETY: the sink is live, and a fatal one has a status.
    unsafe {
        while fault::recorded_kind(sink) != ABORTED {
            thread::keep_rolled();
            let is_reported =
                memory::load_flag::<false>(fault::record_of(sink) + offset_of!(Status, is_reported) as u64);
            if is_reported != 0 || thread::now_ns().saturating_sub(start) > REPORT_NS {
                thread::trap();
            }
            thread::relax();
        }
    }
}

impl DevComm {
    /// Fails the rank for bad data that only a kernel can see, such as an index in device memory.
    ///
    /// The host's error has the first 256 bytes of `message`, with up to eight `values` in place of each `{}`. It is
    /// formatted there, so a kernel pays only for the test. If several threads make the call, the first one's counts.
    ///
    /// ```
    /// # use symfuse_kernels::*;
    /// unsafe fn check(comm: &DevComm, id: i32, limit: i32) -> Result<(), Timeout> {
    ///     if id < limit { Ok(()) } else { Err(unsafe { comm.reject("id {} is not below {}", [id.into(), limit.into()]) }) }
    /// }
    /// ```
    ///
    /// # Safety
    ///
    /// This is the launch's communicator.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn reject<const N: usize>(&self, message: &'static str, values: [i64; N]) -> Timeout {
        const { assert!(N <= 2 * abi::SIGNATURE_WORDS, "a rejection has up to eight values") };
        core::hint::cold_path();
        let (sink, details) = (self.0.fault_sink, [0, 1].map(|index| values.get(index).map_or(0, |&it| it as u64)));
        // SAFETY: the sink is live, and the record of a watched one starts a status.
        unsafe {
            fault::record(
                sink,
                FaultKind::Rejected as u32,
                details,
                #[inline(always)]
                |record| {
                    unrolled!(index < N => {
                        let at = offset_of!(FaultRecord, signatures) + 8 * index;
                        memory::store_bits(record + at as u64, 8, values[index] as u64);
                    });
                    let room = if fault::flags(sink) & WATCHED == 0 { 0 } else { REJECTION_BYTES };
                    for (index, byte) in message.bytes().take(room).enumerate() {
                        thread::keep_rolled();
                        memory::store_bits(record + (offset_of!(Status, rejection) + index) as u64, 1, byte.into());
                    }
                },
            );
        }
        Timeout
    }

    /// Runs `work`, and then fails if an earlier launch of the same call has.
    ///
    /// A kernel that waits for no peer would not notice that, and as a call's last launch would overwrite
    /// the poison in its output. In a launch that names no output, it only runs `work`.
    ///
    /// # Errors
    ///
    /// [`Timeout`], once the whole block has done its work.
    ///
    /// # Safety
    ///
    /// This is the launch's communicator. The whole block makes the call, after any
    /// [`await_earlier_kernels`](crate::await_earlier_kernels), and nothing else in the kernel can fail.
    #[inline(always)]
    pub unsafe fn inheriting_failure(&self, work: impl FnOnce()) -> Result<(), Timeout> {
        let has_output = self.0.signature.output.bytes != 0;
        // SAFETY: the communicator is live.
        let failures = if has_output { unsafe { fault::failures(self.0.fault_sink) } } else { 0 };
        work();
        if failures == 0 {
            return Ok(());
        }
        // SAFETY: earlier kernels counted the failures, so all threads have the same. No store may follow the poison.
        unsafe { Block::this().sync() };
        Err(Timeout)
    }
}
