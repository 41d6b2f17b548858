//! The launches that move no data: the comparison of the ranks' calls, a refused call's notice, and the
//! end that poisons. [The kernel](Step) says what each does.

use std::mem::offset_of;
use std::sync::Arc;

use symfuse_kernels::abi::{COMPARISON_PAIRS, RankState, Signature, Step};
use symfuse_kernels::{ElementType, ReduceOp};

use crate::backend::rank::Rank;
use crate::{DeviceCommunicator, Function, Grid, Reduction, Result, Stream, Transfer};

/// The contract of every call: a signature's output lives until the stream has done the work.
pub(super) struct Control {
    function: Function<(Step,)>,
    /// For the steps around NCCL's kernels, which need no device API.
    pub bare: DeviceCommunicator,
}

impl Control {
    pub fn new(rank: &Arc<Rank>, function: Function<(Step,)>) -> Self {
        Self { function, bare: DeviceCommunicator::bare(rank) }
    }

    /// It launches on a rank that has failed too, as a call's last step must run all the same.
    pub unsafe fn launch(
        &self,
        dev_comm: &DeviceCommunicator,
        step: Step,
        signature: Signature,
        stream: Option<Stream<'_>>,
    ) -> Result<()> {
        let grid = Grid::new(1, self.bare.rank.device.helper_threads()).barriers(0);
        // SAFETY: the same contract, and the grid suits the kernel.
        unsafe { self.function.enqueue(stream, dev_comm, signature, grid, (step,)) }
    }

    /// Has the ranks reduce `words` of their state between two steps.
    unsafe fn compare(
        &self,
        [before, after]: [Step; 2],
        [offset, words]: [usize; 2],
        signature: Signature,
        stream: Option<Stream<'_>>,
    ) -> Result<()> {
        let (device, reduction) = (&self.bare.rank.device, Some(Reduction::new(ReduceOp::Max, ElementType::U64)));
        let state = Some(device.state_address() + offset as u64);
        let transfer = Transfer { reduction, send: state, recv: state, bytes: 8 * words as u64, ..Transfer::default() };
        // SAFETY: the same contract. The words are in the state, which outlives the rank's kernels.
        unsafe {
            self.launch(&self.bare, before, signature, stream)?;
            device.transfer(&[(transfer, stream)])?;
            self.launch(&self.bare, after, signature, stream)
        }
    }

    /// Begins a call through NCCL, whose kernels then have a deadline.
    pub unsafe fn compare_calls(&self, signature: Signature, stream: Option<Stream<'_>>) -> Result<()> {
        let words = [offset_of!(RankState, comparison), 2 * COMPARISON_PAIRS];
        // SAFETY: the same contract.
        unsafe { self.compare([Step::PROPOSE, Step::COMPARE], words, signature, stream) }
    }

    /// Ends one. A rank whose NCCL is aborted passes on whatever it holds, so all must have done their part.
    pub unsafe fn compare_health(&self, signature: Signature, stream: Option<Stream<'_>>) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.compare([Step::CONFIRM, Step::CONCLUDE], [offset_of!(RankState, verdict), 1], signature, stream) }
    }
}
