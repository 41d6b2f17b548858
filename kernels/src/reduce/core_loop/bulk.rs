//! A copy whose body the bulk engine moves, through a ring of stages in shared memory.

use core::ops::Range;

use super::work::Plain;
use super::{Call, Turn};

use crate::arch::bulk::Stages;
use crate::arch::{STAGE_BYTES, STAGES, thread, trace};
use crate::coop::Coop;
use crate::memory::operand::Destination;
use crate::memory::pointer::Pointer;
use crate::types::count::Count;
use crate::types::element::Element;
use crate::types::op::Sum;

/// [`lsa_copy`](crate::lsa_copy) by the GPU's bulk copy engine (TMA), from sm_90 on. One thread
/// comes close to a whole block's bandwidth, so the rest of the block is free to compute.
///
/// The group's first thread drives the engine, and returns when the data has been written. The
/// engine needs all pointers to agree modulo 16 bytes; otherwise the group's own threads copy, at
/// their speed. A kernel with this call takes 48 KiB of shared memory.
///
/// # Safety
///
/// The [contract of the primitives](crate#the-contract-of-the-primitives). All pointers
/// are to global memory, and one group of a block makes this call at a time.
#[inline(always)]
#[track_caller]
pub unsafe fn lsa_bulk_copy<T: Element>(
    coop: impl Coop,
    source: *const T,
    destination: impl Destination<T>,
    count: impl Count,
) {
    let _line = trace::line();
    let call = Call::new(coop.unroll::<8>(), Turn::ALONE, source, destination, Plain(Sum));
    let Some(cut) = call.cut(count.widen()) else { return };
    // SAFETY: the edges and the body share out the caller's range.
    unsafe {
        call.edges(cut.body.clone(), cut.bytes);
        if !cut.aligned {
            call.misaligned_body(cut.body);
        } else if coop.thread_rank() == 0 {
            call.body_in_bulk(cut.body);
        }
    }
}

impl<T: Element, C: Coop, D: Destination<T>> Call<T, C, *const T, D, Plain<Sum>> {
    /// # Safety
    ///
    /// All pointers are aligned in `body`.
    #[inline(always)]
    unsafe fn body_in_bulk(&self, body: Range<u64>) {
        // One stage is left for the stores that are still being read from it.
        const AHEAD: u64 = (STAGES as u64 - 1) * STAGE_BYTES as u64;
        let bytes_at = |offset: u64| (body.end - offset).min(STAGE_BYTES.into()) as u32;
        let (mut loaded, mut stored) = (body.start, body.start);
        let (mut load_stage, mut store_stage, mut turn) = (0, 0, 0);
        let next = |stage: u32| if stage + 1 < STAGES { stage + 1 } else { 0 };
        // SAFETY: each part of the body is loaded into a free stage, waited for, and then stored.
        unsafe {
            let mut stages = Stages::open();
            while stored < body.end {
                thread::keep_rolled();
                while loaded < body.end.min(stored + AHEAD) {
                    thread::keep_rolled();
                    stages.load(load_stage, self.sources.address() + loaded, bytes_at(loaded));
                    (loaded, load_stage) = (loaded + u64::from(STAGE_BYTES), next(load_stage));
                }
                stages.await_load(store_stage, turn);
                self.for_each_destination(|to| stages.store(store_stage, to.address() + stored, bytes_at(stored)));
                stages.end_batch();
                (stored, store_stage) = (stored + u64::from(STAGE_BYTES), next(store_stage));
                turn += u32::from(store_stage == 0);
            }
            stages.close();
        }
    }
}
