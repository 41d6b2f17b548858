//! Our errors, told as NCCL tells its own.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;

use symfuse_host::{Error, Result};

use crate::lock::lock;
use crate::nccl::abi::{Handle, SUCCESS, Status};
use crate::nccl::real::real;
use crate::settings::tell;

pub const CREATING: &str = "creating a communicator";

struct LastError {
    text: CString,
    /// NCCL's last at that time. Ours is the later one for as long as that stays.
    nccls: CString,
}

static LAST_ERROR: Mutex<Option<LastError>> = Mutex::new(None);

pub fn report(name: &str, outcome: Result<()>) -> Status {
    outcome.map_or_else(|error| fail(name, &error), |()| SUCCESS)
}

/// Most programs print only the status, so the cause goes to standard error too.
pub fn fail(name: &str, error: &Error) -> Status {
    let cause = error.to_string().replace('\0', "");
    let text = CString::new(format!("symfuse: {cause}")).unwrap_or_default();
    let before = lock(&LAST_ERROR).replace(LastError { text: text.clone(), nccls: nccls_last_error(0).to_owned() });
    if before.is_none_or(|before| before.text != text) {
        tell(format_args!("{name}: {cause}"));
    }
    error.nccl_status()
}

fn nccls_last_error(comm: Handle) -> &'static CStr {
    // SAFETY: NCCL ignores the argument, and keeps the text in a buffer of its own.
    unsafe { CStr::from_ptr(real!(ncclGetLastError(comm))) }
}

pub fn last_error(comm: Handle) -> *const c_char {
    thread_local!(static LENT: Cell<Option<CString>> = const { Cell::new(None) });
    let nccls = nccls_last_error(comm);
    let ours = lock(&LAST_ERROR).as_ref().filter(|last| *last.nccls == *nccls).map(|last| last.text.clone());
    let lend = |text: CString| LENT.try_with(|lent| (text.as_ptr(), lent.set(Some(text))).0).ok();
    ours.and_then(lend).unwrap_or(nccls.as_ptr())
}
