//! Turning errors and panics into a status and a text.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use symfuse_host::{Result, require};

/// major * 10000 + minor * 100 + patch
pub const VERSION_CODE: c_int = 100;

/// A plain integer, so that it can be compared with NCCL's constants too.
pub type Status = c_int;

/// The values of a symfuseResult_t.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum StatusCode {
    Success = 0,
    UnhandledCudaError = 1,
    /// The driver or NCCL is missing, or a call to NCCL failed.
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    /// The communicator cannot do it or was aborted, or the ranks disagree.
    InvalidUsage = 5,
    /// Another rank failed, and its error has the cause.
    RemoteError = 6,
    Timeout = 8,
}

const WORDS: [(StatusCode, &CStr); 8] = [
    (StatusCode::Success, c"success"),
    (StatusCode::UnhandledCudaError, c"a CUDA call failed"),
    (StatusCode::SystemError, c"the driver or NCCL is missing, or a call to NCCL failed"),
    (StatusCode::InternalError, c"internal error"),
    (StatusCode::InvalidArgument, c"invalid argument"),
    (StatusCode::InvalidUsage, c"invalid usage"),
    (StatusCode::RemoteError, c"another rank failed"),
    (StatusCode::Timeout, c"a rank did not come in time"),
];

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of the function `name`.
pub fn report(name: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let (status, text) = match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return StatusCode::Success as Status,
        Ok(Err(error)) => (error.nccl_status(), error.to_string()),
        Err(panic) => {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let message = message.unwrap_or_default();
            (
                StatusCode::InternalError as Status,
                format!("symfuse has a bug, which we would like to hear of: {message}"),
            )
        }
    };
    let text = CString::new(format!("{name}: {text}").replace('\0', "")).unwrap_or_default();
    // A call from a destructor may come after this thread's variables have gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    status
}

/// The library's SYMFUSE_VERSION_CODE.
#[unsafe(no_mangle)]
pub extern "C" fn symfuseGetVersion() -> c_int {
    VERSION_CODE
}

/// A few words for a status.
#[unsafe(no_mangle)]
pub extern "C" fn symfuseGetErrorString(result: Status) -> *const c_char {
    WORDS.iter().find(|entry| entry.0 as Status == result).map_or(c"unknown status", |entry| entry.1).as_ptr()
}

/// The cause and the mend of this thread's last failed call, or "". It is valid until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn symfuseGetLastError() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Refuses a pointer of the host that cannot be to a `T`.
pub fn check_pointer<T>(name: &str, pointer: *const T) -> Result<()> {
    require!(!pointer.is_null(), "`{name}` is null; pass a valid one");
    require!(pointer.is_aligned(), "`{name}` is misaligned; pass a valid one");
    Ok(())
}
