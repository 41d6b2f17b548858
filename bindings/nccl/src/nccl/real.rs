//! The real NCCL.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::{env, mem};

use libc::{RTLD_NEXT, RTLD_NOLOAD, RTLD_NOW};

use crate::nccl::abi::{Handle, INVALID_USAGE, SUCCESS, SYSTEM_ERROR, Status};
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
        static ADDRESS: std::sync::OnceLock<Result<usize, $crate::nccl::abi::Status>> = std::sync::OnceLock::new();
        match *ADDRESS.get_or_init(|| $crate::nccl::real::address_of(stringify!($name))) {
            Ok(address) => {
                let function = std::mem::transmute::<usize, unsafe extern "C" fn($(real!(@type_of $argument)),*) -> _>(address);
                $crate::nccl::real::inside(|| function($($argument),*))
            }
            Err(status) => $crate::nccl::abi::Answer::failed(status),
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
    let library = LIBRARY.get_or_init(|| find().map(|library| library as usize)).ok_or(SYSTEM_ERROR)?;
    // SAFETY: the handle stays open.
    let address = unsafe { libc::dlsym(library as *mut c_void, CString::new(name).unwrap_or_default().as_ptr()) };
    if address.is_null() {
        tell(format_args!("the loaded NCCL has no `{name}`; install a newer one"));
        return Err(INVALID_USAGE);
    }
    Ok(address as usize)
}

/// The NCCL that the program has, as a library of its own or within another. Otherwise it has opened us in NCCL's place.
fn find() -> Option<*mut c_void> {
    // SAFETY: the user vouches that these files are NCCL, or this library.
    let open =
        |path: &CStr, flags| Some(unsafe { libc::dlopen(path.as_ptr(), RTLD_NOW | flags) }).filter(|it| !it.is_null());
    if let Some(loaded) = open(SONAME, RTLD_NOLOAD).into_iter().chain([RTLD_NEXT]).find(is_nccl) {
        return Some(loaded);
    }
    let named = CString::new(env::var_os("SYMFUSE_NCCL").unwrap_or_default().into_vec()).unwrap_or_default();
    // A Rust program names us there.
    let is_other = !named.is_empty() && open(&named, RTLD_NOLOAD).as_ref().is_none_or(is_nccl);
    let file = if is_other { &named } else { SONAME };
    open(file, 0).filter(is_nccl).or_else(|| {
        tell(format_args!(
            "cannot load NCCL from `{}`; put the folder of the real libnccl.so.2 on LD_LIBRARY_PATH, or name that file in \
             SYMFUSE_NCCL",
            file.to_string_lossy()
        ));
        None
    })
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
