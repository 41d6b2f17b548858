//! A rank's life, and its windows.

use std::ffi::{c_int, c_void};
use std::slice;
use std::sync::Arc;

use symfuse_collectives::{CollectiveOptions, Collectives};
use symfuse_host::{Communicator, Reduction, Result, World, require};

use crate::codes::{DataType, RedOp, element, operator};
use crate::config::Config;
use crate::part::Parts;
use crate::status::{Status, check_pointer, report};

pub struct Rank {
    pub collectives: Collectives,
    pub parts: Arc<Parts>,
    pub comm: Communicator,
}

impl Rank {
    pub fn new(comm: Communicator, options: &CollectiveOptions) -> Result<Self> {
        Ok(Self { collectives: Collectives::new(&comm, options)?, parts: Arc::default(), comm })
    }
}

/// One rank.
pub type Comm = *mut Rank;
pub type NcclComm = *mut c_void;
pub type NcclWindow = *mut c_void;

/// # Safety
///
/// `comm` is null, misaligned or live.
pub unsafe fn rank<'a>(comm: Comm) -> Result<&'a Rank> {
    check_pointer("comm", comm)?;
    // SAFETY: the same contract.
    Ok(unsafe { &*comm })
}

/// # Safety
///
/// `comms` has room for a rank for each of `nccl`, which are null or live, and `config` is as the header says.
unsafe fn create(comms: *mut Comm, nccl: &[NcclComm], are_all: bool, config: *const Config) -> Result<()> {
    nccl.iter().try_for_each(|&comm| check_pointer("nccl", comm.cast::<u64>()))?;
    // SAFETY: the same contract.
    unsafe {
        let (options, collective_options) = Config::read(config)?.options();
        let set_up = move |comm| Rank::new(comm, &collective_options);
        let ranks = match nccl {
            &[only] if !are_all => vec![Communicator::wrap_and(only, &options, set_up)?],
            all => World::wrap_and(all, &options, set_up)?,
        };
        // This waits for no peer, so it is outside the deadline. If it fails, so does the first call that needs the kernel.
        ranks.iter().filter(|_| are_all).for_each(|rank| _ = rank.collectives.load_usual());
        for (index, rank) in ranks.into_iter().enumerate() {
            comms.add(index).write(Box::into_raw(Box::new(rank)));
        }
    }
    Ok(())
}

/// Wraps `nccl`, which comes from the libnccl.so.2 that this process has loaded, and must outlive the result.
/// Every rank calls it, from its own thread or process and with no kernel waiting for a peer. By default
/// it takes less than 64 MiB of GPU memory, besides what NCCL then allocates: across nodes, for three communicators
/// of symfuse's own. `config` may be null.
/// After symfuseTimeout a thread may still be in a call on `nccl`: abort a non-blocking one, and leak any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommCreate(comm: *mut Comm, nccl: NcclComm, config: *const Config) -> Status {
    report("symfuseCommCreate", || {
        check_pointer("comm", comm)?;
        // SAFETY: the header's contract.
        unsafe { create(comm, &[nccl], false, config) }
    })
}

/// The same from one thread, for all `ranks` ranks of a communicator in order, as ncclCommInitAll gives them.
/// Only these may share a GPU. It loads the kernels that copy, and those that sum or average float32, float16 and
/// bfloat16, which takes some seconds unless the driver has them in its cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommCreateAll(
    comms: *mut Comm,
    nccl: *const NcclComm,
    ranks: c_int,
    config: *const Config,
) -> Status {
    report("symfuseCommCreateAll", || {
        check_pointer("comms", comms).and(check_pointer("nccl", nccl))?;
        require!(ranks > 0, "`ranks` is {ranks}; pass the communicator's size");
        // SAFETY: the header's contract.
        unsafe { create(comms, slice::from_raw_parts(nccl, ranks as usize), true, config) }
    })
}

/// Loads the kernels of the collectives that copy, and of those that reduce `dataType` by `op`. Otherwise the first
/// call that needs a kernel loads it, which waits for the work on the rank's GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommLoad(comm: Comm, data_type: DataType, op: RedOp) -> Status {
    report("symfuseCommLoad", || {
        // SAFETY: the header's contract.
        let (collectives, by) =
            (&unsafe { rank(comm) }?.collectives, Reduction::new(operator(op)?, element(data_type)?));
        collectives.load(Some(by)).and_then(|()| collectives.load(None))
    })
}

/// Waits for the GPU and ends the rank, whatever it returns. Null does nothing. Destroy your graphs first, and all
/// ranks of this process before any of their NCCL communicators, which stay yours with their windows.
/// If any kernel on the GPU is stuck, it returns soon after the timeout and leaks the rank's memory.
/// It frees the GPU memory of any symfuseMoe_t and symfuseInbox_t that is left. Those are still to be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommDestroy(comm: Comm) -> Status {
    report("symfuseCommDestroy", || {
        if comm.is_null() {
            return Ok(());
        }
        check_pointer("comm", comm)?;
        // SAFETY: by the header's contract it is from `create`, and is not used again.
        let Rank { collectives, parts, comm } = *unsafe { Box::from_raw(comm) };
        comm.close((collectives, parts))
    })
}

/// Whether a call has failed, as it does when a peer does not come in time. It waits for nothing, so call it
/// after synchronising. A failed rank stays failed, and its later calls return the cause too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommGetAsyncError(comm: Comm) -> Status {
    // SAFETY: the header's contract.
    report("symfuseCommGetAsyncError", || unsafe { rank(comm) }?.comm.check())
}

/// Makes the rank fail, from any thread: its calls stop waiting within a second, and the CUDA context lives on.
/// It waits for nothing, and unlike ncclCommAbort it frees nothing, so symfuseCommDestroy follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommAbort(comm: Comm) -> Status {
    // SAFETY: the header's contract.
    report("symfuseCommAbort", || unsafe { rank(comm) }.map(|rank| rank.comm.abort()))
}

/// Tells of a window that ncclCommWindowRegister(nccl, memory, bytes, ...) has returned. Buffers inside it then
/// move with no copy, and others through scratch. Where one rank passes a part of a window, all pass the same part,
/// except for a buffer that only the root uses, and the smaller buffer of an all-gather or a reduce-scatter.
/// A gather or a scatter treats all its buffers as being in no window. A window starts as far into its
/// allocation on every rank, and all ranks have registered and deregistered their windows in the same order, or the
/// calls on it fail. This call waits for nobody, and may be made during a capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommAddWindow(
    comm: Comm,
    memory: *mut c_void,
    bytes: usize,
    window: NcclWindow,
) -> Status {
    report("symfuseCommAddWindow", || {
        check_pointer("memory", memory).and(check_pointer("window", window.cast::<u64>()))?;
        // SAFETY: the header's contract.
        unsafe { rank(comm)?.comm.add_window(memory as u64, bytes as u64, window as u64) }
    })
}

/// Forgets a window. Until then, a buffer in one that has been deregistered or freed is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommRemoveWindow(comm: Comm, window: NcclWindow) -> Status {
    // SAFETY: the header's contract.
    report("symfuseCommRemoveWindow", || unsafe { rank(comm) }?.comm.remove_window(window as u64))
}
