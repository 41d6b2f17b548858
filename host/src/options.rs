//! The settings of a communicator.

use std::path::PathBuf;
use std::time::Duration;

use crate::Result;
use crate::error::require;

/// The settings of a communicator.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Duration,
    pub(crate) nccl_library: Option<PathBuf>,
    ranks_per_node: Option<u32>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self { timeout: Duration::from_secs(120), nccl_library: None, ranks_per_node: None }
    }

    /// How long a kernel or a set-up call waits for another rank. Two minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The NCCL library to load. By default it is the file that `SYMFUSE_NCCL` names, or else
    /// `libnccl.so.2` on the usual search path.
    pub fn nccl_library(self, path: impl Into<PathBuf>) -> Self {
        Self { nccl_library: Some(path.into()), ..self }
    }

    /// Treats each run of this many ranks as a node, whose memory the others cannot reach. It tests
    /// code for several nodes on one, or on the CPU back end. By default nodes are NCCL's LSA teams.
    pub fn ranks_per_node(self, ranks: u32) -> Self {
        Self { ranks_per_node: Some(ranks), ..self }
    }

    /// The size of a node, where runs of `reach` ranks can reach each other's memory.
    pub(crate) fn node_size(&self, reach: u32) -> Result<u32> {
        let ranks = self.ranks_per_node.unwrap_or(reach);
        require!(
            reach.is_multiple_of(ranks),
            "`ranks_per_node` is {ranks}; it must divide the {reach} ranks that can reach each other's memory"
        );
        Ok(ranks)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
