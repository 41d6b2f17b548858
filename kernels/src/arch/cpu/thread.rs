//! A thread's place in the grid, group synchronisation and the clock.

pub use core::convert::{
    identity as opaque, identity as opaque_32, identity as pinned, identity as pinned_32, identity as zero_or_not,
};

use super::simulated;
pub use super::simulated::{
    await_earlier_kernels, block_index, block_shape, dynamic_shared as shared, dynamic_shared_bytes as shared_bytes,
    fault_sink, grid_shape, raw_dynamic_shared as raw_shared, relax, static_shared as warp_slots, stop as exit,
    stop as exit_after_panic, stop as trap, thread_index,
};

use crate::arch::trace;

pub fn thread_slots() -> u64 {
    warp_slots() + 256
}

// These are `unsafe` because the GPU's are.

#[track_caller]
pub unsafe fn sync_block() {
    let _line = trace::line();
    simulated::vote_warps(0, block_shape().iter().product(), true);
}

#[track_caller]
pub unsafe fn vote_block(vote: bool) -> bool {
    let _line = trace::line();
    simulated::vote_warps(0, block_shape().iter().product(), vote)
}

#[track_caller]
pub unsafe fn sync_warps(id: u32, threads: u32) {
    let _line = trace::line();
    simulated::vote_warps(id, threads, true);
}

#[track_caller]
pub unsafe fn vote_warps(id: u32, threads: u32, vote: bool) -> bool {
    let _line = trace::line();
    simulated::vote_warps(id, threads, vote)
}

#[track_caller]
pub unsafe fn sync_lanes(mask: u32) {
    let _line = trace::line();
    simulated::vote_lanes(mask, true);
}

#[track_caller]
pub unsafe fn vote_lanes(mask: u32, vote: bool) -> bool {
    let _line = trace::line();
    simulated::vote_lanes(mask, vote)
}

/// Here a lane sleeps until what it polls changes, so one that has all must not poll again.
pub unsafe fn in_step(is_over: bool) -> bool {
    is_over
}

pub unsafe fn shuffle(mask: u32, value: u32, from: u32) -> u32 {
    simulated::shuffle(mask, value, from)
}

pub unsafe fn shuffle_across(mask: u32, value: u32, flips: u32) -> u32 {
    simulated::shuffle(mask, value, (crate::arch::thread_number() % 32) ^ flips)
}

pub unsafe fn ballot(mask: u32, vote: bool) -> u32 {
    simulated::ballot(mask, vote)
}

pub unsafe fn print(line: &str) {
    simulated::print(line);
}

pub fn now_ns() -> u64 {
    simulated::now().as_nanos() as u64
}

pub fn keep_rolled() {}

pub fn keep_loads_ahead() {}

pub fn keep_work_ahead() {}

pub fn let_next_kernel_start() {}
