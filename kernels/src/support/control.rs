//! The steps of a call that move no data. Those around NCCL's kernels give them what ours have in
//! themselves: a deadline, the check that the ranks agree, and an end that shows a failure.
//!
//! The ranks compare their calls by an all-reduce with `Max`, whose size is the same whatever the calls are.
//! Each pair in it has a key above a value, and the key's complement above the same value. So the
//! result has the values of a rank with the largest key, and of one with the smallest.
//!
//! A rank whose NCCL is aborted passes on whatever it holds, and its peers' kernels end as if all were
//! well. So a second all-reduce follows the call, and must give the collective's own number.

use core::mem::offset_of;

use crate::abi::{self, COMPARISON_PAIRS, FaultRecord, RankState, SIGNATURE_WORDS, Status, Step};
use crate::arch::{memory, unrolled};
use crate::coop::{Block, Coop};
use crate::fault::{self, FaultKind, Timeout};
use crate::memory::comm::DevComm;
use crate::sync::barrier::LsaBarrier;
use crate::sync::call_check;

/// The high half of the verdict of a rank that has failed. Its low half is the rank.
const HAS_FAILED: u64 = 0xdead_ffff;

impl Step {
    /// The body of the control kernel.
    ///
    /// # Safety
    ///
    /// The grid is one block, all of which makes the call, and the host watches the launch's sink.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    pub unsafe fn run(self, comm: &DevComm) -> Result<(), Timeout> {
        let block = Block::this();
        // SAFETY: the whole block is at the barrier or the sync, and one thread takes any other step.
        unsafe {
            if self == Self::MEET {
                let mut barrier = LsaBarrier::open(block, comm, 0);
                barrier.meet()?;
                return barrier.sync();
            }
            block.all_ok(if block.thread_rank() == 0 { take(&comm.0, self) } else { Ok(()) })
        }
    }
}

/// The address of a field of the rank's state.
macro_rules! state {
    ($comm:ident.$field:ident) => {
        $comm.fault_sink + offset_of!(RankState, $field) as u64
    };
}

#[inline(always)]
unsafe fn take(comm: &abi::DevComm, step: Step) -> Result<(), Timeout> {
    let sink = comm.fault_sink;
    // SAFETY: a watched sink starts a rank's state, and its record a status.
    unsafe {
        let running = fault::record_of(sink) + offset_of!(Status, nccl_call) as u64;
        if matches!(step, Step::BEGIN | Step::PROPOSE) {
            memory::store_flag(running, memory::add_to_flag(state!(comm.nccl_calls), 1) << 1 | 1);
        }
        match step {
            Step::REFUSE if comm.check_base != 0 => call_check::post_refusal(comm),
            Step::REFUSE => _ = memory::add_to_flag(state!(comm.refusals), 1),
            Step::PROPOSE => propose(comm),
            Step::COMPARE => compare(comm),
            Step::CONFIRM => {
                let (well, failed) = (number(comm).into(), HAS_FAILED << 32 | u64::from(comm.rank));
                memory::store_bits(
                    state!(comm.verdict),
                    8,
                    if fault::recorded_kind(sink) == 0 { well } else { failed },
                );
            }
            Step::CONCLUDE => match memory::load_bits(state!(comm.verdict), 8) {
                verdict if verdict == u64::from(number(comm)) => {}
                verdict => {
                    let kind = if verdict >> 32 == HAS_FAILED { FaultKind::PeerFailed as u32 } else { abi::CORRUPTED };
                    fault::record(sink, kind, [verdict & 0xffff_ffff, 0], |_| {});
                }
            },
            Step::END if comm.check_base != 0 && comm.signature.output.bytes != 0 => {
                if let Some(peer) = (0..comm.resources.lsa_size).find(|&peer| call_check::failure_flag(comm, peer) != 0)
                {
                    fault::raise_to(sink, FaultKind::PeerFailed, [comm.world_rank_of(peer).into(), 0]);
                }
            }
            _ => {}
        }
        if matches!(step, Step::CONCLUDE | Step::END) {
            memory::store_flag(running, 0);
            if fault::recorded_kind(sink) != 0 {
                // The cause is there already. This fails the kernels that follow.
                fault::record(sink, abi::FAILED_ON_HOST, [0; 2], |_| {});
                return Err(Timeout);
            }
        }
    }
    Ok(())
}

/// That of the collective, which is the same on all ranks.
#[inline(always)]
unsafe fn number(comm: &abi::DevComm) -> u32 {
    // SAFETY: the counter is in the rank's state.
    unsafe { memory::load_flag::<false>(state!(comm.collectives)) }
}

#[inline(always)]
fn pair(comm: &abi::DevComm, index: usize) -> [u64; 2] {
    [0, 8].map(|side| state!(comm.comparison) + (16 * index + side) as u64)
}

#[inline(always)]
unsafe fn propose(comm: &abi::DevComm) {
    // SAFETY: the comparison and the counters are in the rank's state.
    unsafe {
        let number = memory::add_to_flag(state!(comm.collectives), 1).wrapping_add(1);
        let refusals = memory::load_flag::<false>(state!(comm.refusals));
        unrolled!(index < COMPARISON_PAIRS => {
            let (key, value) = match index {
                0 => (number, number),
                1 => (refusals, comm.rank),
                2 => (comm.signature.hash, comm.rank),
                _ => {
                    let half = index.saturating_sub(3);
                    (comm.signature.hash, (comm.signature.words[half / 2] >> (32 * (half % 2))) as u32)
                }
            };
            let [largest, smallest] = pair(comm, index);
            memory::store_bits(largest, 8, u64::from(key) << 32 | u64::from(value));
            memory::store_bits(smallest, 8, u64::from(!key) << 32 | u64::from(value));
        });
    }
}

#[inline(always)]
unsafe fn compare(comm: &abi::DevComm) {
    // SAFETY: the comparison is in the rank's state, and the record has room for two signatures.
    unsafe {
        let read = |index: usize| pair(comm, index).map(|address| memory::load_bits(address, 8));
        let keys_differ = |[largest, smallest]: [u64; 2]| (largest >> 32) as u32 != !(smallest >> 32) as u32;
        let values = |pair: [u64; 2]| pair.map(|word| word & 0xffff_ffff);
        let [newest, oldest] = values(read(0));
        let (kind, ranks) = if newest != oldest || newest != u64::from(number(comm)) {
            (abi::CORRUPTED, [0; 2])
        } else if keys_differ(read(1)) {
            (abi::REFUSED, values(read(1)))
        } else if keys_differ(read(2)) {
            (abi::MISMATCH, values(read(2)))
        } else {
            return;
        };
        fault::record(
            comm.fault_sink,
            kind,
            ranks,
            #[inline(always)]
            |record| {
                unrolled!(word < SIGNATURE_WORDS => {
                    let at = record + (offset_of!(FaultRecord, signatures) + 16 * word) as u64;
                    let (low, high) = (values(read(3 + 2 * word)), values(read(4 + 2 * word)));
                    memory::store_bits(at, 8, high[0] << 32 | low[0]);
                    memory::store_bits(at + 8, 8, high[1] << 32 | low[1]);
                });
            },
        );
    }
}
