//! Which launches may start before the stream's earlier kernels have ended.
//!
//! A kernel that starts early holds its place on the GPU while it waits. If ranks share the GPU, two
//! kernels of one rank must not crowd out a peer's, for which the first of them is waiting. So only
//! a small grid lets the next kernel start at once, and only another small grid takes that up.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Result, Version, driver_version};

pub(crate) struct Overlap {
    /// Graphs can hold such launches from CUDA 12.3 on.
    supported: bool,
    /// The most blocks of which a rank has room for two grids.
    pub small_grid: u32,
    follows_small_grid: AtomicBool,
}

impl Overlap {
    pub fn new(multiprocessors: u32, ranks_on_device: u32) -> Result<Self> {
        Ok(Self::with_support(driver_version()? >= Version::new(12, 3, 0), multiprocessors, ranks_on_device))
    }

    fn with_support(supported: bool, multiprocessors: u32, ranks_on_device: u32) -> Self {
        let small_grid = if ranks_on_device == 1 { u32::MAX } else { multiprocessors / ranks_on_device / 2 };
        Self { supported, small_grid, follows_small_grid: AtomicBool::new(false) }
    }

    /// Notes the next launch, and tells whether it may start early if its kernel waits for the earlier ones.
    pub fn admit(&self, blocks: u32) -> bool {
        let is_small = blocks <= self.small_grid;
        let follows_small_grid = self.follows_small_grid.swap(is_small, Ordering::Relaxed);
        self.supported && (is_small || !follows_small_grid)
    }

    /// Notes a launch of kernels whose grids are not known.
    pub fn admit_graph(&self) {
        self.follows_small_grid.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_shared_gpu_a_large_grid_never_starts_behind_a_small_one() {
        let grids = [8, 8, 9, 16, 1, 16];
        let shared = Overlap::with_support(true, 132, 8);
        assert_eq!(grids.map(|blocks| shared.admit(blocks)), [true, true, false, true, true, false]);
        shared.admit_graph();
        assert!(!shared.admit(16));
        let alone = Overlap::with_support(true, 132, 1);
        assert_eq!(grids.map(|blocks| alone.admit(blocks * 100)), [true; 6]);
    }
}
