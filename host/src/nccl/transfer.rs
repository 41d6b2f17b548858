//! Work for NCCL's own kernels.

use std::ffi::c_int;

use cudarc::driver::sys::CUstream;
use symfuse_kernels::{ElementType, ReduceOp};

use super::comm::Comm;
use super::library::call;
use super::{codes, sys};
use crate::{Error, Result};

/// An operator, and the element that it works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    /// The operator.
    pub op: ReduceOp,
    /// The type of the values.
    pub element: ElementType,
    /// The bits of an element by which this rank's values are multiplied first. `op` is then a sum.
    pub scalar: Option<u64>,
}

/// One of NCCL's calls, by what it moves: each sender has a chunk for each receiver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transfer {
    /// The one rank that sends, if not all do.
    pub sender: Option<u32>,
    /// The one rank that receives, if not all do.
    pub receiver: Option<u32>,
    /// Whether `send` has a chunk for each receiver, rather than one for all.
    pub scatters: bool,
    /// What makes one chunk of those received. Without it `recv` has one from each sender.
    pub reduction: Option<Reduction>,
    /// The address of what this rank sends, if it does.
    pub send: Option<u64>,
    /// The address of what this rank receives, if it does.
    pub recv: Option<u64>,
    /// The bytes in a chunk.
    pub bytes: u64,
    /// Whether only the rail takes part: the ranks that have this one's place in their nodes.
    pub on_rail: bool,
}

impl Reduction {
    /// One with no scalar.
    pub const fn new(op: ReduceOp, element: ElementType) -> Self {
        Self { op, element, scalar: None }
    }

    /// NCCL's type, and its operator unless that has a scalar.
    pub(crate) fn nccl_codes(self) -> Result<(c_int, c_int)> {
        codes::of(self.element, self.op).ok_or_else(|| {
            let element = self.element.name();
            Error::Unsupported(format!(
                "NCCL cannot reduce {element}; use the LSA algorithm within one node, or a wider type"
            ))
        })
    }
}

impl Transfer {
    /// Whether it is from one rank to one rank.
    pub(crate) fn is_message(&self) -> bool {
        self.sender.is_some() && self.receiver.is_some()
    }
}

impl Comm {
    /// # Safety
    ///
    /// The stream is live, and the transfer's buffers have its lengths until the stream has done the work.
    pub unsafe fn enqueue(&self, transfer: &Transfer, stream: CUstream) -> Result<()> {
        const SCALAR_ON_HOST: c_int = 1;
        let (comm, reduction) = (if transfer.on_rail { self.rail() } else { self.handle }, transfer.reduction);
        let [send, recv] = [transfer.send, transfer.recv].map(Option::unwrap_or_default);
        let [sender, receiver] = [transfer.sender, transfer.receiver].map(|rank| rank.map(|rank| rank as c_int));
        let count = transfer.bytes as usize / reduction.map_or(1, |by| by.element.bytes());
        let (data, mut op) = reduction.map_or(Ok((sys::UINT8, 0)), Reduction::nccl_codes)?;
        let scalar = reduction.and_then(|by| by.scalar);
        // SAFETY: the same contract. NCCL copies the scalar, and an operator may go once it is enqueued.
        unsafe {
            if let Some(bits) = &scalar {
                call!(on self, ncclRedOpCreatePreMulSum(&raw mut op, bits, data, SCALAR_ON_HOST, comm))?;
            }
            let enqueued = match (sender, receiver, transfer.scatters, reduction.is_some()) {
                (None, None, false, true) => call!(on self, ncclAllReduce(send, recv, count, data, op, comm, stream)),
                (None, None, true, true) => {
                    call!(on self, ncclReduceScatter(send, recv, count, data, op, comm, stream))
                }
                (None, None, false, false) => call!(on self, ncclAllGather(send, recv, count, data, comm, stream)),
                (None, None, true, false) => call!(on self, ncclAlltoAll(send, recv, count, data, comm, stream)),
                (Some(root), None, false, false) => {
                    call!(on self, ncclBroadcast(send, recv, count, data, root, comm, stream))
                }
                (Some(root), None, true, false) => {
                    call!(on self, ncclScatter(send, recv, count, data, root, comm, stream))
                }
                (None, Some(root), false, true) => {
                    call!(on self, ncclReduce(send, recv, count, data, op, root, comm, stream))
                }
                (None, Some(root), false, false) => {
                    call!(on self, ncclGather(send, recv, count, data, root, comm, stream))
                }
                (Some(_), Some(peer), false, false) if transfer.send.is_some() => {
                    call!(on self, ncclSend(send, count, data, peer, comm, stream))
                }
                (Some(peer), Some(_), false, false) => call!(on self, ncclRecv(recv, count, data, peer, comm, stream)),
                _ => Err(Error::Unsupported(format!("NCCL has no call for {transfer:?}"))),
            };
            enqueued.and(scalar.map_or(Ok(()), |_| call!(on self, ncclRedOpDestroy(op, comm))))
        }
    }
}
