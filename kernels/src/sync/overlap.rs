//! Starting a kernel while the one before it still runs, which hides the launch's latency.

use crate::arch::{thread, trace};
use crate::coop::Block;
use crate::memory::comm::DevComm;

/// Waits until the stream's earlier kernels have ended and their writes are visible.
///
/// A kernel that has this call may start before then, and so may the next one: CUDA calls that
/// programmatic dependent launch. Before sm_90, and on the CPU back end, kernels start in turn and
/// the call does nothing.
///
/// # Safety
///
/// Every thread of the kernel makes the call, before it touches global memory or opens a barrier or a mailbox.
#[doc(alias = "cudaGridDependencySynchronize")]
#[inline(always)]
#[track_caller]
pub unsafe fn await_earlier_kernels(comm: &DevComm) {
    let _line = trace::line();
    let is_small = Block::this().count() <= comm.0.small_grid;
    thread::await_earlier_kernels();
    // The next kernel holds its place while it waits, and a peer that shares the GPU may still need one.
    if is_small {
        thread::let_next_kernel_start();
    }
}

/// Lets the next kernel start early behind a grid of any size; [`await_earlier_kernels`] does so only
/// for a small one. It takes effect once every block has made the call or ended.
///
/// # Safety
///
/// This thread has called [`await_earlier_kernels`]. Where ranks share a GPU the next kernel may take
/// a peer's place on it, so the block has heard from every peer that it will wait for.
#[doc(alias = "cudaTriggerProgrammaticLaunchCompletion")]
#[inline(always)]
pub unsafe fn let_next_kernel_start() {
    thread::let_next_kernel_start();
}
