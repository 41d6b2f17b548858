//! `symfuseConfig_t`.

use std::mem::offset_of;
use std::time::Duration;

use symfuse_host::{CollectiveOptions, Error, Options, Result};

use crate::status::check_pointer;

/// Zero means the default. Later versions may only add fields, and must accept each earlier size.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Config {
    pub size: usize,
    pub timeout_ms: u64,
    pub staging_bytes: usize,
    pub blocks: u32,
    pub block_threads: u32,
    pub recoverable: u32,
    pub reserved: u32,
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
        match unsafe { config.cast::<usize>().read() } {
            size if [offset_of!(Self, recoverable), size_of::<Self>()].contains(&size) => {
                let mut known = Self::default();
                // SAFETY: the same contract, and any bits are a config.
                unsafe { (&raw mut known).cast::<u8>().copy_from_nonoverlapping(config.cast(), size) };
                Ok(known)
            }
            size => Err(Error::InvalidArgument(format!(
                "`config->size` is {size}, not {}; start from SYMFUSE_CONFIG_INITIALIZER, of a header no newer than \
                 the library",
                size_of::<Self>()
            ))),
        }
    }

    pub fn options(self) -> (Options, CollectiveOptions) {
        fn given<T: Default + PartialEq>(value: T) -> impl Iterator<Item = T> {
            (value != T::default()).then_some(value).into_iter()
        }
        let mut collectives =
            given(self.staging_bytes).fold(CollectiveOptions::new(), CollectiveOptions::staging_bytes);
        collectives = given(self.blocks).fold(collectives, CollectiveOptions::blocks);
        collectives = given(self.block_threads).fold(collectives, CollectiveOptions::block_threads);
        (given(self.timeout_ms).map(Duration::from_millis).fold(Options::new(), Options::timeout), collectives)
    }
}
