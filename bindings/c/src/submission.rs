//! A collective on its way from C's arguments to a stream.

use std::ffi::{c_int, c_void};

use symfuse_collectives::{Collective, Group, RawCall};
use symfuse_host::cudarc::driver::sys::CUstream;
use symfuse_host::{Result, Stream, require};

use crate::codes::{DataType, RedOp, element, operator};
use crate::comm::{Comm, rank};

/// A collective's arguments.
#[derive(Clone, Copy)]
pub struct Call {
    pub send: *const c_void,
    pub recv: *mut c_void,
    pub count: usize,
    pub data_type: DataType,
    pub op: Option<RedOp>,
    pub root: c_int,
}

#[derive(Clone)]
pub struct Submission {
    comm: Comm,
    stream: CUstream,
    /// An error takes the call's place, so that the peers do not pair theirs with this rank's next.
    pub raw: Result<RawCall>,
}

impl Call {
    fn decode(self, collective: Collective, ranks: u32) -> Result<RawCall> {
        let Self { send, recv, count, data_type, op, root } = self;
        let (element, op) = (element(data_type)?, op.map(operator).transpose()?.unwrap_or_default());
        require!(root >= 0, "`root` is {root} and there are {ranks} ranks, numbered from 0");
        let (send, recv, root) = (send as u64, recv as u64, root.unsigned_abs());
        Ok(RawCall { collective, send, recv, count, element, op, scalar: None, root, is_staged: false })
    }
}

impl Submission {
    /// # Safety
    ///
    /// `comm` is null, misaligned or live.
    pub unsafe fn new(call: Call, collective: Collective, comm: Comm, stream: CUstream) -> Result<Self> {
        // SAFETY: the same contract.
        Ok(Self { comm, stream, raw: call.decode(collective, unsafe { rank(comm) }?.comm.size()) })
    }

    /// # Safety
    ///
    /// The header's contract holds.
    pub unsafe fn make(&self, group: Option<&Group<'_>>) -> Result<()> {
        // SAFETY: the same contract.
        unsafe {
            let (collectives, stream) = (&rank(self.comm)?.collectives, Stream::from_raw(self.stream));
            let calls =
                group.map_or(collectives.on_stream(None), |group| group.of(collectives)).on_stream(Some(stream));
            calls.raw(self.raw.clone().map_err(|error| calls.refuse(error))?)
        }
    }
}
