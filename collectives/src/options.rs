//! What a caller can choose about the collectives.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use crate::Algorithm;

/// The settings of [`Collectives`](crate::Collectives).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CollectiveOptions {
    pub(crate) algorithm: Algorithm,
    pub(crate) or_nccl: bool,
    pub(crate) unchecked_nccl: bool,
    pub(crate) blocks: Option<u32>,
    pub(crate) max_blocks: Option<u32>,
    pub(crate) threads: Option<u32>,
    pub(crate) staging_bytes: usize,
    pub(crate) tuning_file: Option<&'static Path>,
}

impl CollectiveOptions {
    /// The LSA algorithm and the grid that suit each call's size.
    pub fn new() -> Self {
        Self {
            algorithm: Algorithm::Lsa,
            or_nccl: false,
            unchecked_nccl: false,
            blocks: None,
            max_blocks: None,
            threads: None,
            staging_bytes: 32 << 20,
            tuning_file: None,
        }
    }

    /// The kernels.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Whether to take [`Algorithm::Nccl`] where there is no device API support, instead of
    /// failing. [`Collectives::algorithm`](crate::Collectives::algorithm) tells which it was.
    pub fn or_nccl(self, or_nccl: bool) -> Self {
        Self { or_nccl, ..self }
    }

    /// Whether NCCL's calls run bare, as they would without symfuse. That saves two small all-reduces
    /// for each collective and a few tiny launches for each call. But ranks that disagree are not told, a
    /// failure poisons nothing, and the deadline and an abort apply only in [`synchronize`](symfuse_host::Communicator::synchronize).
    pub fn unchecked_nccl(self, unchecked_nccl: bool) -> Self {
        Self { unchecked_nccl, ..self }
    }

    /// Launches this many blocks on each rank, whatever the size.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// The most blocks that a call may take on each rank, which leaves the other multiprocessors to your kernels. The
    /// least of the ranks' counts, and [`blocks`](Self::blocks) wins over it.
    pub fn max_blocks(self, max_blocks: u32) -> Self {
        Self { max_blocks: Some(max_blocks), ..self }
    }

    /// The threads per block, from 1 to 1024, whatever the size. Above 512 there are too few registers for full speed.
    pub fn block_threads(self, threads: u32) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// About as much scratch memory as plain buffers and a fused RMSNorm's sums go through: 32 MiB by default, and at least
    /// 2 KiB per rank.
    pub fn staging_bytes(self, staging_bytes: usize) -> Self {
        Self { staging_bytes, ..self }
    }

    /// The file in which `symfuse tune` has written which algorithm and grid suit each call. By default it is the one
    /// that `SYMFUSE_TUNING` names, and an empty path is none. The other options win over it, and it changes no result.
    pub fn tuning_file(self, path: impl AsRef<Path>) -> Self {
        // Options are `Copy`, so the process keeps each distinct path.
        static PATHS: Mutex<BTreeSet<&Path>> = Mutex::new(BTreeSet::new());
        let (mut paths, path) = (PATHS.lock().unwrap_or_else(PoisonError::into_inner), path.as_ref());
        let kept = paths.get(path).copied().unwrap_or_else(|| Box::leak(path.into()));
        paths.insert(kept);
        Self { tuning_file: Some(kept), ..self }
    }
}

impl Default for CollectiveOptions {
    fn default() -> Self {
        Self::new()
    }
}
