//! A rank's NCCL communicator, which another thread may have to stop.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;

use crate::common::threads::{Unfinished, lock, spawn};
use crate::common::wait::GRACE;
use crate::nccl::comm::{Comm, Handles};
use crate::nccl::library::Nccl;
use crate::{Error, Result};

pub(super) struct Connection {
    pub nccl: &'static Nccl,
    context: Arc<CudaContext>,
    comm: Mutex<Comm>,
    /// The communicator's that run NCCL's kernels, until they are ended. A thread that waits in NCCL does not hold this.
    with_kernels: Mutex<Handles>,
    /// Why it takes no more calls.
    pub ended: Arc<OnceLock<Error>>,
    is_abandoned: Arc<AtomicBool>,
    /// If so, only the program's own abort ends NCCL's kernels.
    pub shares_abort_flag: bool,
    /// Whether NCCL's kernels may be in a graph.
    pub is_captured: AtomicBool,
    pub is_revoked: AtomicBool,
}

/// How the ranks of one process leave NCCL.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Closing {
    Destroy,
    /// After a failure, as the other ranks may never come.
    Abort,
    /// One rank's revoke returns once its peers have hung up. Their aborts would do that only after its own.
    RevokeAndAbort,
}

impl Connection {
    pub fn new(comm: Comm, context: Arc<CudaContext>, shares_abort_flag: bool) -> Arc<Self> {
        Arc::new(Self {
            nccl: comm.nccl,
            context,
            with_kernels: Mutex::new(comm.with_kernels()),
            ended: comm.loan.as_ref().map(|loan| loan.given_up.clone()).unwrap_or_default(),
            is_abandoned: comm.loan.as_ref().map(|loan| loan.is_abandoned.clone()).unwrap_or_default(),
            shares_abort_flag,
            comm: Mutex::new(comm),
            is_captured: AtomicBool::new(false),
            is_revoked: AtomicBool::new(false),
        })
    }

    /// Makes NCCL calls with the right context current, one thread at a time.
    pub fn with<R>(&self, calls: impl FnOnce(&Comm) -> Result<R>) -> Result<R> {
        calls(&*self.enter()?)
    }

    /// The same for calls that give it more handles.
    pub fn extend(&self, calls: impl FnOnce(&mut Comm) -> Result<()>) -> Result<()> {
        let mut comm = self.enter()?;
        let outcome = calls(&mut comm);
        *lock(&self.with_kernels) = comm.with_kernels();
        outcome
    }

    fn enter(&self) -> Result<MutexGuard<'_, Comm>> {
        let check = || self.ended.get().cloned().map_or(Ok(()), Err);
        // A thread that was given up on holds the lock for ever, and a stop may come while this one waits for it.
        check()?;
        let comm = lock(&self.comm);
        check()?;
        self.context.bind_to_thread()?;
        Ok(comm)
    }

    /// Leaves it to the set-up thread that is stuck in it.
    pub fn abandon(&self, cause: &Error) {
        self.is_abandoned.store(true, Ordering::Relaxed);
        self.ended.get_or_init(|| cause.clone());
    }

    /// Ends NCCL's kernels, and its wait to connect the ranks. It returns at once.
    pub fn stop(self: &Arc<Self>, cause: Error) {
        if self.ended.set(cause).is_ok() && !self.shares_abort_flag {
            let (own, unfinished) = (self.clone(), Unfinished::new());
            let _ = spawn("symfuse stop", move || drop((own.end_kernels(), own, unfinished)));
        }
    }

    /// An abort frees the communicator: under a thread that is in it, and with windows that queued
    /// kernels of ours still use. A revoke frees what a graph's next replay needs.
    fn end_kernels(&self) -> Result<()> {
        self.context.bind_to_thread()?;
        let start = Instant::now();
        let can_abort = loop {
            match self.comm.try_lock() {
                Ok(comm) => break comm.spans_nodes() || self.is_captured.load(Ordering::Relaxed),
                Err(_) if start.elapsed() > GRACE => break false,
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        };
        if !can_abort {
            return self.revoke();
        }
        let taken = mem::replace(&mut *lock(&self.with_kernels), Handles::NONE);
        // SAFETY: no thread is in a call, and `ended` keeps later ones out.
        unsafe { taken.abort(self.nccl) }
    }

    fn revoke(&self) -> Result<()> {
        let handles = lock(&self.with_kernels);
        // SAFETY: whoever ends them takes them out first.
        if self.is_revoked.swap(true, Ordering::Relaxed) { Ok(()) } else { unsafe { handles.revoke(self.nccl) } }
    }

    /// Whether [`close`](Self::close) has anything to end.
    pub fn has_own_handles(&self) -> bool {
        let comm = lock(&self.comm);
        comm.spans_nodes() || !comm.with_kernels().is_empty()
    }

    /// # Safety
    ///
    /// Nothing uses it from now on.
    pub unsafe fn close(&self, closing: Closing) -> Result<()> {
        // Otherwise NCCL would make a context on GPU 0. One that a fault has ended can still be bound.
        self.context.bind_to_thread()?;
        if closing == Closing::RevokeAndAbort {
            let _ = self.revoke();
        }
        let with_windows = lock(&self.comm).with_windows_only();
        let handles = with_windows.and(mem::replace(&mut *lock(&self.with_kernels), Handles::NONE));
        // SAFETY: the same contract.
        unsafe { if closing == Closing::Destroy { handles.destroy(self.nccl) } else { handles.abort(self.nccl) } }
    }
}
