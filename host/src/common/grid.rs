//! The shape of a launch.

use crate::Result;
use crate::require;

/// The blocks and threads of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    pub(crate) blocks: [u32; 3],
    pub(crate) threads: [u32; 3],
    pub(crate) barriers: Option<u32>,
    pub(crate) shared_bytes: u32,
}

/// What Hopper and Blackwell allow a block.
const MAX_SHARED_BYTES: u32 = 227 << 10;

impl Grid {
    /// `blocks` blocks of `threads` threads.
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self::xyz([blocks, 1, 1], [threads, 1, 1])
    }

    /// A grid and blocks of up to three dimensions.
    pub const fn xyz(blocks: [u32; 3], threads: [u32; 3]) -> Self {
        Self { blocks, threads, barriers: None, shared_bytes: 0 }
    }

    /// How many barrier indices the kernel uses, if not one for each block. With none, its blocks
    /// need not be resident together, unless its device communicator has a grid barrier.
    pub const fn barriers(self, barriers: u32) -> Self {
        Self { barriers: Some(barriers), ..self }
    }

    /// The size of each block's [shared memory](symfuse_kernels::SharedMemory): none by default. On Hopper it is at
    /// most 227 KiB, less what the kernel's group calls and bulk copies take.
    pub const fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// The numbers of blocks and of threads per block.
    ///
    /// # Errors
    ///
    /// Unless CUDA allows this shape.
    pub fn totals(&self) -> Result<(u32, u32)> {
        let total = |[x, y, z]: [u32; 3]| x.saturating_mul(y).saturating_mul(z);
        let (blocks, threads) = (total(self.blocks), total(self.threads));
        require!(
            (1..=1024).contains(&threads) && self.threads[2] <= 64,
            "a block of {:?} threads cannot be launched; it has from 1 to 1024 in all, and at most 64 in z",
            self.threads,
        );
        require!(
            (1..1 << 31).contains(&blocks) && self.blocks[1].max(self.blocks[2]) <= 65_535,
            "a grid of {:?} blocks cannot be launched; it has from 1 to 2^31 - 1 in all, and at most 65535 in y and z",
            self.blocks,
        );
        require!(
            self.shared_bytes <= MAX_SHARED_BYTES,
            "{} bytes of shared memory are too many; a block has at most {MAX_SHARED_BYTES}",
            self.shared_bytes,
        );
        Ok((blocks, threads))
    }
}
