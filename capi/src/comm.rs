//! A rank's life, and its windows.

use std::ffi::{c_int, c_void};
use std::slice;

use symfuse_host::foreign::Foreign;
use symfuse_host::{Error, Result};

use crate::config::Config;
use crate::status::{Status, check_pointer, report};

pub type Comm = *mut Foreign;
pub type NcclComm = *mut c_void;
pub type NcclWindow = *mut c_void;

/// # Safety
///
/// `comm` is null, misaligned or live.
pub unsafe fn rank<'a>(comm: Comm) -> Result<&'a Foreign> {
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
        let config = Config::read(config)?;
        let (options, collective_options) = config.options();
        let ranks = Foreign::wrap(nccl, are_all, config.recoverable != 0, options, collective_options)?;
        for (index, rank) in ranks.into_iter().enumerate() {
            comms.add(index).write(Box::into_raw(Box::new(rank)));
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommCreate(comm: *mut Comm, nccl: NcclComm, config: *const Config) -> Status {
    report("symfuseCommCreate", || {
        check_pointer("comm", comm)?;
        // SAFETY: the header's contract.
        unsafe { create(comm, &[nccl], false, config) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommCreateAll(
    comms: *mut Comm,
    nccl: *const NcclComm,
    ranks: c_int,
    config: *const Config,
) -> Status {
    report("symfuseCommCreateAll", || {
        check_pointer("comms", comms).and(check_pointer("nccl", nccl))?;
        if ranks < 1 {
            return Err(Error::InvalidArgument(format!("`ranks` is {ranks}; pass the communicator's size")));
        }
        // SAFETY: the header's contract.
        unsafe { create(comms, slice::from_raw_parts(nccl, ranks as usize), true, config) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommDestroy(comm: Comm) -> Status {
    report("symfuseCommDestroy", || {
        if comm.is_null() {
            return Ok(());
        }
        check_pointer("comm", comm)?;
        // SAFETY: by the header's contract it is from `create`, and is not used again.
        unsafe { Box::from_raw(comm) }.close()
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommGetAsyncError(comm: Comm) -> Status {
    // SAFETY: the header's contract.
    report("symfuseCommGetAsyncError", || unsafe { rank(comm) }?.check_health())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommAbort(comm: Comm) -> Status {
    // SAFETY: the header's contract.
    report("symfuseCommAbort", || unsafe { rank(comm) }.map(Foreign::abort))
}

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
        unsafe { rank(comm)?.add_nccl_window(memory as u64, bytes as u64, window as u64) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseCommRemoveWindow(comm: Comm, window: NcclWindow) -> Status {
    // SAFETY: the header's contract.
    report("symfuseCommRemoveWindow", || unsafe { rank(comm) }?.remove_window(window as u64))
}
