//! Waiting for our kernels, and freeing what they use. Both change the current context, so they have threads of their own.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use symfuse_host::Result;

use crate::comm::Comm;
use crate::nccl::abi::{SUCCESS, Status};
use crate::nccl::real;

/// Our kernels notice an abort within a second, unless they are queued behind one of NCCL's that is stuck.
const ABORTING: Duration = Duration::from_secs(2);
/// After an abort, other kernels may keep the GPU busy. Freeing then goes on in the background.
const FREEING: Duration = Duration::from_secs(10);

/// It fails if one of them has, for a cause that the program has not asked for.
pub fn await_calls(comm: &Arc<Comm>) -> Result<()> {
    let waited = synchronize(comm).recv().unwrap_or(Ok(()));
    if comm.is_stopped() { Ok(()) } else { waited }
}

pub fn await_calls_briefly(comm: &Arc<Comm>) {
    let _ = synchronize(comm).recv_timeout(ABORTING);
}

/// A finalize has ended once our kernels have too. Where NCCL's part goes on in the background, so does ours.
pub fn flush(comm: Arc<Comm>, status: Status) {
    // SAFETY: the program has just made a call on it.
    if status == SUCCESS && comm.unless_ended(|handle| unsafe { real::state(handle) }) == Some(SUCCESS) {
        return drop(await_calls(&comm));
    }
    comm.is_flushing.store(true, Ordering::Release);
    thread::spawn(move || {
        let _ = await_calls(&comm);
        comm.is_flushing.store(false, Ordering::Release);
    });
}

fn synchronize(comm: &Arc<Comm>) -> mpsc::Receiver<Result<()>> {
    let ((sender, outcome), comm) = (mpsc::channel(), comm.clone());
    if comm.rank().is_some() {
        thread::spawn(move || sender.send(comm.rank().map_or(Ok(()), |rank| rank.comm.synchronize())));
    }
    outcome
}

/// All at once, as each may wait for the others. One whose set-up has not ended is left to that thread.
pub fn tear_down_all(comms: Vec<Arc<Comm>>) {
    let ((running, ended), is_aborted) = (mpsc::channel::<()>(), comms.iter().any(|comm| comm.is_stopped()));
    for comm in comms.into_iter().filter(|comm| comm.rank().is_some()) {
        let running = running.clone();
        thread::spawn(move || {
            // Another thread may be asking after it, and must not be the one that frees it.
            while Arc::strong_count(&comm) > 1 {
                thread::sleep(Duration::from_millis(1));
            }
            drop((comm, running));
        });
    }
    drop(running);
    let _ = ended.recv_timeout(if is_aborted { FREEING } else { Duration::MAX });
}
