//! The real NCCL.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::{env, mem};

use libc::{RTLD_NEXT, RTLD_NOLOAD, RTLD_NOW};

use crate::abi::{Handle, INVALID_USAGE, SUCCESS, SYSTEM_ERROR, Status};
use crate::settings::tell;

const SONAME: &CStr = c"libnccl.so.2";

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether NCCL is the caller. It calls some of its own functions by their exported names, which are ours.
pub fn is_caller() -> bool {
    IS_INSIDE.get()
}

/// Runs `calls`, which go into NCCL.
pub fn inside<R>(calls: impl FnOnce() -> R) -> R {
    let was_inside = IS_INSIDE.replace(true);
    let result = calls();
    IS_INSIDE.set(was_inside);
    result
}

/// Calls one of its functions. The arguments have the parameters' types.
macro_rules! real {
    ($name:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<Result<usize, $crate::abi::Status>> = std::sync::OnceLock::new();
        match *ADDRESS.get_or_init(|| $crate::real::address_of(stringify!($name))) {
            Ok(address) => {
                let function = std::mem::transmute::<usize, unsafe extern "C" fn($(real!(@type_of $argument)),*) -> _>(address);
                $crate::real::inside(|| function($($argument),*))
            }
            Err(status) => $crate::abi::Answer::failed(status),
        }
    }};
    (@type_of $argument:expr) => { _ };
}

pub(crate) use real;

/// What NCCL itself says of a live communicator.
pub unsafe fn state(comm: Handle) -> Status {
    let mut state = SUCCESS;
    let answer = &raw mut state;
    // SAFETY: the same contract.
    let status = unsafe { real!(ncclCommGetAsyncError(comm, answer)) };
    if status == SUCCESS { state } else { status }
}

pub fn address_of(name: &str) -> Result<usize, Status> {
    static LIBRARY: OnceLock<Option<usize>> = OnceLock::new();
    let library = LIBRARY.get_or_init(find).ok_or(SYSTEM_ERROR)?;
    // SAFETY: the handle stays open.
    let address = unsafe { libc::dlsym(library as *mut c_void, CString::new(name).unwrap_or_default().as_ptr()) };
    if address.is_null() {
        tell(format_args!("the loaded NCCL has no `{name}`; install a newer one"));
        return Err(INVALID_USAGE);
    }
    Ok(address as usize)
}

/// The NCCL that the program has, as a library of its own or within another. Otherwise it has opened us in NCCL's place.
fn find() -> Option<usize> {
    let named =
        env::var_os("SYMFUSE_NCCL").filter(|path| !path.is_empty()).and_then(|path| CString::new(path.into_vec()).ok());
    // SAFETY: the user vouches that these files are NCCL, or this library.
    let open =
        |path: &CStr, flags| Some(unsafe { libc::dlopen(path.as_ptr(), RTLD_NOW | flags) }).filter(|it| !it.is_null());
    let found = open(SONAME, RTLD_NOLOAD).filter(is_nccl).or(Some(RTLD_NEXT).filter(is_nccl)).or_else(|| {
        // A Rust program names us there.
        let is_other = |library: &Option<*mut c_void>| library.as_ref().is_none_or(is_nccl);
        named.as_deref().map(|path| open(path, 0)).filter(is_other).unwrap_or_else(|| open(SONAME, 0).filter(is_nccl))
    });
    if found.is_none() {
        let file = named.as_deref().unwrap_or(SONAME).to_string_lossy();
        tell(format_args!(
            "cannot load NCCL from `{file}`; put the folder of the real libnccl.so.2 on LD_LIBRARY_PATH, or name that file \
             in SYMFUSE_NCCL"
        ));
    }
    found.map(|library| library as usize)
}

/// Whether it has NCCL's functions, and they are not ours.
fn is_nccl(&library: &*mut c_void) -> bool {
    // SAFETY: these calls only look things up, and any bits are a `Dl_info`.
    unsafe {
        let library_of = |address: *const c_void| {
            let mut info: libc::Dl_info = mem::zeroed();
            (libc::dladdr(address, &raw mut info) != 0).then_some(info.dli_fbase)
        };
        let theirs = library_of(libc::dlsym(library, c"ncclGetVersion".as_ptr()));
        theirs.is_some() && theirs != library_of(find as *const c_void)
    }
}
