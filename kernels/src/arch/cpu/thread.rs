//! A thread's place in the grid, group synchronisation and the clock.

pub use core::convert::{identity as opaque, identity as opaque_32, identity as pinned, identity as pinned_32};

use symfuse_simulator::thread as simulated;
pub use symfuse_simulator::thread::{
    block_index, block_shape, dynamic_shared as shared, fault_sink, grid_shape, relax, static_shared as warp_slots,
    stop as exit, stop as trap, thread_index,
};

// These are `unsafe` because the GPU's are.

pub unsafe fn sync_block() {
    simulated::vote_warps(0, block_shape().iter().product(), true);
}

pub unsafe fn vote_block(vote: bool) -> bool {
    simulated::vote_warps(0, block_shape().iter().product(), vote)
}

pub unsafe fn sync_warps(id: u32, threads: u32) {
    simulated::vote_warps(id, threads, true);
}

pub unsafe fn vote_warps(id: u32, threads: u32, vote: bool) -> bool {
    simulated::vote_warps(id, threads, vote)
}

pub unsafe fn sync_lanes(mask: u32) {
    simulated::vote_lanes(mask, true);
}

pub unsafe fn vote_lanes(mask: u32, vote: bool) -> bool {
    simulated::vote_lanes(mask, vote)
}

pub unsafe fn shuffle(mask: u32, value: u32, from: u32) -> u32 {
    simulated::shuffle(mask, value, from)
}

pub fn now_ns() -> u64 {
    symfuse_simulator::running_time().as_nanos() as u64
}

pub fn keep_rolled() {}

pub fn await_earlier_kernels() {}

pub fn let_next_kernel_start() {}
