//! The bulk copy engine (TMA) of sm_90 and later, and the shared memory that it copies through.
//!
//! The contract of every call: one thread of the block uses the stages at a time; addresses are
//! global and 16-byte aligned; and `bytes` is a multiple of 16 that fits a stage.

use core::arch::{asm, global_asm};

use super::thread;
use crate::arch::{STAGE_BYTES, STAGES};

// Only kernels that use it are given this memory. Each stage has an 8-byte barrier, after all the data.
global_asm!(".shared .align 128 .b8 symfuse_bulk_stages[{}];", const STAGES * (STAGE_BYTES + 8));

pub struct Stages(u32);

impl Stages {
    /// Also shows the engine what this thread can see.
    #[inline(always)]
    pub unsafe fn open() -> Self {
        let address;
        // SAFETY: the barriers are in the variable, and nobody else uses them.
        unsafe {
            asm!("mov.u32 {}, symfuse_bulk_stages;", out(reg32) address, options(pure, nomem, nostack));
            for stage in 0..STAGES {
                asm!("mbarrier.init.shared.b64 [{}], 1;", in(reg32) Self(address).barrier(stage), options(nostack));
            }
            asm!("fence.proxy.async;", options(nostack));
        }
        Self(address)
    }

    /// Starts to fill a free stage.
    #[inline(always)]
    pub unsafe fn load(&mut self, stage: u32, source: u64, bytes: u32) {
        // SAFETY: see the module's contract.
        unsafe {
            asm!(
                "mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {bytes};",
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{data}], [{source}], {bytes}, [{barrier}];",
                barrier = in(reg32) self.barrier(stage), data = in(reg32) self.data(stage),
                source = in(reg64) source, bytes = in(reg32) bytes,
                options(nostack),
            );
        }
    }

    /// Waits for load number `turn` of a stage. It depends on no peer's progress, so it needs no deadline.
    #[inline(always)]
    pub unsafe fn await_load(&mut self, stage: u32, turn: u32) {
        let mut full = 0u32;
        while full == 0 {
            thread::keep_rolled();
            // SAFETY: see the module's contract.
            unsafe {
                asm!(
                    "{{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [{}], {}; selp.u32 {}, 1, 0, p; }}",
                    in(reg32) self.barrier(stage), in(reg32) turn % 2, out(reg32) full,
                    options(nostack),
                );
            }
        }
    }

    /// Starts to store a full stage.
    #[inline(always)]
    pub unsafe fn store(&mut self, stage: u32, destination: u64, bytes: u32) {
        // SAFETY: see the module's contract.
        unsafe {
            asm!(
                "cp.async.bulk.global.shared::cta.bulk_group [{}], [{}], {};",
                in(reg64) destination, in(reg32) self.data(stage), in(reg32) bytes,
                options(nostack),
            );
        }
    }

    /// Ends a batch of stores, and waits until the batches before it have freed their stages.
    #[inline(always)]
    pub unsafe fn end_batch(&mut self) {
        // SAFETY: waits for this thread's own copies.
        unsafe { asm!("cp.async.bulk.commit_group;", "cp.async.bulk.wait_group.read 1;", options(nostack)) }
    }

    /// Waits for all stores, which then count as this thread's own writes.
    #[inline(always)]
    pub unsafe fn close(self) {
        // SAFETY: all loads have been waited for, so the barriers are idle.
        unsafe {
            asm!("cp.async.bulk.wait_group 0;", "fence.proxy.async;", options(nostack));
            for stage in 0..STAGES {
                asm!("mbarrier.inval.shared.b64 [{}];", in(reg32) self.barrier(stage), options(nostack));
            }
        }
    }

    #[inline(always)]
    fn data(&self, stage: u32) -> u32 {
        self.0 + stage * STAGE_BYTES
    }

    #[inline(always)]
    fn barrier(&self, stage: u32) -> u32 {
        self.data(STAGES) + stage * 8
    }
}
