use std::ffi::{c_int, c_void};

use symfuse_collectives::Collective;
use symfuse_host::cudarc::driver::sys::CUstream;

use crate::arguments::{Call, Norm, NormOutput};
use crate::codes::{DataType, RedOp};
use crate::comm::Comm;
use crate::status::Status;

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

/// Sums all ranks' `input`, adds that to `residual`, and stores each token's RMSNorm to `output`, within one node.
/// `weight` has `hidden` elements, up to 32,768, and the others that many for each token. None may overlap another
/// that is written. The type is symfuseFloat16 or symfuseBfloat16. Only `input` gains from being in a window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduceRmsNorm(
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    output: *mut c_void,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let norm = Norm { input, residual, weight, output, tokens, hidden, epsilon, data_type };
    // SAFETY: the header's contract.
    unsafe { norm.run("symfuseAllReduceRmsNorm", NormOutput::Unquantised, comm, stream) }
}

/// The same, with an e4m3 `output` in units of `scale`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduceRmsNormFp8(
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    output: *mut c_void,
    scale: f32,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let norm = Norm { input, residual, weight, output, tokens, hidden, epsilon, data_type };
    // SAFETY: the header's contract.
    unsafe { norm.run("symfuseAllReduceRmsNormFp8", NormOutput::Fp8 { scale }, comm, stream) }
}

/// The same, with each token in units of its own, which go to `scales`: its largest magnitude over 448.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduceRmsNormFp8PerToken(
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    output: *mut c_void,
    scales: *mut f32,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let norm = Norm { input, residual, weight, output, tokens, hidden, epsilon, data_type };
    // SAFETY: the header's contract.
    unsafe { norm.run("symfuseAllReduceRmsNormFp8PerToken", NormOutput::Fp8PerToken { scales }, comm, stream) }
}
