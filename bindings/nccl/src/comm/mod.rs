//! What symfuse adds to each of the program's communicators.

pub mod family;
pub mod outcome;
pub mod set_up;
pub mod tear_down;
pub mod windows;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use outcome::Outcome;
use symfuse_collectives::Collectives;
use symfuse_host::Communicator;
use windows::Windows;

use crate::lock::lock;
use crate::nccl::abi::{Configured, Handle};

static COMMS: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());

pub struct Rank {
    pub collectives: Collectives,
    pub comm: Communicator,
}

#[derive(Default)]
pub struct Comm {
    /// NCCL writes these two, perhaps after its call has returned. The second is that of our own communicator.
    pub handle: AtomicUsize,
    pub twin: AtomicUsize,
    /// These two are its [family](crate::comm::family::Family)'s.
    pub lineage: u64,
    is_given_up: Arc<AtomicBool>,
    pub config: Configured,
    pub splits: AtomicU32,
    pub outcome: OnceLock<Outcome>,
    /// Whether its set-up goes on in the background.
    pub is_in_background: AtomicBool,
    /// Whether a finalize waits there for our kernels.
    pub is_flushing: AtomicBool,
    /// Those that are being made from it in the background.
    pub children: Mutex<Vec<Arc<Comm>>>,
    /// Whether the program has ended its collectives, by a revoke or a shrink that aborts.
    is_stopped: AtomicBool,
    /// Whether NCCL may free it. A set-up thread holds this during each of its calls.
    is_ended: Mutex<bool>,
    pub windows: Mutex<Windows>,
    /// The bits of each pre-multiplied sum's scalar, if the host has them.
    pub scalars: Mutex<BTreeMap<c_int, u64>>,
}

impl Comm {
    pub fn new(lineage: u64, is_given_up: Arc<AtomicBool>, config: Configured) -> Arc<Self> {
        Arc::new(Self { lineage, is_given_up, config, ..Self::default() })
    }

    pub fn find(handle: Handle) -> Option<Arc<Self>> {
        COMMS.read().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned()
    }

    pub fn register(self: &Arc<Self>) {
        // One that the program has destroyed behind our back is leaked, as its drop would wait for the GPU.
        mem::forget(COMMS.write().unwrap_or_else(PoisonError::into_inner).insert(self.handle(), self.clone()));
    }

    /// From now on only its holders know of it, and nobody uses its handle.
    pub fn end(&self) {
        *lock(&self.is_ended) = true;
        COMMS.write().unwrap_or_else(PoisonError::into_inner).remove(&self.handle());
    }

    /// Zero until NCCL has written it.
    pub fn handle(&self) -> Handle {
        self.handle.load(Ordering::Acquire)
    }

    /// `None` if the program has ended it.
    pub fn unless_ended<R>(&self, call: impl FnOnce(Handle) -> R) -> Option<R> {
        let is_ended = lock(&self.is_ended);
        (!*is_ended).then(|| call(self.handle()))
    }

    /// Whether our part of a non-blocking call has yet to end.
    pub fn is_busy(&self) -> bool {
        let is_setting_up = self.is_in_background.load(Ordering::Acquire) && self.outcome.get().is_none();
        is_setting_up || self.is_flushing.load(Ordering::Acquire) || !lock(&self.children).is_empty()
    }

    pub fn ranks(&self) -> Option<u32> {
        self.outcome.get()?.ranks
    }

    pub fn check_set_up(&self) -> symfuse_host::Result<()> {
        self.outcome.get().and_then(|outcome| outcome.failure.clone()).map_or(Ok(()), Err)
    }

    /// `None` until its set-up has ended, and if it is left to NCCL.
    pub fn rank(&self) -> Option<&Rank> {
        self.outcome.get()?.rank.as_ref().ok()
    }

    /// Ends our kernels' waits, and any set-up of it or of its children.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Release);
        match self.outcome.get() {
            Some(Outcome { rank: Ok(rank), .. }) => rank.comm.abort(),
            Some(_) => {}
            None => self.is_given_up.store(true, Ordering::Relaxed),
        }
        lock(&self.children).iter().for_each(|child| child.stop());
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Ordering::Acquire)
    }
}
