//! NCCL's C functions, resolved at run time. cudarc binds none of the device API.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_void};

use cudarc::driver::sys::CUstream;
use libloading::Library;
use symfuse_kernels::Team;

/// `ncclResult_t`, as an integer because newer libraries add values.
pub type Status = u32;
pub type Comm = *mut c_void;
/// `ncclWindow_t`: a device address.
pub type Window = u64;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId(pub [u8; 128]);

macro_rules! functions {
    (
        required { $(fn $name:ident($($parameter:ty),*) -> $result:ty;)* }
        optional { $(fn $optional:ident($($optional_parameter:ty),*) -> $optional_result:ty;)* }
    ) => {
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
            $(pub $optional: Option<unsafe extern "C" fn($($optional_parameter),*) -> $optional_result>,)*
        }

        impl Functions {
            /// # Safety
            ///
            /// `library` is NCCL 2.28.9 or later.
            pub unsafe fn resolve(library: &'static Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the functions' signatures in every such version.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name))?,)*
                        $($optional: library.get(stringify!($optional)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

functions! {
    required {
        fn ncclGetErrorString(Status) -> *const c_char;
        fn ncclGetLastError(Comm) -> *const c_char;
        fn ncclGetUniqueId(*mut UniqueId) -> Status;
        fn ncclCommInitRank(*mut Comm, c_int, UniqueId, c_int) -> Status;
        fn ncclCommInitAll(*mut Comm, c_int, *const c_int) -> Status;
        fn ncclCommSplit(Comm, c_int, c_int, *mut Comm, *const c_void) -> Status;
        fn ncclCommDestroy(Comm) -> Status;
        fn ncclCommAbort(Comm) -> Status;
        fn ncclCommRevoke(Comm, c_int) -> Status;
        fn ncclCommCuDevice(Comm, *mut c_int) -> Status;
        fn ncclCommGetAsyncError(Comm, *mut Status) -> Status;
        fn ncclTeamWorld(Comm) -> Team;
        fn ncclTeamLsa(Comm) -> Team;
        fn ncclMemAlloc(*mut u64, usize) -> Status;
        fn ncclMemFree(u64) -> Status;
        fn ncclCommWindowRegister(Comm, u64, usize, *mut Window, c_int) -> Status;
        fn ncclCommWindowDeregister(Comm, Window) -> Status;
        fn ncclDevCommCreate(Comm, *const c_void, *mut c_void) -> Status;
        fn ncclDevCommDestroy(Comm, *const c_void) -> Status;
        fn ncclAllReduce(u64, u64, usize, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclAllGather(u64, u64, usize, c_int, Comm, CUstream) -> Status;
        fn ncclAlltoAll(u64, u64, usize, c_int, Comm, CUstream) -> Status;
        fn ncclBroadcast(u64, u64, usize, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclGather(u64, u64, usize, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclScatter(u64, u64, usize, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclReduce(u64, u64, usize, c_int, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclReduceScatter(u64, u64, usize, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclSend(u64, usize, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclRecv(u64, usize, c_int, c_int, Comm, CUstream) -> Status;
        fn ncclGroupStart() -> Status;
        fn ncclGroupEnd() -> Status;
        fn ncclRedOpCreatePreMulSum(*mut c_int, *const u64, c_int, c_int, Comm) -> Status;
        fn ncclRedOpDestroy(c_int, Comm) -> Status;
    }
    // From 2.29.2 on.
    optional {
        fn ncclCommQueryProperties(Comm, *mut c_void) -> Status;
        fn ncclGetLsaDevicePointer(Window, usize, c_int, *mut u64) -> Status;
        fn ncclWinGetUserPtr(Comm, Window, *mut u64) -> Status;
    }
}

/// A call on a non-blocking communicator goes on in the background.
pub const IN_PROGRESS: Status = 7;

/// Lets NCCL's own symmetric kernels use the window too.
pub const WINDOW_COLL_SYMMETRIC: c_int = 1;

pub const UINT8: c_int = 1;
