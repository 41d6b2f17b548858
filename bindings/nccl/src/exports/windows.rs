//! The program's symmetric windows, in which large collectives need no copy.

use std::ffi::c_int;

use crate::comm::Comm;
use crate::comm::windows::Registration;
use crate::exports::group::{self, Sequel};
use crate::nccl::abi::{Handle, Status, export, is_error};
use crate::nccl::real::{self, real};

const COLL_SYMMETRIC: c_int = 1;

export! {
    fn ncclCommWindowRegister(comm: Handle, memory: u64, bytes: u64, window: *mut u64, flags: c_int) -> Status = {
        let is_wanted = flags & COLL_SYMMETRIC != 0 && !window.is_null() && !real::is_caller();
        let status = real!(ncclCommWindowRegister(comm, memory, bytes, window, flags));
        let registration = Registration { addresses: memory..memory.saturating_add(bytes), answer: window as usize };
        let comm = Comm::find(comm).filter(|_| is_wanted && !is_error(status));
        group::follow_with(comm.map(|comm| Sequel::AddWindow(comm, registration)), status)
    };

    fn ncclCommWindowDeregister(comm: Handle, window: u64) -> Status = {
        if !real::is_caller() && let Some(comm) = Comm::find(comm) {
            comm.remove_window(window);
        }
        real!(ncclCommWindowDeregister(comm, window))
    };
}
