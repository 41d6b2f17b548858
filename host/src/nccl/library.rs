//! Loading NCCL, and turning its statuses into errors.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsString, c_int};
use std::fmt;
use std::sync::{Mutex, OnceLock};

use libloading::Library;
use libloading::os::unix;

use super::group_depth::GroupDepth;
use super::sys;
use crate::common::threads::lock;
use crate::{Error, Options, Result, Version};

const SONAME: &str = "libnccl.so.2";

/// Loads NCCL and tells its version. It needs no GPU.
///
/// # Errors
///
/// If the library is missing or older than 2.28.9.
pub fn nccl_version(options: &Options) -> Result<Version> {
    Ok(Nccl::load(options)?.version)
}

/// The name of a communicator that processes [join](crate::Communicator::join). One process makes
/// it and sends its bytes to the others.
#[doc(alias = "ncclUniqueId")]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId(pub(crate) sys::UniqueId);

impl UniqueId {
    /// Makes an id. This process must live until all ranks have joined.
    ///
    /// # Errors
    ///
    /// If NCCL is missing or finds no network interface.
    pub fn new(options: &Options) -> Result<Self> {
        Self::of(Nccl::load(options)?)
    }

    pub(crate) fn of(nccl: &Nccl) -> Result<Self> {
        let mut id = sys::UniqueId([0; 128]);
        // SAFETY: `id` is writable.
        unsafe { call!(nccl, ncclGetUniqueId(&raw mut id)) }?;
        Ok(Self(id))
    }

    /// The id that [`to_bytes`](Self::to_bytes) gave.
    pub const fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(sys::UniqueId(bytes))
    }

    /// The bytes to send to the other ranks.
    pub const fn to_bytes(self) -> [u8; 128] {
        self.0.0
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").finish_non_exhaustive()
    }
}

/// Calls an NCCL function and checks its status. `on COMM` is for one that may go on in the background.
macro_rules! call {
    (on $comm:expr, $function:ident($($argument:expr),*)) => {
        $comm.finish(stringify!($function), ($comm.nccl.functions.$function)($($argument),*))
    };
    ($nccl:expr, $function:ident($($argument:expr),*)) => {
        $nccl.check(stringify!($function), ($nccl.functions.$function)($($argument),*))
    };
}

pub(crate) use call;

/// A loaded library. It is never unloaded, because its threads may outlive its communicators.
pub(crate) struct Nccl {
    pub functions: sys::Functions,
    pub version: Version,
    group_depth: Option<GroupDepth>,
}

impl Nccl {
    pub fn load(options: &Options) -> Result<&'static Self> {
        static LOADED: Mutex<BTreeMap<OsString, &'static Nccl>> = Mutex::new(BTreeMap::new());

        let named = options.nccl_library.clone().map(OsString::from).or_else(|| std::env::var_os("SYMFUSE_NCCL"));
        let path = named.filter(|path| !path.is_empty()).unwrap_or_else(|| SONAME.into());
        let mut loaded = lock(&LOADED);
        if let Some(nccl) = loaded.get(&path) {
            return Ok(nccl);
        }
        // SAFETY: the user vouches that the file is NCCL.
        let nccl = Box::leak(Box::new(unsafe { Self::resolve(Library::new(&path).map_err(missing)?) }?));
        loaded.insert(path, nccl);
        Ok(nccl)
    }

    /// The library that the process has loaded already, to which its communicators belong.
    pub fn of_the_process() -> Result<&'static Self> {
        static FOUND: OnceLock<Nccl> = OnceLock::new();
        if let Some(nccl) = FOUND.get() {
            return Ok(nccl);
        }
        // SAFETY: nothing is loaded, and the name is NCCL's.
        let library =
            unsafe { unix::Library::open(Some(SONAME), libc::RTLD_NOW | libc::RTLD_NOLOAD) }.map_err(|_| {
                Error::Unsupported(format!("this process has not loaded {SONAME}; link NCCL as a shared library"))
            })?;
        // SAFETY: as above.
        let nccl = unsafe { Self::resolve(library.into()) }?;
        Ok(FOUND.get_or_init(|| nccl))
    }

    /// # Safety
    ///
    /// `library` is NCCL, of any version.
    unsafe fn resolve(library: Library) -> Result<Self> {
        let library: &'static Library = Box::leak(Box::new(library));
        // SAFETY: every NCCL has this `ncclGetVersion`.
        unsafe {
            let get_version = library.get::<unsafe extern "C" fn(*mut c_int) -> sys::Status>("ncclGetVersion");
            let mut code = 0;
            get_version.map_err(missing)?(&raw mut code);
            let version = Version(code.unsigned_abs());
            version.at_least(Version::new(2, 28, 9), "symfuse")?;
            let functions = sys::Functions::resolve(library).map_err(missing)?;
            Ok(Self {
                group_depth: GroupDepth::find(functions.ncclGroupStart, functions.ncclGroupEnd),
                functions,
                version,
            })
        }
    }

    /// Whether NCCL is holding this thread's calls back for an `ncclGroupEnd`.
    pub fn is_in_group(&self) -> bool {
        self.group_depth.as_ref().is_some_and(GroupDepth::is_in_group)
    }

    pub fn check(&self, call: &'static str, status: sys::Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both return C strings that the library owns, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.functions.ncclGetErrorString)(status), (self.functions.ncclGetLastError)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::Nccl { call, message: format!("{kind}. {detail}").trim().to_owned() })
    }

    /// Has NCCL run what `calls` enqueue side by side.
    pub fn grouped(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the group ends on the thread that starts it.
        unsafe {
            call!(self, ncclGroupStart())?;
            calls().and(call!(self, ncclGroupEnd()))
        }
    }

    /// Allocates on the current device.
    pub fn alloc(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe { call!(self, ncclMemAlloc(&raw mut address, bytes)) }?;
        Ok(address)
    }

    /// # Safety
    ///
    /// `address` is from [`alloc`](Self::alloc), and nothing uses it any more.
    pub unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { call!(self, ncclMemFree(address)) }
    }
}

fn missing(error: libloading::Error) -> Error {
    Error::NoNccl(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
}
