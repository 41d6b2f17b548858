//! Version numbers.

use std::fmt;

/// The version of NCCL or of the CUDA driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub(crate) u32);

impl Version {
    /// Version `major.minor.patch`.
    pub const fn new(major: u8, minor: u8, patch: u8) -> Self {
        Self(major as u32 * 10_000 + minor as u32 * 100 + patch as u32)
    }

    /// The number that NCCL's headers call `NCCL_VERSION_CODE`.
    pub const fn code(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0 / 10_000, self.0 / 100 % 100, self.0 % 100)
    }
}
