//! The calls that end a communicator, or ask whether it has failed.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use crate::comm::Comm;
use crate::comm::tear_down::{await_calls, await_calls_briefly};
use crate::exports::group::{self, Sequel};
use crate::lock::lock;
use crate::nccl::abi::{Handle, IN_PROGRESS, SUCCESS, Status, export, is_error};
use crate::nccl::real::{self, real};
use crate::status::{CREATING, last_error, report};

export! {
    fn ncclCommGetAsyncError(comm: Handle, state: *mut Status) -> Status = async_error(comm, state);
    fn ncclGetLastError(comm: Handle) -> *const c_char = last_error(comm);
    fn ncclCommDestroy(comm: Handle) -> Status = destroy(comm);
    fn ncclCommAbort(comm: Handle) -> Status = abort(comm);

    fn ncclCommRevoke(comm: Handle, flags: c_int) -> Status = {
        Comm::find(comm).iter().for_each(|comm| comm.stop());
        real!(ncclCommRevoke(comm, flags))
    };

    fn ncclCommFinalize(comm: Handle) -> Status =
        group::follow_with(Comm::find(comm).map(Sequel::Flush), real!(ncclCommFinalize(comm)));
}

unsafe fn async_error(handle: Handle, state: *mut Status) -> Status {
    let comm = (!real::is_caller() && !state.is_null()).then(|| Comm::find(handle)).flatten();
    // SAFETY: see the crate's contract.
    unsafe {
        if let Some(comm) = comm.as_ref().filter(|comm| comm.is_busy()) {
            let nccls = comm.unless_ended(|handle| real::state(handle));
            state.write(nccls.filter(|&nccls| is_error(nccls)).unwrap_or(IN_PROGRESS));
            return SUCCESS;
        }
        let status = real!(ncclCommGetAsyncError(handle, state));
        if let Some(comm) = comm.filter(|comm| status == SUCCESS && *state == SUCCESS && !comm.is_stopped()) {
            drop(comm.settled_windows());
            state.write(match comm.rank() {
                Some(rank) => report("a collective has failed", rank.comm.check()),
                None => report(CREATING, comm.check_set_up()),
            });
        }
        status
    }
}

/// Our kernels may be using its windows, so they end first.
unsafe fn destroy(handle: Handle) -> Status {
    let comm = Comm::find(handle);
    let ours = report("ncclCommDestroy", comm.as_ref().map_or(Ok(()), await_calls));
    // SAFETY: see the crate's contract.
    let status = end(comm, || unsafe { real!(ncclCommDestroy(handle)) });
    if ours == SUCCESS { status } else { ours }
}

unsafe fn abort(handle: Handle) -> Status {
    let comm = Comm::find(handle).inspect(|comm| comm.stop());
    comm.iter().filter(|comm| !lock(&comm.windows).added.is_empty()).for_each(await_calls_briefly);
    // SAFETY: see the crate's contract.
    end(comm, || unsafe { real!(ncclCommAbort(handle)) })
}

fn end(comm: Option<Arc<Comm>>, call: impl FnOnce() -> Status) -> Status {
    comm.iter().for_each(|comm| comm.end());
    let status = call();
    group::follow_with(comm.map(Sequel::TearDown), status)
}
