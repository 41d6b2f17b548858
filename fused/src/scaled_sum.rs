//! Reduce-scatter, scale and cast.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::{
    Block, DevComm, Element, F8E4M3, F8E5M2, Sum, SymPtr, Timeout, bf16, f16, hooks, lsa_reduce_map_copy,
};

use crate::{entries, meet_peers};

/// The blocks' parts start at multiples of this many elements, which keeps their alignment.
const PART_ALIGNMENT: u64 = 256;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ScaledSum {
    /// This rank's block, on every rank.
    pub from: SymPtr<u8>,
    pub to: u64,
    pub count: u64,
    pub scale: f32,
    pub reserved: u32,
}

#[inline(always)]
unsafe fn run<T: Element<Wide = f32>, U: Element<Wide = f32>>(comm: &DevComm, call: ScaledSum) -> Result<(), Timeout> {
    let block = Block::this();
    let part = call.count.div_ceil(PART_ALIGNMENT * u64::from(block.count().max(1))) * PART_ALIGNMENT;
    let start = call.count.min(u64::from(block.index()) * part);
    let (from, to) = (call.from.cast::<T>().add(start), (call.to as *mut U).wrapping_add(start as usize));
    let scaled = hooks(Sum).after(|sum: f32, _| sum * call.scale);
    // SAFETY: the blocks' parts are disjoint, and the barriers fence them off from the peers' other kernels.
    unsafe {
        let mut barrier = meet_peers(comm)?;
        lsa_reduce_map_copy(block, from.over(comm), to, scaled, part.min(call.count - start));
        barrier.sync()
    }
}

// The names have the sources' type and then the result's.
entries! {
    ENTRIES: ScaledSum, |_| ();
    symfuse_scaled_sum_f32_f32 = run::<f32, f32>;
    symfuse_scaled_sum_f32_f16 = run::<f32, f16>;
    symfuse_scaled_sum_f32_bf16 = run::<f32, bf16>;
    symfuse_scaled_sum_f32_e4m3 = run::<f32, F8E4M3>;
    symfuse_scaled_sum_f32_e5m2 = run::<f32, F8E5M2>;
    symfuse_scaled_sum_f16_f32 = run::<f16, f32>;
    symfuse_scaled_sum_f16_f16 = run::<f16, f16>;
    symfuse_scaled_sum_f16_bf16 = run::<f16, bf16>;
    symfuse_scaled_sum_f16_e4m3 = run::<f16, F8E4M3>;
    symfuse_scaled_sum_f16_e5m2 = run::<f16, F8E5M2>;
    symfuse_scaled_sum_bf16_f32 = run::<bf16, f32>;
    symfuse_scaled_sum_bf16_f16 = run::<bf16, f16>;
    symfuse_scaled_sum_bf16_bf16 = run::<bf16, bf16>;
    symfuse_scaled_sum_bf16_e4m3 = run::<bf16, F8E4M3>;
    symfuse_scaled_sum_bf16_e5m2 = run::<bf16, F8E5M2>;
}
