//! Each operation as NCCL's own call.

use std::ffi::c_int;

use super::ReduceOp;
use super::call::{Collective, Kind, Transfer};
use super::operator::Reduction;
use crate::gpu::Stream;
use crate::nccl::{Comm, call, sys};
use crate::rank::Rank;
use crate::{Error, Result};

/// Refuses what NCCL would, before a step within the node has written anything.
pub(super) fn check(rank: &Rank, by: Reduction) -> Result<()> {
    if matches!(by.element.name, "e4m3" | "e5m2") && rank.as_gpu().is_some_and(|gpu| gpu.compute_capability() < (9, 0))
    {
        return Err(Error::Unsupported("NCCL reduces fp8 only from sm_90 on; use a wider type".to_owned()));
    }
    codes(by).map(drop)
}

/// NCCL's type, and its operator unless that has a scalar.
fn codes(Reduction { op, element, .. }: Reduction) -> Result<(c_int, c_int)> {
    let element = element.name;
    let missing = || {
        Error::Unsupported(format!(
            "NCCL cannot reduce {element}; use the LSA algorithm within one node, or a wider type"
        ))
    };
    let op = match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Average => 4,
    };
    Ok((sys::data_type(element).ok_or_else(missing)?, op))
}

/// # Safety
///
/// `handle` is one of `comm`'s. The transfer's buffers have its lengths, and live until the stream has done the work.
pub(super) unsafe fn enqueue(
    comm: &Comm,
    handle: sys::Comm,
    kind: Kind,
    transfer: &Transfer,
    stream: Stream<'_>,
) -> Result<()> {
    const SCALAR_ON_HOST: c_int = 1;
    let (stream, root) = (stream.handle(), transfer.root as c_int);
    let [send, recv] = [transfer.send, transfer.recv].map(|place| place.map_or(0, |place| place.address));
    let count = transfer.bytes as usize / transfer.reduction.map_or(1, |by| by.element.bytes);
    let (data, mut op) = transfer.reduction.map_or(Ok((sys::UINT8, 0)), codes)?;
    let scalar = transfer.reduction.and_then(|by| by.scalar);
    // SAFETY: the same contract. NCCL copies the scalar, and an operator may go once it is enqueued.
    unsafe {
        if let Some(bits) = &scalar {
            call!(on comm, ncclRedOpCreatePreMulSum(&raw mut op, bits, data, SCALAR_ON_HOST, handle))?;
        }
        let enqueued = match kind {
            Kind::Send => call!(on comm, ncclSend(send, count, data, root, handle, stream)),
            Kind::Recv => call!(on comm, ncclRecv(recv, count, data, root, handle, stream)),
            Kind::Collective(collective) => match collective {
                Collective::AllReduce => call!(on comm, ncclAllReduce(send, recv, count, data, op, handle, stream)),
                Collective::Broadcast => call!(on comm, ncclBroadcast(send, recv, count, data, root, handle, stream)),
                Collective::Reduce => call!(on comm, ncclReduce(send, recv, count, data, op, root, handle, stream)),
                Collective::AllGather => call!(on comm, ncclAllGather(send, recv, count, data, handle, stream)),
                Collective::ReduceScatter => {
                    call!(on comm, ncclReduceScatter(send, recv, count, data, op, handle, stream))
                }
                Collective::AllToAll => call!(on comm, ncclAlltoAll(send, recv, count, data, handle, stream)),
                Collective::Gather => call!(on comm, ncclGather(send, recv, count, data, root, handle, stream)),
                Collective::Scatter => call!(on comm, ncclScatter(send, recv, count, data, root, handle, stream)),
            },
        };
        enqueued.and(scalar.map_or(Ok(()), |_| call!(on comm, ncclRedOpDestroy(op, handle))))
    }
}
