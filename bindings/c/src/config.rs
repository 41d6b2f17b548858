use std::ffi::{CStr, OsStr, c_char};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use symfuse_collectives::CollectiveOptions;
use symfuse_host::{Options, Result, require};

use crate::fields::given;
use crate::status::check_pointer;

/// Start from SYMFUSE_CONFIG_INITIALIZER. Zero means the default. All ranks pass the same.
pub type Config = ConfigFields;

// Later versions may only add fields, and must accept each earlier size.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ConfigFields {
    pub size: usize,
    /// For each wait, and for symfuseCommCreate as a whole. The environment's SYMFUSE_TIMEOUT, or else ten minutes.
    /// UINT64_MAX is no deadline.
    pub timeout_ms: u64,
    /// For buffers that are in no window. 32 MiB.
    pub staging_bytes: usize,
    /// On each rank. Chosen by each call's size.
    pub blocks: u32,
    /// Chosen by each call's size.
    pub block_threads: u32,
    /// 1 if the program asks symfuseCommGetAsyncError before it uses any result.
    pub recoverable: u32,
    pub reserved: u32,
    /// The path of a file from `symfuse tune`, or "" for none. The environment's SYMFUSE_TUNING.
    pub tuning_file: *const c_char,
}

impl Config {
    /// # Safety
    ///
    /// `config` is null, or points to as many bytes as its first field says.
    pub unsafe fn read(config: *const Self) -> Result<Self> {
        if config.is_null() {
            return Ok(Self::default());
        }
        check_pointer("config", config)?;
        // SAFETY: the same contract.
        let (size, own, mut known) = (unsafe { config.cast::<usize>().read() }, size_of::<Self>(), Self::default());
        require!(
            [offset_of!(Self, recoverable), offset_of!(Self, tuning_file), own].contains(&size),
            "`config->size` is {size}, not {own}; start from SYMFUSE_CONFIG_INITIALIZER, of a header no newer than the library"
        );
        // SAFETY: the same contract, and any bits are a config.
        unsafe { (&raw mut known).cast::<u8>().copy_from_nonoverlapping(config.cast(), size) };
        Ok(known)
    }

    /// # Safety
    ///
    /// `tuning_file` is null or a C string.
    pub unsafe fn options(self) -> (Options, CollectiveOptions) {
        let mut collectives =
            given(self.staging_bytes).fold(CollectiveOptions::new(), CollectiveOptions::staging_bytes);
        collectives = given(self.blocks).fold(collectives, CollectiveOptions::blocks);
        collectives = given(self.block_threads).fold(collectives, CollectiveOptions::block_threads);
        if !self.tuning_file.is_null() {
            // SAFETY: the same contract.
            collectives =
                collectives.tuning_file(OsStr::from_bytes(unsafe { CStr::from_ptr(self.tuning_file) }.to_bytes()));
        }
        let options = Options::new().fatal_failures(self.recoverable == 0);
        (given(self.timeout_ms).map(Duration::from_millis).fold(options, Options::timeout), collectives)
    }
}
