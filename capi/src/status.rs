//! Turning errors and panics into a status and a text.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use symfuse_host::{Error, Result};
use symfuse_kernels::FaultKind;

pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const UNHANDLED_CUDA_ERROR: Status = 1;
pub const SYSTEM_ERROR: Status = 2;
pub const INTERNAL_ERROR: Status = 3;
pub const INVALID_ARGUMENT: Status = 4;
pub const INVALID_USAGE: Status = 5;
pub const REMOTE_ERROR: Status = 6;
pub const TIMEOUT: Status = 8;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of the function `name`.
pub fn report(name: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let (status, text) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return SUCCESS,
        Ok(Err(error)) => (status_of(&error), error.to_string()),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (INTERNAL_ERROR, format!("symfuse has a bug, which we would like to hear of: {}", message.unwrap_or("")))
        }
    };
    let text = CString::new(format!("{name}: {text}").replace('\0', "")).unwrap_or_default();
    // A call from a destructor may come after this thread's variables have gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    status
}

fn status_of(error: &Error) -> Status {
    match error {
        Error::Cuda { .. } | Error::Ptx { .. } => UNHANDLED_CUDA_ERROR,
        Error::NoGpu(_) | Error::NoNccl(_) | Error::Nccl { .. } => SYSTEM_ERROR,
        Error::InvalidArgument(_) => INVALID_ARGUMENT,
        Error::RankFailed { .. } | Error::SomeRankFailed { .. } => REMOTE_ERROR,
        Error::Kernel { fault, .. } if fault.kind() == FaultKind::PeerFailed => REMOTE_ERROR,
        Error::RankMissing { .. } | Error::RanksLate { .. } | Error::GpuBusy { .. } => TIMEOUT,
        Error::Kernel { fault, .. } if fault.kind() == FaultKind::Timeout => TIMEOUT,
        Error::Kernel { .. } => INTERNAL_ERROR,
        _ => INVALID_USAGE,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn symfuseGetVersion() -> c_int {
    let parts = env!("CARGO_PKG_VERSION").split(['.', '-']).take(3);
    parts.fold(0, |code, part| 100 * code + part.parse().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn symfuseGetErrorString(result: Status) -> *const c_char {
    let text: &CStr = match result {
        SUCCESS => c"success",
        UNHANDLED_CUDA_ERROR => c"a CUDA call failed",
        SYSTEM_ERROR => c"the driver or NCCL is missing, or a call to NCCL failed",
        INTERNAL_ERROR => c"internal error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"another rank failed",
        TIMEOUT => c"a rank did not come in time",
        _ => c"unknown status",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn symfuseGetLastError() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Refuses a pointer of the host that cannot be to a `T`.
pub fn check_pointer<T>(name: &str, pointer: *const T) -> Result<()> {
    let problem = match pointer {
        _ if pointer.is_null() => "null",
        _ if !pointer.is_aligned() => "misaligned",
        _ => return Ok(()),
    };
    Err(Error::InvalidArgument(format!("`{name}` is {problem}; pass a valid one")))
}
