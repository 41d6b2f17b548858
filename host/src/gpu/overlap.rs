//! Which launches may start before the stream's earlier kernels have ended.
//!
//! A kernel that starts early holds its place on the GPU while it waits. If ranks share the GPU, two
//! kernels of one rank must not crowd out a peer's, for which the first of them is waiting. So only
//! a small grid lets the next kernel start at once, and only another small grid takes that up.

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) struct Overlap {
    /// The most blocks of which a rank has room for two grids.
    pub small_grid: u32,
    follows_small_grid: AtomicBool,
}

impl Overlap {
    pub fn new(multiprocessors: u32, ranks_on_device: u32) -> Self {
        let small_grid = if ranks_on_device == 1 { u32::MAX } else { multiprocessors / ranks_on_device / 2 };
        Self { small_grid, follows_small_grid: AtomicBool::new(false) }
    }

    /// Notes the next launch on the rank's stream, and tells whether it would be safe to start it early.
    /// Whatever follows a kernel that waits for no peer can crowd out nothing that it needs.
    pub fn has_room_for(&self, blocks: u32, waits_for_peers: bool) -> bool {
        let is_small = blocks <= self.small_grid;
        !self.follows_small_grid.swap(is_small && waits_for_peers, Ordering::Relaxed) || is_small
    }

    /// The same for a graph or another stream, whose neighbouring kernels are not known.
    pub fn has_room_for_any(&self) -> bool {
        self.follows_small_grid.store(true, Ordering::Relaxed);
        self.small_grid == u32::MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_shared_gpu_a_large_grid_never_starts_behind_a_small_one() {
        let grids = [8, 8, 9, 16, 1, 16];
        let shared = Overlap::new(132, 8);
        assert_eq!(grids.map(|blocks| shared.has_room_for(blocks, true)), [true, true, false, true, true, false]);
        assert!(!shared.has_room_for_any());
        assert!(!shared.has_room_for(16, true));
        assert!(shared.has_room_for(1, false) && shared.has_room_for(16, true));
        let alone = Overlap::new(132, 1);
        assert_eq!(grids.map(|blocks| alone.has_room_for(blocks * 100, true)), [true; 6]);
        assert!(alone.has_room_for_any());
    }
}
