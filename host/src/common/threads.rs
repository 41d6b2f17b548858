//! Locks and threads.

use std::panic;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::common::wait::{BETWEEN_LOOKS, CLOSING, Wait};
use crate::{Error, Result};

/// Locks a mutex whose data no panic can leave half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` for all items at once, each on a thread, as ranks need whose calls wait for each other.
///
/// # Errors
///
/// An item's error; one that names its own cause is preferred to one that blames a peer.
pub fn on_threads<I: Send, R: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))).collect()
    });
    match results.iter().filter_map(|result| result.as_ref().err()).min_by_key(|error| error.blames_a_peer()) {
        Some(error) => Err(error.clone()),
        None => results.into_iter().collect(),
    }
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
    thread.map_err(|error| Error::Unsupported(format!("cannot start a thread; use fewer ranks: {error}")))
}

/// Holds up the process's exit for a few seconds. That unloads CUDA, and would crash a thread that is ending NCCL.
pub(crate) struct Unfinished(());

static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

impl Unfinished {
    pub fn new() -> Self {
        extern "C" fn linger() {
            let start = Instant::now();
            while UNFINISHED.load(Ordering::Acquire) > 0 && start.elapsed() < CLOSING {
                thread::sleep(BETWEEN_LOOKS);
            }
        }
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler uses only a static. It runs before CUDA's and NCCL's, which are older.
        REGISTERED.call_once(|| _ = unsafe { libc::atexit(linger) });
        UNFINISHED.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        UNFINISHED.fetch_sub(1, Ordering::Release);
    }
}

/// For `work` that may wait for ever for what is `awaited`. At the timeout its thread goes on alone, and there is no result.
pub(crate) fn within<R: Send + 'static>(
    timeout: Duration,
    call: &'static str,
    awaited: &str,
    work: impl FnOnce() -> Result<R> + Send + 'static,
) -> Option<Result<R>> {
    let ((sender, outcome), mut wait) = (mpsc::channel(), Wait::new(timeout));
    let thread = match spawn("symfuse set-up", move || drop(sender.send(work()))) {
        Ok(thread) => thread,
        Err(error) => return Some(Err(error)),
    };
    loop {
        match outcome.recv_timeout(BETWEEN_LOOKS) {
            Err(mpsc::RecvTimeoutError::Timeout) if !wait.is_over(format_args!("`{call}`"), awaited) => {}
            outcome => return outcome.ok().inspect(|_| drop(thread.join())),
        }
    }
}

/// The same for a `call` that all ranks make.
pub(crate) fn with_all_ranks<R: Send + 'static>(
    timeout: Duration,
    call: &'static str,
    work: impl FnOnce() -> Result<R> + Send + 'static,
) -> Result<R> {
    within(timeout, call, "the other ranks", work).unwrap_or(Err(Error::RanksLate { call, waited: timeout }))
}
