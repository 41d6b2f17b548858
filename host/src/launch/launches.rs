//! A checked call's launches, and what goes around them.

use std::cell::Cell;

use symfuse_kernels::abi::{self, Step};

use crate::common::signature::Signed;
use crate::{
    Args, DeviceCommunicator, Error, Executor, Function, Grid, Result, Side, Signature, Stream, Transfer, require,
};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    /// Nothing is enqueued.
    Checking,
    /// The stream follows the rank's earlier calls, and only the staging memory may have been written.
    Ordered,
    /// The peers count on the call, so it can no longer be refused.
    Committed,
}

/// A call that is being enqueued. Its buffers live until the stream has done the work.
pub(super) struct Running<'a> {
    pub executor: &'a Executor,
    pub stream: Option<Stream<'a>>,
    has_peers: bool,
    /// That of the operation and its fields alone.
    kind: u32,
    signed: Cell<Signed>,
    /// What the kernels poison.
    output: Cell<abi::Output>,
    stage: Cell<Stage>,
}

/// The way to launch a [`Call`](crate::Call)'s kernels, in its order and with its signature.
#[derive(Clone, Copy)]
pub struct Launches<'a> {
    pub(super) call: &'a Running<'a>,
    pub(super) stream: Option<Stream<'a>>,
    /// Whether later launches of the call will poison its output if this one fails.
    pub(super) is_early: bool,
    pub(super) buffers: &'a [Side],
    /// The name of one of them that peers need and cannot reach.
    pub(super) unstaged: Option<&'static str>,
}

fn output_of(side: &Side) -> abi::Output {
    abi::Output { address: side.place.local(), bytes: side.bytes(), keeps_own_part: 0 }
}

impl<'a> Running<'a> {
    pub fn new(executor: &'a Executor, signed: Signed, stream: Option<Stream<'a>>, has_peers: bool) -> Self {
        let (kind, signed, stage) = (signed.hash(), signed.into(), Stage::Checking.into());
        Self { executor, stream, has_peers, kind, signed, output: Cell::default(), stage }
    }

    pub fn launches(&'a self, signed: Signed, sides: &'a [Side]) -> Launches<'a> {
        self.signed.set(signed);
        self.output.set(sides.iter().find(|side| side.is_poisoned).map(output_of).unwrap_or_default());
        Launches { call: self, stream: self.stream, is_early: false, buffers: sides, unstaged: None }.staging(&[])
    }

    fn signature(&self) -> abi::Signature {
        self.signed.get().for_launch(self.output.get())
    }

    fn is_checked_through_nccl(&self) -> bool {
        self.has_peers && self.executor.options.through_nccl && !self.executor.options.unchecked_nccl
    }

    pub fn order(&self) -> Result<()> {
        if self.stage.get() == Stage::Checking {
            self.executor.rank.device.follow_calls(self.stream)?;
            self.stage.set(Stage::Ordered);
        }
        Ok(())
    }

    fn commit(&self) -> Result<()> {
        self.order()?;
        let device = &self.executor.rank.device;
        if self.stage.replace(Stage::Committed) == Stage::Committed || !self.has_peers {
            return Ok(());
        }
        device.begin_call();
        if self.is_checked_through_nccl() {
            // SAFETY: the output is one of the call's buffers.
            unsafe { self.executor.control.compare_calls(self.signature(), self.stream) }?;
            device.end_stage(1, self.kind, self.stream)?;
        }
        Ok(())
    }

    /// Compares the node's ranks' signatures, in a launch of its own.
    fn meet(&self, signature: abi::Signature) -> Result<()> {
        // SAFETY: an output is one of the call's buffers.
        unsafe { self.executor.control.launch(self.executor.checker_in_node(), Step::MEET, signature, self.stream) }
    }

    /// Poisons the outputs if the rank has failed by then, and tells the peers.
    fn end(&self, dev_comm: &DeviceCommunicator, sides: &[Side]) -> Result<()> {
        let end = |output| {
            let signature = self.signed.get().for_launch(output);
            // SAFETY: the outputs are the call's buffers.
            unsafe { self.executor.control.launch(dev_comm, Step::END, signature, self.stream) }
        };
        let mut outputs = sides.iter().filter(|side| side.is_poisoned).map(output_of);
        if outputs.clone().count() > 1 { outputs.try_for_each(end) } else { end(self.output.get()) }
    }

    /// Enqueues what follows the last launch.
    pub fn conclude(&self, sides: &[Side]) -> Result<()> {
        let executor = self.executor;
        // Otherwise a peer whose call is not empty would be paired with this rank's next.
        if self.has_peers && self.stage.get() != Stage::Committed {
            self.commit()?;
            (!executor.options.through_nccl).then(|| self.meet(self.signature())).transpose()?;
        }
        if self.is_checked_through_nccl() {
            executor.rank.device.end_stage(2, self.kind, self.stream)?;
            // SAFETY: the output is one of the call's buffers.
            unsafe { executor.control.compare_health(self.signature(), self.stream) }?;
        }
        match &executor.own_checks {
            Some(checks) if self.has_peers => self.end(checks, sides),
            Some(_) if self.stage.get() == Stage::Committed => self.end(&executor.control.bare, sides),
            _ => Ok(()),
        }
    }

    /// Ends the call on the host, however far it has come.
    pub fn close(&self, mut outcome: Result<()>, sides: &[Side]) -> Result<()> {
        let (executor, rank) = (self.executor, &self.executor.rank);
        let is_mismatch = matches!(outcome, Err(Error::RanksDisagree(_))) && rank.health().check().is_ok();
        let is_explained = is_mismatch && self.has_peers && self.stage.get() != Stage::Committed;
        if is_explained {
            // A rank on the same GPU is in another call. This one's signature fails all, and tells both sides.
            self.signed.set(self.signed.get().unmatched());
            outcome = self.conclude(sides).and(outcome);
        } else if let (Err(cause), Stage::Committed, true) = (&outcome, self.stage.get(), self.has_peers) {
            rank.health().fail(cause.clone());
            let _ = self.end(executor.checker(), sides);
        } else if outcome.is_err() && self.stage.get() == Stage::Committed && rank.health().check().is_err() {
            // Its first launch has failed so soon that the next, which would have poisoned further outputs, was refused.
            let _ = self.end(&executor.control.bare, sides);
        }
        let stage = self.stage.get();
        let ordered = if stage >= Stage::Ordered { rank.device.precede_calls(self.stream) } else { Ok(()) };
        match (self.has_peers, stage) {
            (true, Stage::Committed) => rank.device.end_call(true),
            (true, _) => executor.tell_of_refusal(self.stream).unwrap_or_else(|cause| rank.health().fail(cause)),
            (false, _) => {}
        }
        let both_sides = is_explained.then(|| rank.synchronize().err()).flatten();
        both_sides.filter(|found| matches!(found, Error::RanksDisagree(_))).map_or(outcome.and(ordered), Err)
    }
}

impl<'a> Launches<'a> {
    /// The executor whose call it is.
    pub fn executor(&self) -> &'a Executor {
        self.call.executor
    }

    /// Replaces the call's signature with one of the same type, for what only its [`Side`]s tell, such as whether a raw
    /// address is in a window. All ranks do that before their first launch, or none does.
    pub fn amend_signature(&self, signature: impl Signature) {
        self.call.signed.set(self.call.signed.get().amended(&signature));
    }

    /// The same, in a piece of `sides`.
    pub(super) fn staging(self, sides: &[Side]) -> Self {
        let is_in_piece = |name| sides.iter().any(|side| side.is_staged && side.name == name);
        let needed = self.buffers.iter().filter(|buffer| buffer.is_staged);
        Self { unstaged: needed.map(|buffer| buffer.name).find(|&name| !is_in_piece(name)), ..self }
    }

    /// Enqueues a kernel, which all ranks of the node launch at this point of the call, on the same grid and
    /// with shared buffers of the same lengths.
    ///
    /// # Errors
    ///
    /// If it fails its [`check`](Self::check), or if peers need a plain buffer and this is not in a [piece](Self::in_pieces).
    ///
    /// # Safety
    ///
    /// The kernel's own contract holds, given that the ranks agree. It uses a peer's memory only after a barrier or a
    /// mailbox call has succeeded, as none does once they have disagreed. `args` point only into the call's buffers,
    /// as they are declared, or to what outlives the kernel. If the executor has
    /// [`checks_in_kernels`](crate::ExecutorOptions::checks_in_kernels), that contract holds too.
    pub unsafe fn launch<A: Args>(&self, function: &Function<A>, grid: Grid, args: A) -> Result<()> {
        let name = self.unstaged.unwrap_or_default();
        require!(
            self.unstaged.is_none(),
            "peers cannot reach `{name}`, which is a plain buffer; launch through `in_pieces`, with it among the sides"
        );
        self.check(function, grid)?;
        // SAFETY: the same contract.
        unsafe { self.enqueue(self.call.signed.get().with_launch(function.name(), grid), function, grid, args) }
    }

    /// Like [`launch`](Self::launch), where ranks may differ in their kernels. Each block waits only for
    /// its peers' blocks of the same index.
    ///
    /// # Errors
    ///
    /// If it fails [`Function::check`].
    ///
    /// # Safety
    ///
    /// As there. The ranks' kernels and grids fit together, and peers use only symmetric places.
    pub unsafe fn launch_uncompared<A: Args>(&self, function: &Function<A>, grid: Grid, args: A) -> Result<()> {
        function.check(self.executor().device_communicator(), grid)?;
        // SAFETY: the same contract.
        unsafe { self.enqueue(self.call.signed.get(), function, grid, args) }
    }

    unsafe fn enqueue<A: Args>(&self, signed: Signed, function: &Function<A>, grid: Grid, args: A) -> Result<()> {
        self.call.commit()?;
        if self.executor().own_checks.is_some() && self.call.has_peers {
            self.call.meet(signed.for_launch(abi::Output::default()))?;
        }
        // SAFETY: the same contract.
        unsafe { self.enqueue_on_this_rank(signed, function, grid, args) }
    }

    unsafe fn enqueue_on_this_rank<A: Args>(
        &self,
        signed: Signed,
        function: &Function<A>,
        grid: Grid,
        args: A,
    ) -> Result<()> {
        let signature = match (&self.executor().own_checks, self.is_early) {
            (Some(_), _) => abi::Signature::default(),
            (None, true) => signed.for_launch(abi::Output::default()),
            (None, false) => signed.for_launch(self.call.output.get()),
        };
        // SAFETY: the same contract.
        unsafe { function.enqueue(self.stream, self.executor().device_communicator(), signature, grid, args) }
    }

    /// For a kernel that waits for no peer, and that writes only the staging memory unless one has.
    pub(super) unsafe fn launch_copy<A: Args>(&self, function: &Function<A>, grid: Grid, args: A) -> Result<()> {
        function.check(self.executor().device_communicator(), grid).and_then(|()| self.call.order())?;
        // SAFETY: the caller's ranges are valid.
        unsafe { self.enqueue_on_this_rank(self.call.signed.get(), function, grid, args) }
    }

    /// Tells whether a launch would be refused.
    ///
    /// # Errors
    ///
    /// As for [`Function::check`], and if the stream has too few multiprocessors for all blocks to run together.
    pub fn check<A: Args>(&self, function: &Function<A>, grid: Grid) -> Result<()> {
        function.check_on(self.stream, self.executor().device_communicator(), grid)
    }

    /// Enqueues one of NCCL's calls, which may wait on the host for its peers. The CPU back end emulates it.
    ///
    /// # Errors
    ///
    /// Unless the executor goes [through NCCL](crate::ExecutorOptions::through_nccl), and NCCL's.
    ///
    /// # Safety
    ///
    /// Its addresses are in the call's buffers or the executor's slots, and have its lengths. All ranks make it alike.
    pub unsafe fn transfer(&self, transfer: Transfer) -> Result<()> {
        let (options, device) = (self.executor().options, &self.executor().rank.device);
        require!(options.through_nccl, "this executor's calls do not use NCCL; create it with `through_nccl(true)`");
        self.call.commit()?;
        options.unchecked_nccl.then(|| device.leave_unwatched());
        // SAFETY: the same contract.
        if transfer.bytes == 0 { Ok(()) } else { unsafe { device.transfer(&[(transfer, self.stream)]) } }
    }

    /// Says what kernels that [carry the checks](crate::ExecutorOptions::checks_in_kernels) poison, in place of the
    /// first written buffer. If it `keeps_own_chunk`, there are `bytes` for each rank, and this rank's are spared.
    ///
    /// # Safety
    ///
    /// The range is in one of the call's written buffers.
    pub unsafe fn poisons(&self, address: u64, bytes: u64, keeps_own_chunk: bool) {
        self.call.output.set(abi::Output { address, bytes, keeps_own_part: keeps_own_chunk.into() });
    }
}
