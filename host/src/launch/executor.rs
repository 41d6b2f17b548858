//! What a rank's checked calls share.

use std::any::Any;
use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use symfuse_kernels::abi::{self, Step};
use symfuse_kernels::{Kernel, Parts, SupportKernels};

use super::control::Control;
use super::staging::Staging;
use crate::backend::rank::{Loading, Rank};
use crate::common::threads::lock;
use crate::{
    Args, Communicator, DeviceCommunicator, Error, Function, Place, Ptx, Reduction, Requirements, Result, SetUp,
    Signature, Stream, require,
};

/// The settings of an [`Executor`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ExecutorOptions {
    requirements: Option<Requirements>,
    staging_bytes: usize,
    checks_in_kernels: bool,
    pub(super) through_nccl: bool,
    pub(super) unchecked_nccl: bool,
}

impl ExecutorOptions {
    /// For kernels whose device communicator has `requirements`.
    pub fn new(requirements: Requirements) -> Self {
        Self { requirements: Some(requirements), through_nccl: false, ..Self::nccl_only() }
    }

    /// For calls that only make [transfers](crate::Launches::transfer), and so need no device API.
    pub fn nccl_only() -> Self {
        let (checks_in_kernels, through_nccl, unchecked_nccl) = (false, true, false);
        Self { requirements: None, staging_bytes: 32 << 20, checks_in_kernels, through_nccl, unchecked_nccl }
    }

    /// The memory through which plain buffers are staged: 32 MiB by default, and at least 1 KiB per rank.
    pub fn staging_bytes(self, staging_bytes: usize) -> Self {
        Self { staging_bytes, ..self }
    }

    /// Whether the kernels carry the checks themselves, at no cost. Otherwise a small launch before each
    /// kernel compares the ranks' calls, and one after the last poisons the outputs if it has failed.
    ///
    /// Each such kernel returns `Result<(), Timeout>`, and each of its blocks uses the barrier and the mailbox
    /// of its own index for the whole LSA team. It touches no peer's buffer before a mailbox call or
    /// [`meet`](symfuse_kernels::LsaBarrier::meet), and follows that with a `sync`. It poisons any output but the first.
    pub fn checks_in_kernels(self, checks_in_kernels: bool) -> Self {
        Self { checks_in_kernels, ..self }
    }

    /// Whether calls make [transfers](crate::Launches::transfer) too, as they must across nodes. All ranks then
    /// compare each call through NCCL.
    pub fn through_nccl(self, through_nccl: bool) -> Self {
        Self { through_nccl: through_nccl || self.requirements.is_none(), ..self }
    }

    /// Whether NCCL's kernels run bare. Ranks that disagree are then not told, a failure poisons nothing,
    /// and the deadline and an abort apply only in [`synchronize`](Communicator::synchronize).
    pub fn unchecked_nccl(self, unchecked_nccl: bool) -> Self {
        Self { unchecked_nccl, ..self }
    }
}

/// Makes one rank's checked [calls](Self::call), with which an `unsafe` kernel can be wrapped in a safe function.
///
/// - A call's buffers are checked for their owner and for overlaps, and ordered with cudarc's other users of them.
///   Plain buffers that peers need are [staged](crate::Launches::in_pieces).
/// - Ranks that differ in their [`Signature`]s, kernels, grids or shared buffers fail at once, with both sides in the error.
///   So do ranks in different executors' calls, unless one has [`checks_in_kernels`](ExecutorOptions::checks_in_kernels)
///   or goes [through NCCL](ExecutorOptions::through_nccl).
/// - A rank's calls run in the order in which they are made or replayed, whatever their streams and graphs.
/// - A call that fails sets every bit of its outputs, unless they are [spared](crate::Buffer::spared). One that is
///   refused writes nothing: if all ranks' are refused they can go on, and otherwise the others fail and name this one.
pub struct Executor {
    pub(super) rank: Arc<Rank>,
    pub(super) options: ExecutorOptions,
    pub(super) control: Control,
    dev_comm: Option<DeviceCommunicator>,
    /// For the launches around kernels that do not carry the checks, and may use their barriers in any way.
    pub(super) own_checks: Option<Arc<DeviceCommunicator>>,
    pub(super) staging: Option<(Staging, Function<(Parts, u64)>)>,
    functions: Mutex<HashMap<FunctionKey, Arc<dyn Any + Send + Sync>>>,
    /// One call's launches share the staging memory, so another thread's must not come between them.
    turn: Mutex<()>,
}

/// A kernel's name, PTX and launch bound.
type FunctionKey = (&'static str, (usize, usize), Option<u32>);

impl Executor {
    /// Creates the device communicator and the staging memory. A [set-up call](crate#set-up-calls).
    ///
    /// `support` is what [`support_kernels!`](symfuse_kernels::support_kernels) has declared in the device crate of `ptx`.
    ///
    /// # Errors
    ///
    /// As for [`Communicator::device_communicator`] and [`Communicator::load`], and if the ranks' options differ.
    pub fn new(comm: &Communicator, support: SupportKernels, ptx: Ptx, options: &ExecutorOptions) -> Result<Self> {
        let (rank, set_up) = (&comm.rank, comm.begin_set_up("Executor::new")?);
        let &ExecutorOptions { requirements, staging_bytes, checks_in_kernels, through_nccl, unchecked_nccl } = options;
        set_up.agree("`staging_bytes`", Ok(staging_bytes as u64))?;
        for (name, is_set) in [
            ("`checks_in_kernels`", checks_in_kernels),
            ("`through_nccl`", through_nccl),
            ("`unchecked_nccl`", unchecked_nccl),
        ] {
            set_up.agree_on_one_of(name, is_set.into(), &["false", "true"])?;
        }
        let control = Control::new(rank, comm.load(support.control, ptx)?);
        let staging = || Ok::<_, Error>((Staging::new(comm, staging_bytes)?, comm.load(support.copy, ptx)?));
        let create = |wanted| comm.device_communicator(Requirements { has_call_check: checks_in_kernels, ..wanted });
        let executor = Self {
            staging: requirements.map(|_| staging()).transpose()?,
            dev_comm: requirements.map(create).transpose()?,
            own_checks: requirements.filter(|_| !checks_in_kernels).map(|_| shared_checks(comm, set_up)).transpose()?,
            rank: rank.clone(),
            options: *options,
            control,
            functions: Mutex::default(),
            turn: Mutex::default(),
        };
        set_up.all_succeed(executor.connect_rail()).map(|()| executor)
    }

    /// What its kernels are launched with.
    pub fn device_communicator(&self) -> &DeviceCommunicator {
        self.dev_comm.as_ref().unwrap_or(&self.control.bare)
    }

    /// Whether both belong to one rank of one communicator.
    pub fn is_of_same_rank(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.rank, &other.rank)
    }

    /// The GPU memory that it holds on this rank, besides NCCL's.
    pub fn scratch_bytes(&self) -> usize {
        let mailboxes = self.dev_comm.iter().chain(self.own_checks.as_deref()).flat_map(|dev_comm| &dev_comm.mailboxes);
        mailboxes.chain(self.staging.as_ref().map(|(staging, _)| &staging.0)).map(|memory| memory.len()).sum()
    }

    /// The most bytes of each of `chunks` chunks in a [piece](crate::Launches::in_pieces), for one or two sides.
    pub fn piece_bytes(&self, chunks: u32) -> u64 {
        self.staging.as_ref().map_or(0, |(staging, _)| staging.capacity(2, chunks))
    }

    /// Where the pieces of two sides are staged. A call may use the slots that it stages nothing in.
    pub fn slots(&self) -> [Place; 2] {
        self.staging.as_ref().map(|(staging, _)| staging.slots()).unwrap_or_default()
    }

    /// Loads `kernel` unless it has been, for blocks of `threads` if that is above its own bound. Unlike
    /// [`Communicator::load`] it is no set-up call: all ranks make it in the same call, before that call's first launch.
    ///
    /// # Errors
    ///
    /// As there, and if a rank on the same GPU is in another call.
    pub fn load<A: Args>(&self, kernel: Kernel<A>, ptx: Ptx, threads: Option<u32>) -> Result<Arc<Function<A>>> {
        let (key, mut functions) = ((kernel.name(), ptx.identity(), threads), lock(&self.functions));
        if let Some(function) = functions.get(&key).and_then(|function| function.clone().downcast().ok()) {
            return Ok(function);
        }
        let _context = self.rank.device.enter()?;
        let function = Arc::new(Function::load(&self.rank, kernel, ptx, threads, Loading::BetweenCalls)?);
        functions.insert(key, function.clone());
        Ok(function)
    }

    /// Like [`load`](Self::load), for a kernel that only other ranks may need in this call.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn load_for_peers<A: Args>(&self, kernel: Kernel<A>, ptx: Ptx) -> Result<()> {
        self.rank.device.loads_with_peers().then(|| self.load(kernel, ptx, None)).transpose().map(drop)
    }

    /// Lets errors spell out a peer's call of this operation, though this rank has made none.
    pub fn declare<S: Signature>(&self) {
        self.rank.health().catalogue.add_operation::<S>();
    }

    /// Tells whether a [transfer](crate::Launches::transfer) would be refused for its reduction.
    ///
    /// # Errors
    ///
    /// If NCCL cannot do it.
    pub fn check_reduction(&self, reduction: Reduction) -> Result<()> {
        self.rank.device.check_reduction(reduction)
    }

    /// Takes the place of a call that is refused before it is [run](crate::Call::run), so that the peers do
    /// not pair theirs with this rank's next. `stream` is the one that it would have gone to.
    pub fn refuse<'a>(&self, stream: impl Into<Option<Stream<'a>>>) {
        let stream = stream.into();
        let told = self.in_turn(stream, &mut || self.tell_of_refusal(stream));
        told.unwrap_or_else(|cause| self.rank.health().fail(cause));
    }

    /// It goes where the call would have gone, so that a graph replays it.
    pub(super) fn tell_of_refusal(&self, stream: Option<Stream<'_>>) -> Result<()> {
        let (device, ExecutorOptions { through_nccl, unchecked_nccl, .. }) = (&self.rank.device, self.options);
        device.end_call(false);
        if self.rank.properties.size == 1 || through_nccl && unchecked_nccl {
            return Ok(());
        }
        let (health, stream) = (self.rank.health(), stream.filter(|&stream| device.check_stream(stream).is_ok()));
        // A rank that has failed in another executor's call has told only that one's peers.
        let (step, signature) = match health.check() {
            Ok(()) => (Step::REFUSE, abi::Signature::default()),
            Err(_) if health.has_broken() && !through_nccl => {
                (Step::END, abi::Signature { hash: 1, ..Default::default() })
            }
            failed => return failed,
        };
        device.follow_calls(stream)?;
        // SAFETY: the step touches only the ranks' own state.
        let told = unsafe { self.control.launch(self.checker(), step, signature, stream) };
        told.and(device.precede_calls(stream))
    }

    /// That on which the ranks compare their calls.
    pub(super) fn checker(&self) -> &DeviceCommunicator {
        if self.options.through_nccl { &self.control.bare } else { self.checker_in_node() }
    }

    pub(super) fn checker_in_node(&self) -> &DeviceCommunicator {
        self.own_checks.as_deref().unwrap_or(self.device_communicator())
    }

    /// Runs `call` while no other is being made, with the rank's context current.
    pub(super) fn in_turn(&self, stream: Option<Stream<'_>>, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        thread_local!(static IS_IN_CALL: Cell<bool> = const { Cell::new(false) });
        struct InCall;
        impl Drop for InCall {
            fn drop(&mut self) {
                IS_IN_CALL.set(false);
            }
        }
        require!(!IS_IN_CALL.replace(true), "a call cannot be made inside another; make it before or after");
        let _held = (InCall, lock(&self.turn));
        self.rank.device.around_call(stream, &mut || self.rank.device.enter().and_then(|_context| call()))
    }
}

/// A rank's executors have one between them, so that ranks in different executors' calls are told too.
fn shared_checks(comm: &Communicator, set_up: SetUp<'_>) -> Result<Arc<DeviceCommunicator>> {
    let live = lock(&comm.rank.shared_checks).as_ref().and_then(|checks| checks.upgrade()?.downcast().ok());
    let all_have_one = !set_up.gather(Ok(live.is_some().into()))?.contains(&0);
    let create =
        || comm.device_communicator(Requirements { has_call_check: true, ..Requirements::new(1) }).map(Arc::new);
    let checks = live.filter(|_| all_have_one).map_or_else(create, Ok)?;
    *lock(&comm.rank.shared_checks) = Some(Arc::downgrade(&checks) as _);
    Ok(checks)
}

impl fmt::Debug for Executor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").field("rank", &self.rank.properties.rank).finish_non_exhaustive()
    }
}
