//! Locks and threads.

use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{panic, thread};

use crate::{Error, Result};

/// Locks a mutex whose data no panic can leave half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` for all items at once. An error that names its own cause is preferred to one that blames a peer.
pub(crate) fn on_threads<I: Send, R: Send>(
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

/// For `call`s to NCCL that wait for ever for a missing rank: their thread is abandoned at the timeout.
pub(crate) fn within<R: Send + 'static>(
    timeout: Duration,
    call: &'static str,
    work: impl FnOnce() -> Result<R> + Send + 'static,
) -> Result<R> {
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || sender.send(work()).is_ok());
    outcome.recv_timeout(timeout).unwrap_or(Err(Error::RanksLate { call, waited: timeout }))
}
