use std::ffi::{c_int, c_void};

use symfuse_collectives::Collective;
use symfuse_host::cudarc::driver::sys::CUstream;

use crate::codes::{DataType, RedOp};
use crate::comm::Comm;
use crate::group;
use crate::status::{Status, report};
use crate::submission::{Call, Submission};

impl Call {
    /// The contract is the header's, for the function `name`.
    unsafe fn run(self, name: &str, collective: Collective, comm: Comm, stream: CUstream) -> Status {
        // SAFETY: the same contract.
        report(name, || unsafe {
            group::submit(Submission::new(self, collective, comm, stream).inspect_err(group::spoil)?)
        })
    }
}

/// Reduces all ranks' `send` into every rank's `recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduce(
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    data_type: DataType,
    op: RedOp,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count, data_type, op: Some(op), root: 0 };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseAllReduce", Collective::AllReduce, comm, stream) }
}

/// Copies the root's `send` to every rank's `recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseBroadcast(
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    data_type: DataType,
    root: c_int,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count, data_type, op: None, root };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseBroadcast", Collective::Broadcast, comm, stream) }
}

/// Reduces all ranks' `send` into the root's `recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseReduce(
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    data_type: DataType,
    op: RedOp,
    root: c_int,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count, data_type, op: Some(op), root };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseReduce", Collective::Reduce, comm, stream) }
}

/// Copies all ranks' `send`, in rank order, to every rank's `recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllGather(
    send: *const c_void,
    recv: *mut c_void,
    send_count: usize,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count: send_count, data_type, op: None, root: 0 };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseAllGather", Collective::AllGather, comm, stream) }
}

/// Reduces all ranks' `send`, and gives each rank its part in `recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseReduceScatter(
    send: *const c_void,
    recv: *mut c_void,
    recv_count: usize,
    data_type: DataType,
    op: RedOp,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count: recv_count, data_type, op: Some(op), root: 0 };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseReduceScatter", Collective::ReduceScatter, comm, stream) }
}

/// Each rank sends `count` elements to each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAlltoAll(
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count, data_type, op: None, root: 0 };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseAlltoAll", Collective::AllToAll, comm, stream) }
}

/// Each rank sends `count` elements to the root.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseGather(
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    data_type: DataType,
    root: c_int,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count, data_type, op: None, root };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseGather", Collective::Gather, comm, stream) }
}

/// The root sends `count` elements to each rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseScatter(
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    data_type: DataType,
    root: c_int,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let call = Call { send, recv, count, data_type, op: None, root };
    // SAFETY: the header's contract.
    unsafe { call.run("symfuseScatter", Collective::Scatter, comm, stream) }
}
