//! The launches that move no data: the one that takes a refused call's place, and those around NCCL's
//! kernels. [The kernel](symfuse_kernels::entries::Step) says what each does.

use std::collections::HashSet;
use std::mem::offset_of;
use std::sync::{Arc, Mutex};

use symfuse_kernels::abi::{BALLOT_PAIRS, Output, RankState, Signature};
use symfuse_kernels::entries::{Step, symfuse_control};

use super::call::{Collective, Transfer};
use super::network::{self, Message, Scope};
use super::operand::Place;
use super::operator::Reduction;
use super::{CALL, ReduceOp};
use crate::gpu::Stream;
use crate::rank::Rank;
use crate::sync::lock;
use crate::{DeviceCommunicator, Function, Grid, READY_MADE_PTX, Result};

pub(super) struct Control {
    function: Function<(Step,)>,
    bare: DeviceCommunicator,
    /// NCCL's kernels then run with nothing around them.
    is_unchecked: bool,
    seen: Mutex<HashSet<Sort>>,
}

/// All that NCCL picks a call's kernel and connections by: operation, type, operator, root and order of size.
#[derive(PartialEq, Eq, Hash)]
struct Sort(u8, &'static str, Option<(u8, bool)>, u32, Option<u32>);

impl Control {
    pub fn new(rank: &Arc<Rank>, is_unchecked: bool) -> Result<Self> {
        let function = Function::load_between_collectives(rank, symfuse_control, READY_MADE_PTX, None);
        Ok(Self {
            function: rank.all_succeed(CALL, function)?,
            bare: DeviceCommunicator::bare(rank),
            is_unchecked,
            seen: Mutex::default(),
        })
    }

    /// Shows the peers, on the desk of `within_node` or else in the next ballot, that a call was refused.
    pub fn refuse(&self, within_node: Option<&DeviceCommunicator>, stream: Option<Stream<'_>>) -> Result<()> {
        if within_node.is_none() && self.is_unchecked {
            return Ok(());
        }
        // SAFETY: the step touches only the rank's own state.
        unsafe { self.launch(within_node.unwrap_or(&self.bare), Step::REFUSE, Signature::default(), stream) }
    }

    /// Has `enqueue` launch a collective that uses NCCL.
    ///
    /// # Safety
    ///
    /// The signature's output lives until the stream has done the work.
    pub unsafe fn around_collective(
        &self,
        (collective, transfer): (Collective, &Transfer),
        signature: Signature,
        stream: Option<Stream<'_>>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.is_unchecked {
            return self.unwatched(enqueue);
        }
        // SAFETY: the same contract.
        let step = |step| unsafe { self.launch(&self.bare, step, signature, stream) };
        let &Transfer { element, reduction, root, bytes, .. } = transfer;
        let operator = reduction.map(|by| (by.op as u8, by.scalar.is_some()));
        let is_new =
            lock(&self.seen).insert(Sort(collective as u8, element.name, operator, root, bytes.checked_ilog2()));
        let end_stage = |stage| self.bare.rank.as_gpu().map_or(Ok(()), |gpu| gpu.end_stage(stage, is_new, stream));
        step(Step::PROPOSE)?;
        let rest = self.take_maximum(offset_of!(RankState, ballot), 2 * BALLOT_PAIRS, stream).and_then(|()| {
            step(Step::COMPARE)?;
            end_stage(1)?;
            enqueue()?;
            end_stage(2)?;
            step(Step::CONFIRM)?;
            self.take_maximum(offset_of!(RankState, verdict), 1, stream)?;
            step(Step::CONCLUDE)
        });
        // SAFETY: the same contract.
        rest.inspect_err(|cause| unsafe { self.break_off(cause, signature, stream) })
    }

    /// Runs sends and receives side by side. Comparing them would need messages in an order that a
    /// peer which groups its calls differently cannot follow. The desks of `node` tell a receiver that
    /// a sender has given up, and may have passed on anything.
    ///
    /// # Safety
    ///
    /// The messages' buffers have their lengths, and live until the streams have done the work.
    pub unsafe fn exchange(&self, node: Option<&DeviceCommunicator>, messages: &[Message<'_>]) -> Result<()> {
        // SAFETY: the same contract.
        let enqueue = || unsafe { network::exchange(&self.bare.rank, messages) };
        let Some(&(_, _, first)) = messages.first().filter(|_| !self.is_unchecked) else {
            return self.unwatched(enqueue);
        };
        let to = |output| Signature { hash: 1, output, ..Signature::default() };
        let receives = messages.iter().filter_map(|&(_, Transfer { recv, bytes, .. }, stream)| {
            Some((to(Output { address: recv?.address, bytes, keeps_own_part: 0 }), stream))
        });
        let only_sends = receives.clone().next().is_none().then_some((to(Output::default()), first));
        // SAFETY: the same contract.
        unsafe {
            self.launch(&self.bare, Step::BEGIN, Signature::default(), first)?;
            let enqueued = enqueue();
            let (mut ends, last) = (receives.chain(only_sends), node.unwrap_or(&self.bare));
            enqueued.and(ends.try_for_each(|(signature, stream)| self.launch(last, Step::END, signature, stream)))
        }
    }

    fn unwatched(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        self.bare.rank.as_gpu().inspect(|gpu| gpu.leave_nccl_unwatched());
        enqueue()
    }

    /// The peers are in the middle of the call, so the rank cannot go on.
    unsafe fn break_off(&self, cause: &crate::Error, signature: Signature, stream: Option<Stream<'_>>) {
        self.bare.rank.health().fail(cause.clone());
        // SAFETY: the same contract.
        let _ = unsafe { self.launch(&self.bare, Step::END, signature, stream) };
    }

    /// All-reduces words of the rank's state.
    fn take_maximum(&self, offset: usize, words: usize, stream: Option<Stream<'_>>) -> Result<()> {
        let (rank, maximum) = (&self.bare.rank, Some(Reduction::of::<u64>(ReduceOp::Max)));
        let place = Place::plain(rank.state_address() + offset as u64);
        let transfer = Transfer::step(place, place, 8 * words as u64, maximum);
        // SAFETY: the words are in the state, which outlives the rank's kernels.
        unsafe { network::collective(rank, Scope::World, Collective::AllReduce, &transfer, stream) }
    }

    /// It launches on a rank that has failed too, as the last step must run all the same.
    unsafe fn launch(
        &self,
        dev_comm: &DeviceCommunicator,
        step: Step,
        signature: Signature,
        stream: Option<Stream<'_>>,
    ) -> Result<()> {
        // The threads are there to poison the output.
        let threads = if self.bare.rank.as_gpu().is_some() { 256 } else { 4 };
        // SAFETY: the caller's output is live, and the grid suits the kernel.
        unsafe {
            self.function.launch_unchecked(stream, dev_comm, signature, Grid::new(1, threads).barriers(0), (step,))
        }
    }
}
