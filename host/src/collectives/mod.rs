//! The checked collectives.

mod call;
mod control;
pub mod foreign;
mod fused;
mod group;
mod hierarchy;
mod kernels;
mod lsa;
mod methods;
mod moves;
mod nccl;
mod network;
mod operand;
mod operator;
mod options;
mod pipeline;
mod relay;
mod staging;
mod stand_in;
mod tracking;
mod tuning;

use std::sync::{Arc, Mutex};
use std::{fmt, iter};

pub use call::Collective;
use call::{Call, Kind, Transfer};
use control::Control;
pub use fused::{NormElement, Normed, ScaledElement};
pub use group::{Group, group};
use lsa::Lsa;
pub use methods::Calls;
use network::Scope;
pub use operand::{Input, Output};
pub use operator::{Average, Operator, PreMulSum, ReduceOp};
pub use options::{Algorithm, CollectiveOptions};
use pipeline::Pipeline;
use tracking::Tracking;
pub use tuning::Plan;

use crate::gpu::Stream;
use crate::rank::Rank;
use crate::signature::ALGORITHMS;
use crate::sync::lock;
use crate::{Communicator, Error, Grid, Result};

const CALL: &str = "Collectives::new";

/// The collectives of one rank.
///
/// All ranks make the same calls in the same order, with the same types, lengths, operators and
/// roots. Where one passes a symmetric buffer, all pass the same part of the same buffer; the one
/// buffer of an in-place call counts, on every rank. Ranks that disagree fail with
/// [`Error::RanksDisagree`]. A buffer of `n` blocks is
/// cut into `n` equal parts, one for each rank.
///
/// Calls only enqueue, and the first one of each kind and type loads its kernels. They can be
/// [captured](Communicator::capture).
///
/// # Checks
///
/// A call is refused, and writes nothing, if the lengths do not fit, the root is no rank, a buffer or
/// the stream is another rank's or GPU's, two buffers overlap, or an earlier kernel has failed. If all
/// ranks' calls are refused they can go on. Otherwise those that made theirs fail, and name a rank that did not.
/// After a refused `send` or `recv`, the rank's later ones are refused until a [`host_barrier`](Communicator::host_barrier).
pub struct Collectives {
    /// `None` if no call can use symfuse's kernels.
    lsa: Option<Box<Lsa>>,
    control: Control,
    algorithm: Algorithm,
    rank: Arc<Rank>,
    /// One call's launches share the staging memory, so another thread's must not come between them.
    turn: Mutex<()>,
}

impl Collectives {
    /// Creates the barriers, the mailboxes and the staging memory. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If the communicator cannot run the algorithm, or the ranks' options differ.
    pub fn new(comm: &Communicator, options: &CollectiveOptions) -> Result<Self> {
        let (rank, properties) = (&comm.rank, comm.properties());
        let grid = Grid::new(options.blocks.unwrap_or(1), options.threads.unwrap_or(1));
        rank.begin_set_up(CALL, "the number of blocks", grid.totals().map(|_| options.blocks.unwrap_or(0).into()))?;
        rank.agree(CALL, "the number of threads per block", Ok(options.threads.unwrap_or(0).into()))?;
        rank.agree(CALL, "`staging_bytes`", Ok(options.staging_bytes as u64))?;
        rank.agree_on_one_of(CALL, "`unchecked_nccl`", options.unchecked_nccl.into(), &["false", "true"])?;
        let control = Control::new(rank, options.unchecked_nccl)?;
        // With one rank in each node, a hierarchy is NCCL's call alone.
        let is_one_rail = properties.lsa_size == 1 && properties.size > 1 && options.algorithm == Algorithm::Lsa;
        let is_left_to_nccl = is_one_rail || options.or_nccl && !properties.device_api;
        let algorithm = if is_left_to_nccl { Algorithm::Nccl } else { options.algorithm };
        rank.agree_on_one_of(CALL, "the algorithm", algorithm as usize, &ALGORITHMS)?;
        // On one rail they are still there for `add_rms_norm`.
        let has_kernels = algorithm != Algorithm::Nccl || is_one_rail && properties.device_api;
        let lsa = rank.all_succeed(CALL, has_kernels.then(|| Lsa::new(comm, options).map(Box::new)).transpose())?;
        if let Some(lsa) = lsa.as_deref().filter(|lsa| lsa.nodes() > 1 && !is_one_rail) {
            rank.all_succeed(CALL, hierarchy::connect_rail(lsa))?;
        }
        Ok(Self { lsa, control, algorithm, rank: rank.clone(), turn: Mutex::default() })
    }

    /// The algorithm that was asked for, or [`Algorithm::Nccl`] if [`or_nccl`](CollectiveOptions::or_nccl) took effect
    /// or each node has one rank.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// What a call with blocks of `bytes` launches. `None` if NCCL does all of it.
    pub fn plan(&self, collective: Collective, bytes: usize) -> Option<Plan> {
        self.lsa_for(collective).map(|lsa| lsa.plan(collective, bytes as u64))
    }

    /// The GPU memory that it holds on this rank. By default that is less than 64 MiB.
    pub fn scratch_bytes(&self) -> usize {
        self.lsa.as_ref().map_or(0, |lsa| lsa.scratch_bytes())
    }

    fn lsa_for(&self, collective: Collective) -> Option<&Lsa> {
        self.lsa.as_deref().filter(|lsa| self.algorithm != Algorithm::Nccl && lsa.runs(collective))
    }

    fn uses_nccl(&self, kind: Kind) -> bool {
        !matches!(kind, Kind::Collective(_)) || self.within_node().is_none()
    }

    /// The kernels, if they do all of every collective.
    fn within_node(&self) -> Option<&Lsa> {
        self.lsa.as_deref().filter(|lsa| lsa.nodes() == 1)
    }

    /// NCCL's calls may wait for their peers' calls, and so does a launch if its queue is full.
    fn waits_on_host(&self, calls: &[(Call<'_>, u64)]) -> bool {
        const SHORT_QUEUE: u64 = 128;
        let launches = |&(_, bytes): &(_, u64)| {
            self.lsa.as_ref().map_or(0, |lsa| lsa.staging.launches(bytes, lsa.rank.properties.size))
        };
        calls.iter().any(|(call, _)| self.uses_nccl(call.kind)) || calls.iter().map(launches).sum::<u64>() > SHORT_QUEUE
    }

    /// Does all that can refuse the calls, and orders and launches nothing.
    fn prepare(&self, calls: &mut [(Call<'_>, u64)]) -> Result<()> {
        let _context = self.rank.as_gpu().map(|gpu| gpu.enter()).transpose()?;
        calls.iter_mut().try_for_each(|(call, bytes)| {
            let kind = call.kind;
            match self.admit(kind, &call.acquire(&self.rank, *bytes, None)?.0) {
                // A rank on the same GPU is ahead, perhaps rightly. `run` asks again after the earlier calls.
                Err(Error::RanksDisagree(_)) => self.rank.check_health(),
                admitted => admitted,
            }
        })
    }

    fn admit(&self, kind: Kind, transfer: &Transfer) -> Result<()> {
        self.rank.check_health()?;
        transfer.reduction.filter(|_| self.uses_nccl(kind)).map(|by| nccl::check(&self.rank, by)).transpose()?;
        let Kind::Collective(collective) = kind else { return self.rank.messages.check() };
        self.lsa_for(collective).map_or(Ok(()), |lsa| lsa.prepare(collective, transfer))
    }

    /// Enqueues checked calls: the collectives in their order, and then the sends and receives together.
    fn run(&self, calls: &mut [(Call<'_>, u64)]) -> Result<()> {
        let mut enqueued = 0;
        self.enqueue(calls, &mut enqueued)
            .inspect_err(|_| calls[enqueued..].iter().for_each(|(call, _)| self.refuse(call.is_message(), call.stream)))
    }

    fn enqueue(&self, calls: &mut [(Call<'_>, u64)], enqueued: &mut usize) -> Result<()> {
        let (_turn, gpu) = (lock(&self.turn), self.rank.as_gpu());
        let _context = gpu.map(|gpu| gpu.enter()).transpose()?;
        let own_stream = gpu.map(|gpu| gpu.stream());
        let (mut messages, mut in_use) = (Vec::new(), Vec::new());
        for (call, bytes) in calls {
            let (kind, other_stream) = (call.kind, call.stream);
            let tracking = Tracking::of(call.is_tracked(), !call.is_message(), other_stream, own_stream.as_deref())?;
            let (transfer, guards) = call.acquire(&self.rank, *bytes, tracking)?;
            self.admit(kind, &transfer).map_err(|error| self.explain(error, kind, &transfer, other_stream))?;
            if let Kind::Collective(collective) = kind {
                // SAFETY: the call is checked, and a buffer's memory is released only after its stream's work.
                self.with_peers(other_stream, || unsafe { self.launch(collective, &transfer, other_stream) })?;
            } else {
                messages.push((kind, transfer, other_stream));
                in_use.push(guards);
            }
            *enqueued += 1;
        }
        if messages.is_empty() {
            return Ok(());
        }
        for (kind, Transfer { root: peer, bytes, .. }, _) in &messages {
            self.rank.messages.count(*kind == Kind::Send, self.rank.properties.rank, *peer, *bytes);
        }
        // SAFETY: as above.
        let exchange = || unsafe { self.control.exchange(self.lsa.as_ref().map(|lsa| &lsa.dev_comm), &messages) };
        gpu.map_or_else(exchange, |gpu| gpu.in_order(messages.iter().map(|message| message.2), exchange))
    }

    /// # Safety
    ///
    /// The transfer is checked, and its buffers live until the stream has done the work.
    unsafe fn launch(&self, collective: Collective, transfer: &Transfer, stream: Option<Stream<'_>>) -> Result<()> {
        // SAFETY: the same contract.
        unsafe {
            let Some(lsa) = self.lsa_for(collective) else {
                let signature = transfer.sign(collective, Algorithm::Nccl, &self.rank.properties);
                let whole = || network::collective(&self.rank, Scope::World, collective, transfer, stream);
                return self.control.around_collective((collective, transfer), signature, stream, whole);
            };
            let pipeline = Pipeline::new(lsa, collective, transfer, stream);
            if lsa.nodes() == 1 {
                return pipeline.run();
            }
            self.control.around_collective((collective, transfer), pipeline.moves.signature, stream, || pipeline.run())
        }
    }

    fn refuse(&self, is_message: bool, stream: Option<Stream<'_>>) {
        if is_message { self.rank.messages.refuse() } else { self.refuse_on(stream) }
    }

    /// Keeps the peers from pairing their call with this rank's next. It goes where the call would have
    /// gone, so that a graph replays it. If even that cannot be done, the rank fails.
    fn refuse_on(&self, stream: Option<Stream<'_>>) {
        let tell_peers = || {
            self.rank.check_health()?;
            let (_turn, gpu) = (lock(&self.turn), self.rank.as_gpu());
            let _context = gpu.map(|gpu| gpu.enter()).transpose()?;
            let stream = stream.filter(|&stream| gpu.is_some_and(|gpu| gpu.check_other_stream(stream).is_ok()));
            in_order(&self.rank, stream, || self.control.refuse(self.within_node().map(|lsa| &lsa.dev_comm), stream))
        };
        if self.rank.properties.size > 1 {
            self.rank.as_gpu().inspect(|gpu| gpu.withdraw_claims());
            tell_peers().unwrap_or_else(|cause| self.rank.health().fail(cause));
        }
    }

    fn explain(&self, error: Error, kind: Kind, transfer: &Transfer, stream: Option<Stream<'_>>) -> Error {
        let Kind::Collective(collective) = kind else { return error };
        let Some(lsa) = self.lsa_for(collective) else { return error };
        Pipeline::new(lsa, collective, transfer, stream).moves.explain(error)
    }

    /// Orders and counts the launches of one collective.
    fn with_peers(&self, stream: Option<Stream<'_>>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        in_order(&self.rank, stream, || match self.rank.as_gpu() {
            Some(gpu) => gpu.in_collective(enqueue),
            None => enqueue(),
        })
    }
}

/// Puts what `enqueue` sends to `stream` after the rank's earlier calls, and before its later ones.
fn in_order(rank: &Rank, stream: Option<Stream<'_>>, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
    match rank.as_gpu() {
        Some(gpu) => gpu.in_order(iter::once(stream), enqueue),
        None => enqueue(),
    }
}

impl fmt::Debug for Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collectives")
            .field("rank", &self.rank.properties.rank)
            .field("algorithm", &self.algorithm)
            .finish_non_exhaustive()
    }
}
