//! The ready-made fused kernels. `symfuse::Collectives` launches them, and is their interface: this
//! crate's items may change in any release.
//!
//! They are a crate of their own so that they can use only what a user's kernels can.
//!
//! Their contract: all ranks launch alike, with a barrier and a mailbox for each block; the ranges
//! that the parameters describe are valid and disjoint; and nothing else uses them meanwhile.

#![no_std]
#![doc(hidden)]
#![allow(missing_docs)]

pub mod rms_norm;
pub mod scaled_sum;

use symfuse_kernels::{Block, DevComm, LsaBarrier, Timeout, await_earlier_kernels, let_next_kernel_start};

/// The most threads in a block.
pub const THREADS: u32 = 512;

/// Returns once all ranks' earlier kernels have ended.
///
/// # Safety
///
/// Every thread makes this call first.
#[inline(always)]
unsafe fn meet_peers(comm: &DevComm) -> Result<LsaBarrier<Block>, Timeout> {
    // SAFETY: the same contract, and after the wait this block's peers are running.
    unsafe {
        await_earlier_kernels(comm);
        let mut barrier = LsaBarrier::open(Block::this(), comm, Block::this().index());
        barrier.meet()?;
        if comm.allows_overlap() {
            let_next_kernel_start();
        }
        Ok(barrier)
    }
}

/// Declares entries that have one parameter, and for the host a list of them. `$poison` is for the outputs
/// besides the one that the host names in the launch.
macro_rules! entries {
    ($list:ident: $parameter:ty, $poison:expr; $($name:ident = $body:expr;)*) => {
        symfuse_kernels::kernel! {$(
            #[max_threads(crate::THREADS)]
            unsafe fn $name(comm: symfuse_kernels::DevComm, call: $parameter) -> Result<(), symfuse_kernels::Timeout> {
                // SAFETY: the launch keeps the crate's contract.
                unsafe { $body(&comm, call).inspect_err(#[inline(always)] |_| $poison(call)) }
            }
        )*}

        #[cfg(not(target_arch = "nvptx64"))]
        pub const $list: &[symfuse_kernels::Kernel<($parameter,)>] = &[$($name),*];
    };
}

pub(crate) use entries;
