//! Kernels for the tools that are no reduction: atomics, signals, grid barriers, groups, slices and maths.

pub mod atomics;
pub mod groups;
pub mod numbers;
pub mod phases;
pub mod replays;
pub mod waits;

use symfuse_kernels::{Block, Coop};

/// This thread's index in the grid.
#[inline(always)]
fn own_index() -> u32 {
    Block::this().index() * Block::this().size() + Block::this().thread_rank()
}
