//! The kernels that `symfuse-moe` launches. They use only the public API of [`symfuse_kernels`].
//!
//! Their contract: all ranks make the same calls; blocks are whole warps, with [`SHARED_BYTES`]; the ranges that the
//! parameters describe are valid and disjoint; and nothing else uses them meanwhile. What they find in a caller's buffer,
//! they check.

#![no_std]

pub mod all_to_all;
pub mod combine;
pub mod deliver;
pub mod dispatch;
pub mod give_back;
mod labels;
pub mod link;
mod quantise;
pub mod routes;
pub mod slots;
mod strip;
mod work;

pub use quantise::SCALE_GROUP;

symfuse_kernels::support_kernels!();

/// The most threads in a block.
pub const THREADS: u32 = 512;
/// The most experts that a token picks. Each has a lane of a warp.
pub const MAX_TOP_K: u32 = 16;
/// The most experts. Each has a word of shared memory.
pub const MAX_EXPERTS: u32 = 1024;
/// The shared memory of a block.
pub const SHARED_BYTES: u32 = 4 * MAX_EXPERTS;
