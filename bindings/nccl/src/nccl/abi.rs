//! NCCL's C types and codes.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;

/// `ncclResult_t`
pub type Status = c_int;
/// `ncclComm_t`
pub type Handle = usize;
/// `cudaStream_t`
pub type RawStream = usize;

pub const SUCCESS: Status = 0;
pub const SYSTEM_ERROR: Status = 2;
pub const INTERNAL_ERROR: Status = 3;
pub const INVALID_USAGE: Status = 5;
pub const IN_PROGRESS: Status = 7;

pub fn is_error(status: Status) -> bool {
    !matches!(status, SUCCESS | IN_PROGRESS)
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; 128]);

/// The start of an `ncclConfig_t`, which is all of 2.18's.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    net_name: *const c_char,
    split_share: c_int,
}

impl Config {
    /// For a communicator that carries a few words at set-up. Each of NCCL's blocks would take megabytes of buffers.
    pub const SMALLEST: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: 21800,
        blocking: 1,
        cluster_size: c_int::MIN,
        min_blocks: 1,
        max_blocks: 1,
        net_name: ptr::null(),
        split_share: 0,
    };

    /// `config` is not null.
    pub unsafe fn read(config: *const Self) -> Configured {
        // SAFETY: a config has as many bytes as its first field says.
        let field = |offset: usize| unsafe {
            (offset < config.cast::<usize>().read()).then(|| config.byte_add(offset).cast::<c_int>().read())
        };
        Configured {
            max_blocks: field(offset_of!(Self, max_blocks)).and_then(|blocks| blocks.try_into().ok()),
            shares_with_splits: field(offset_of!(Self, split_share)) == Some(1),
        }
    }
}

/// What a config says that matters here.
#[derive(Clone, Copy, Default)]
pub struct Configured {
    pub max_blocks: Option<u32>,
    pub shares_with_splits: bool,
}

/// What an exported function returns.
pub trait Answer {
    /// The one for a call that could not be made.
    fn failed(status: Status) -> Self;
}

impl Answer for Status {
    fn failed(status: Status) -> Self {
        status
    }
}

impl Answer for *const c_char {
    fn failed(_: Status) -> Self {
        c"libsymfuse_nccl.so could not make the call; its message is on stderr".as_ptr()
    }
}

impl Answer for () {
    fn failed(_: Status) {}
}

/// `ncclTeam_t`
#[repr(C)]
pub struct Team([c_int; 3]);

impl Answer for Team {
    fn failed(_: Status) -> Self {
        Self([0; 3])
    }
}

/// A pointer that only NCCL follows.
pub type Opaque = *const c_void;

/// Exports each function by its name, and by the name with a `p` in front that NCCL has for profilers.
macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) -> $answer:ty = $body:expr;)*) => {$(
        const _: () = {
            #[allow(clippy::too_many_arguments, unused_unsafe, reason = "the functions differ")]
            unsafe fn call($($parameter: $type),*) -> $answer {
                // SAFETY: see the crate's contract.
                let answer = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| unsafe { $body }));
                answer.unwrap_or_else(|_| $crate::nccl::abi::Answer::failed($crate::nccl::abi::INTERNAL_ERROR))
            }
            $crate::nccl::abi::export!(@as stringify!($name), ($($parameter: $type),*) -> $answer, call);
            $crate::nccl::abi::export!(@as concat!("p", stringify!($name)), ($($parameter: $type),*) -> $answer, call);
        };
    )*};
    (@as $symbol:expr, ($($parameter:ident: $type:ty),*) -> $answer:ty, $call:ident) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn exported($($parameter: $type),*) -> $answer {
                // SAFETY: see the crate's contract.
                unsafe { $call($($parameter),*) }
            }
        };
    };
}

pub(crate) use export;
