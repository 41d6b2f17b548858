//! The all-to-all whose counts are on the GPU.

use std::ffi::{c_int, c_void};

use symfuse_host::cudarc::driver::sys::CUstream;
use symfuse_host::{Communicator, Result, Stream};
use symfuse_moe::{AllToAll, AllToAllOptions};

use super::arguments::{input, output};
use crate::codes::{DataType, is_int64};
use crate::comm::Comm;
use crate::fields::{check_reserved, given, read_sized};
use crate::group;
use crate::handles::{self, Handle};
use crate::part::Part;
use crate::status::{Status, report};

/// Start from SYMFUSE_INBOX_OPTIONS_INITIALIZER, and set `maxBytes`. All ranks pass the same.
pub type InboxOptions = InboxOptionsFields;

// Later versions may only add fields, and must accept each earlier size.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct InboxOptionsFields {
    pub size: usize,
    /// The most that one rank sends to one rank in a call. The inbox has twice that for each rank.
    pub max_bytes: usize,
    /// A limit that leaves multiprocessors to other work. Zero is none.
    pub max_blocks: u32,
    pub reserved: u32,
}

impl InboxOptions {
    /// # Safety
    ///
    /// `options` is null, or points to as many bytes as its first field says.
    unsafe fn read(options: *const Self) -> Result<AllToAllOptions> {
        // SAFETY: the same contract, and any bits are options.
        let Self { max_bytes, max_blocks, reserved, .. } = unsafe { read_sized("options", options, "INBOX_OPTIONS") }?;
        check_reserved(reserved)?;
        Ok(given(max_blocks).fold(AllToAllOptions::new(max_bytes), AllToAllOptions::max_blocks))
    }
}

// With the number of ranks.
pub struct InboxHandle(Part<(AllToAll, usize)>);

/// One rank's memory for symfuseAlltoAllv, within one node.
pub type Inbox = *mut InboxHandle;

impl Handle for InboxHandle {
    const NAME: &str = "inbox";
    type Options = AllToAllOptions;
    type Value = (AllToAll, usize);

    fn set_up(comm: &Communicator, options: &AllToAllOptions) -> Result<Self::Value> {
        Ok((AllToAll::new(comm, options)?, comm.size() as usize))
    }

    fn new(part: Part<Self::Value>) -> Self {
        Self(part)
    }

    fn part(&self) -> &Part<Self::Value> {
        &self.0
    }
}

/// As symfuseMoeCreate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseInboxCreate(inbox: *mut Inbox, comm: Comm, options: *const InboxOptions) -> Status {
    // SAFETY: the header's contract.
    report("symfuseInboxCreate", || unsafe { handles::create(inbox, &[comm], InboxOptions::read(options)) })
}

/// As symfuseMoeCreateAll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseInboxCreateAll(
    inbox: *mut Inbox,
    comms: *const Comm,
    ranks: c_int,
    options: *const InboxOptions,
) -> Status {
    // SAFETY: the header's contract.
    report("symfuseInboxCreateAll", || unsafe {
        handles::create(inbox, handles::all_ranks(comms, ranks)?, InboxOptions::read(options))
    })
}

/// As symfuseMoeDestroy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseInboxDestroy(inbox: Inbox) -> Status {
    // SAFETY: the header's contract.
    report("symfuseInboxDestroy", || unsafe { handles::destroy(inbox) })
}

/// The GPU memory that it holds on this rank, besides NCCL's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseInboxGetScratchBytes(inbox: Inbox, bytes: *mut usize) -> Status {
    // SAFETY: the header's contract.
    report("symfuseInboxGetScratchBytes", || unsafe {
        handles::query(inbox, "bytes", bytes, |it| it.0.scratch_bytes())
    })
}

/// Sends rank i the next `sendCounts[i]` rows of `send`. `recv` gets the rows that were sent to this rank, one rank's
/// after another's, and `recvCounts[i]` how many came from rank i. Both counts are on the GPU, and `countType`, that of
/// `sendCounts`, is symfuseInt32 or symfuseInt64. `sendRows` and `recvRows` are the buffers' lengths, which may be more
/// than is used. It may not be in a group, and needs none.
/// If a count is negative or too large, the rank fails, `recv` is not written, and all of `recvCounts` is -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAlltoAllv(
    send: *const c_void,
    send_rows: usize,
    send_counts: *const c_void,
    recv: *mut c_void,
    recv_rows: usize,
    recv_counts: *mut i32,
    row_bytes: usize,
    count_type: DataType,
    inbox: Inbox,
    stream: CUstream,
) -> Status {
    // SAFETY: the header's contract.
    report("symfuseAlltoAllv", || unsafe {
        let (inbox, stream) = (handles::value(inbox).inspect_err(group::spoil)?, Some(Stream::from_raw(stream)));
        let (all_to_all, ranks) = (&inbox.0, inbox.1);
        let is_wide = group::keep_out("an all-to-all with counts").and_then(|()| is_int64("countType", count_type));
        let (send, recv) = (input::<u8>(send.cast(), send_rows, row_bytes), output(recv.cast(), recv_rows, row_bytes));
        let received = output(recv_counts, ranks, 1);
        match is_wide.map_err(|error| all_to_all.refuse(stream, error))? {
            true => {
                all_to_all.run_on(stream, send, input::<i64>(send_counts.cast(), ranks, 1), recv, received, row_bytes)
            }
            false => {
                all_to_all.run_on(stream, send, input::<i32>(send_counts.cast(), ranks, 1), recv, received, row_bytes)
            }
        }
    })
}
