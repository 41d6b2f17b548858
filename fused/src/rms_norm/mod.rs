//! All-reduce, residual add and RMSNorm.
//!
//! Every rank normalises every token itself, with its own residual and weight. So the links carry no
//! more than an all-reduce's bytes, and the result is that of the separate steps.
//!
//! A row is cut into segments, each of which one warp takes. The entries differ in how
//! the sums get there, and in how a row's warps share their totals.

mod pushed;
mod rows;
mod run;

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::{Block, SymPtr, bf16, f16, poison};

pub use self::rows::{ROW_SHARED_BYTES, SEGMENTS_PER_WARP};
pub use self::run::SEGMENT;
use crate::entries;

/// The output has the input's type.
pub const UNQUANTISED: u32 = 0;
/// The output is e4m3, multiplied by [`Norm::inverse_scale`].
pub const STATIC_SCALE: u32 = 1;
/// The output is e4m3, in units that are chosen for each token and stored to [`Norm::scales`].
pub const SCALE_PER_TOKEN: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Norm {
    /// Only a pull and a pair need it to be in a real window.
    pub input: SymPtr<u8>,
    /// Where a pull keeps the sums of `share` runs for each block.
    pub sums: SymPtr<u8>,
    pub residual: u64,
    pub weight: u64,
    pub output: u64,
    pub scales: u64,
    /// A launch has fewer than 2^31 elements.
    pub tokens: u32,
    pub hidden: u32,
    pub epsilon: f32,
    pub inverse_hidden: f32,
    pub inverse_scale: f32,
    pub format: u32,
    /// The tokens that a block takes, or the segments if they are spread.
    pub per_block: u32,
    /// A row goes to this many warps, a power of two, with 2, 4 or 8 segments for each. If they
    /// are spread, these are the warps that use the mailbox.
    pub row_warps: u32,
    pub per_warp: u32,
    /// In a pull, how many of a block's runs each rank sums.
    pub share: u32,
    /// In a push, 1 or 2.
    pub shots: u32,
    pub reserved: u32,
}

/// # Safety
///
/// `norm` is the launch's.
#[inline(always)]
unsafe fn poison_residual_and_scales(norm: Norm) {
    let scales = if norm.format == SCALE_PER_TOKEN { norm.tokens } else { 0 };
    // SAFETY: the launch has these tokens, and no peer reads either buffer.
    unsafe {
        poison(Block::this(), norm.residual as *mut u16, (norm.tokens * norm.hidden).into());
        poison(Block::this(), norm.scales as *mut f32, scales.into());
    }
}

// The aligned entries need every row of every buffer to start at a multiple of 16 bytes, or 8 for fp8.
entries! {
    ENTRIES: Norm, poison_residual_and_scales;
    symfuse_spread_rms_norm_f16 = pushed::spread::<f16, false>;
    symfuse_spread_rms_norm_bf16 = pushed::spread::<bf16, false>;
    symfuse_spread_aligned_rms_norm_f16 = pushed::spread::<f16, true>;
    symfuse_spread_aligned_rms_norm_bf16 = pushed::spread::<bf16, true>;
    symfuse_push_rms_norm_f16 = pushed::whole::<f16, false>;
    symfuse_push_rms_norm_bf16 = pushed::whole::<bf16, false>;
    symfuse_push_aligned_rms_norm_f16 = pushed::whole::<f16, true>;
    symfuse_push_aligned_rms_norm_bf16 = pushed::whole::<bf16, true>;
    symfuse_pull_rms_norm_f16 = rows::pulled::<f16, false>;
    symfuse_pull_rms_norm_bf16 = rows::pulled::<bf16, false>;
    symfuse_pull_aligned_rms_norm_f16 = rows::pulled::<f16, true>;
    symfuse_pull_aligned_rms_norm_bf16 = rows::pulled::<bf16, true>;
    symfuse_pair_rms_norm_f16 = rows::paired::<f16, false>;
    symfuse_pair_rms_norm_bf16 = rows::paired::<bf16, false>;
    symfuse_pair_aligned_rms_norm_f16 = rows::paired::<f16, true>;
    symfuse_pair_aligned_rms_norm_bf16 = rows::paired::<bf16, true>;
    symfuse_local_rms_norm_f16 = rows::local::<f16, false>;
    symfuse_local_rms_norm_bf16 = rows::local::<bf16, false>;
    symfuse_local_aligned_rms_norm_f16 = rows::local::<f16, true>;
    symfuse_local_aligned_rms_norm_bf16 = rows::local::<bf16, true>;
}
