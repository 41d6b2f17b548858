//! Dispatch, combine and their halves.

use std::ffi::c_void;

use symfuse_host::cudarc::driver::sys::CUstream;
use symfuse_host::{Result, Stream};
use symfuse_moe::{self as moe, MoeCalls, Routes, Tokens};

use super::arguments::{self, MoeRoutes, MoeRows, MoeTokens, width_or_hidden};
use super::handle::Moe;
use crate::codes::{DataType, element, with_element};
use crate::status::{Status, report};
use crate::{group, handles};

/// Whether the peers pair a call of theirs with this one, and so must hear of its refusal.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Sends,
    OnlyReceives,
}

/// Runs the function `name`. The outer error of `call` is that of C's arguments, and the inner that of the call.
///
/// # Safety
///
/// `moe` and `stream` are as the header says.
unsafe fn run(
    name: &str,
    role: Role,
    moe: Moe,
    stream: CUstream,
    call: impl FnOnce(&moe::Moe, MoeCalls<'_>) -> Result<Result<()>>,
) -> Status {
    report(name, || {
        // SAFETY: the same contract.
        let (moe, stream) = unsafe { (handles::value(moe).inspect_err(group::spoil)?, Stream::from_raw(stream)) };
        let calls = moe.on_stream(Some(stream));
        let made = group::keep_out("a dispatch or a combine").and_then(|()| call(&moe, calls));
        made.map_err(|error| if role == Role::Sends { calls.refuse(error) } else { error })?
    })
}

/// The contract is the header's.
unsafe fn sent<'a>(
    tokens: *const MoeTokens,
    routes: *const MoeRoutes,
    moe: &moe::Moe,
) -> Result<(Tokens<'a>, Routes<'a>)> {
    // SAFETY: the same contract.
    unsafe {
        let (routes, count) = MoeRoutes::read(routes, moe)?;
        Ok((MoeTokens::read(tokens, count, moe)?, routes))
    }
}

/// Sends each token once to each rank that has one of its experts, and receives the peers'. Rows have the same type
/// and width on all ranks. The structs are read before it returns.
/// No call of a symfuseMoe_t may be in a group, and none needs one: they wait for no peer on the host.
/// A dispatch that fails on the GPU, as for an id that is out of range, sets every id, count and offset to -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeDispatch(
    tokens: *const MoeTokens,
    routes: *const MoeRoutes,
    received: *const MoeRows,
    moe: Moe,
    stream: CUstream,
) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        run("symfuseMoeDispatch", Role::Sends, moe, stream, |moe, calls| {
            let (tokens, routes) = sent(tokens, routes, moe)?;
            Ok(calls.dispatch(tokens, routes, MoeRows::read("received", received, moe)?.received(moe)?))
        })
    }
}

/// The first half of a dispatch. Its kernel waits for no peer, and its buffers are free once that has run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeSendTokens(
    tokens: *const MoeTokens,
    routes: *const MoeRoutes,
    moe: Moe,
    stream: CUstream,
) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        run("symfuseMoeSendTokens", Role::Sends, moe, stream, |moe, calls| {
            sent(tokens, routes, moe).map(|(tokens, routes)| calls.send_tokens(tokens, routes))
        })
    }
}

/// The second half. Any other work may come between the two, but no other call of `moe`. If it is refused, it can be
/// made again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeReceiveTokens(received: *const MoeRows, moe: Moe, stream: CUstream) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        run("symfuseMoeReceiveTokens", Role::OnlyReceives, moe, stream, |moe, calls| {
            Ok(calls.receive_tokens(MoeRows::read("received", received, moe)?.received(moe)?))
        })
    }
}

/// Gives `output` the sum of each token's results, in a row of their width and type. The ids of `routes` are the
/// dispatch's. By expert, each result is multiplied by its weight if there are any. The terms are added in float in the
/// order of the token's picks, and the sum is rounded once. A token with no route gets zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeCombine(
    results: *const MoeRows,
    routes: *const MoeRoutes,
    output: *mut c_void,
    moe: Moe,
    stream: CUstream,
) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        run("symfuseMoeCombine", Role::Sends, moe, stream, |moe, calls| {
            let (rows, (routes, tokens)) = (MoeRows::read("results", results, moe)?, MoeRoutes::read(routes, moe)?);
            let results = rows.results(moe)?;
            with_element!(element(rows.data_type)?, T => {
                Ok(calls.combine(results, routes, arguments::output::<T>(output.cast(), tokens, rows.width)))
            })
        })
    }
}

/// The first half of a combine, as symfuseMoeSendTokens is of a dispatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeSendResults(results: *const MoeRows, moe: Moe, stream: CUstream) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        run("symfuseMoeSendResults", Role::Sends, moe, stream, |moe, calls| {
            Ok(calls.send_results(MoeRows::read("results", results, moe)?.results(moe)?))
        })
    }
}

/// The second half. `width`, for which zero means `hidden`, and `dataType` are those of the results.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseMoeReceiveResults(
    routes: *const MoeRoutes,
    output: *mut c_void,
    width: usize,
    data_type: DataType,
    moe: Moe,
    stream: CUstream,
) -> Status {
    // SAFETY: the header's contract.
    unsafe {
        run("symfuseMoeReceiveResults", Role::OnlyReceives, moe, stream, |moe, calls| {
            let ((routes, tokens), width) = (MoeRoutes::read(routes, moe)?, width_or_hidden(width, moe));
            with_element!(element(data_type)?, T => {
                Ok(calls.receive_results(routes, arguments::output::<T>(output.cast(), tokens, width)))
            })
        })
    }
}
