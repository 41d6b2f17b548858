//! Why a rank has failed and what it waits for, which its kernels and the host both write.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use symfuse_kernels::FaultKind;
use symfuse_kernels::abi::{self, FaultRecord, Status, WAIT_UNIT_BITS};

use crate::common::signature::Catalogue;
use crate::{Error, Report, Result};

/// One rank's. None of its methods makes a driver call.
pub(crate) struct Health {
    pub rank: u32,
    /// How long the rank waits for another.
    pub timeout: Duration,
    pub catalogue: Catalogue,
    status: *mut Status,
    _memory: Box<dyn Send + Sync>,
    /// The first cause that anybody has seen, which stays the answer.
    cause: OnceLock<Error>,
    /// The simulator's details of a kernel's fault.
    pub report: OnceLock<Arc<Report>>,
    /// Its part of a [`World::each`](crate::World::each) has failed, and it has nothing left to run.
    pub has_left: AtomicBool,
    /// Odd while the host is in a call to NCCL that may wait for other ranks.
    nccl_calls_on_host: AtomicU32,
}

// SAFETY: the status is accessed atomically, but for a record that is no longer written.
unsafe impl Send for Health {}
// SAFETY: as above.
unsafe impl Sync for Health {}

/// What a long wait on the rank's stream has last said of itself.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct LongWait {
    pub waited: Duration,
    pub rank: Option<u32>,
}

impl Health {
    /// # Safety
    ///
    /// `status` is aligned and zero, and lives as long as `memory`.
    pub unsafe fn new(rank: u32, timeout: Duration, status: *mut Status, memory: Box<dyn Send + Sync>) -> Self {
        let (catalogue, cause, report, has_left, nccl_calls_on_host) = Default::default();
        Self { rank, timeout, catalogue, status, _memory: memory, cause, report, has_left, nccl_calls_on_host }
    }

    pub fn in_ordinary_memory(rank: u32, timeout: Duration) -> Self {
        let mut memory = vec![0u64; size_of::<Status>() / 8];
        // SAFETY: a vector's elements stay where they are when it moves.
        unsafe { Self::new(rank, timeout, memory.as_mut_ptr().cast(), Box::new(memory)) }
    }

    /// That of its [`Status`], for kernels.
    pub fn address(&self) -> u64 {
        self.status as u64
    }

    fn flag(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: callers name a 32-bit field that is only accessed atomically.
        unsafe { AtomicU32::from_ptr(self.status.byte_add(offset).cast()) }
    }

    fn kind(&self) -> &AtomicU32 {
        self.flag(std::mem::offset_of!(Status, record.kind))
    }

    fn waiting(&self) -> &AtomicU64 {
        // SAFETY: the field is only accessed atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.status).waiting) }
    }

    /// Fails if the rank has.
    pub fn check(&self) -> Result<()> {
        if self.kind().load(Ordering::Acquire) == 0 {
            return Ok(());
        }
        // SAFETY: a kernel writes `kind` last, and nothing after it.
        let read = || self.explain(unsafe { ptr::read_volatile(&raw const (*self.status).record) });
        Err(self.cause.get_or_init(read).clone())
    }

    /// Whether it has failed for a cause that the program has not asked for.
    pub fn has_broken(&self) -> bool {
        !matches!(self.kind().load(Ordering::Acquire), 0 | abi::ABORTED)
    }

    fn explain(&self, record: FaultRecord) -> Error {
        let (rank, [first, second]) = (self.rank, record.details.map(|detail| detail as u32));
        match (record.decode(), record.kind) {
            (Some(fault), _) if fault.kind() == FaultKind::Rejected => {
                Error::Rejected { rank, message: self.rejection(record.signatures.as_flattened()) }
            }
            (Some(fault), _) => Error::Kernel { rank, fault, report: self.report.get().cloned() },
            (_, abi::MISMATCH) => self.catalogue.explain_mismatch([first, second], record.signatures),
            (_, abi::REFUSED) => Error::RanksDisagree(format!(
                "a call of rank {first} was refused and that of rank {second} was not, so their later calls do not \
                 pair up; see the error that rank {first} got"
            )),
            (_, abi::CORRUPTED) => Error::SomeRankFailed { rank },
            _ => Error::Unsupported(format!("a kernel failed on rank {rank}; its PTX is newer than this library")),
        }
    }

    fn rejection(&self, values: &[u64]) -> String {
        // SAFETY: a kernel writes the text before the record's `kind`.
        let text = unsafe { ptr::read_volatile(&raw const (*self.status).rejection) };
        let text = String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned();
        values.iter().fold(text, |text, &value| text.replacen("{}", &(value as i64).to_string(), 1))
    }

    /// Kernels that wait look here every few milliseconds. An earlier cause stays.
    pub fn fail(&self, cause: Error) {
        if self.check().is_ok() {
            let is_abort = matches!(self.cause.get_or_init(|| cause), Error::Aborted { .. });
            let kind = if is_abort { abi::ABORTED } else { abi::FAILED_ON_HOST };
            let _ = self.kind().compare_exchange(0, kind, Ordering::Release, Ordering::Relaxed);
        }
    }

    /// Fails as a kernel does that finds `peer` failed.
    pub fn fail_for(&self, peer: u32) {
        let (kind, details) = (FaultKind::PeerFailed as u32, [peer.into(), 0]);
        self.fail(self.explain(FaultRecord { kind, details, ..bytemuck::Zeroable::zeroed() }));
    }

    /// Lets a fatal fault go on to end the CUDA context.
    pub fn mark_reported(&self) {
        self.flag(std::mem::offset_of!(Status, is_reported)).store(1, Ordering::Release);
    }

    /// It changes for as long as the wait lasts, and then stays as it is.
    pub fn long_wait(&self) -> LongWait {
        let word = self.waiting().load(Ordering::Relaxed);
        let rank = Some(word as u32).filter(|&rank| rank != u32::MAX);
        LongWait { waited: Duration::from_nanos(word >> 32 << WAIT_UNIT_BITS), rank }
    }

    /// Says for the CPU back end's emulated NCCL what a kernel would.
    pub fn tell_long_wait(&self, waited: Duration, rank: u32) {
        self.waiting().store((waited.as_nanos() as u64) >> WAIT_UNIT_BITS << 32 | u64::from(rank), Ordering::Relaxed);
    }

    /// The numbers of the calls through NCCL that the stream and the host are in, or zero.
    pub fn nccl_calls(&self) -> [u32; 2] {
        let on_host = self.nccl_calls_on_host.load(Ordering::Relaxed);
        [self.flag(std::mem::offset_of!(Status, nccl_call)).load(Ordering::Relaxed), on_host * (on_host % 2)]
    }

    /// Has the watchdog see `call`. One thread at a time makes such a call.
    pub fn in_nccl<R>(&self, call: impl FnOnce() -> R) -> R {
        self.nccl_calls_on_host.fetch_add(1, Ordering::Relaxed);
        let result = call();
        self.nccl_calls_on_host.fetch_add(1, Ordering::Relaxed);
        result
    }
}
