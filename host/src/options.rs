//! The settings of a communicator.

use std::path::PathBuf;
use std::time::Duration;

/// The settings of a communicator.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Duration,
    pub(crate) nccl_library: Option<PathBuf>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self { timeout: Duration::from_secs(120), nccl_library: None }
    }

    /// How long a barrier in a kernel, or a set-up call, waits for another rank. Two minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The NCCL library to load. By default it is the file that `SYMFUSE_NCCL` names, or else
    /// `libnccl.so.2` on the usual search path.
    pub fn nccl_library(self, path: impl Into<PathBuf>) -> Self {
        Self { nccl_library: Some(path.into()), ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
