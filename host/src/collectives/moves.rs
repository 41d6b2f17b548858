//! Each collective within a node, as launches of the ready-made kernels.
//!
//! The contract of every call: the sides hold their blocks of `bytes`, those that peers use are
//! symmetric, and all ranks make the call alike.

use std::ops::Range;

use bytemuck::must_cast;
use symfuse_kernels::abi::Signature;
use symfuse_kernels::entries::{EVERY_RANK, FENCED, Parts, Pull, Push, SHARED, TO_ALL};
use symfuse_kernels::{SymPtr, Team, Window, abi};

use super::call::{Collective, Transfer};
use super::lsa::Lsa;
use super::operand::Place;
use super::operator::Reduction;
use super::tuning::{self, Plan};
use super::{Algorithm, ReduceOp};
use crate::gpu::Stream;
use crate::{Args, Error, Function, Grid, Result};

/// Shares start at multiples of this.
const SHARE_ALIGNMENT: u64 = 512;

/// Blocks that start `step` bytes apart.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub place: Place,
    pub step: u64,
    /// How much further on the place is on each next rank.
    pub drift: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Moves<'a> {
    pub lsa: &'a Lsa,
    pub plan: Plan,
    pub stream: Option<Stream<'a>>,
    pub signature: Signature,
    pub reduction: Option<Reduction>,
    pub root: u32,
}

/// What the kernels reduce by. A broadcast in two shots is the sum of the root's bytes and the others' zeros.
pub(super) fn reduction_of(collective: Collective, plan: Plan, transfer: &Transfer) -> Option<Reduction> {
    let is_a_sum = (collective, plan.algorithm) == (Collective::Broadcast, Algorithm::TwoShot);
    transfer.reduction.or(is_a_sum.then(|| Reduction::of::<u8>(ReduceOp::Sum)))
}

/// Any address, as a window of one rank.
pub(super) fn alone(address: u64) -> SymPtr<u8> {
    let window = abi::Window {
        flat_base: address,
        bytes: u64::MAX,
        stride_4g: 0,
        multicast_offset_4k: 0,
        lsa_rank: 0,
        lsa_size: 1,
    };
    must_cast::<_, Window>(window).at_byte(0)
}

/// Share `index` of `bytes` that are cut into `shares`. The last ones may be short or empty.
pub(super) fn share_of(bytes: u64, index: u32, shares: u32) -> Range<u64> {
    let share = bytes.div_ceil(shares.into()).next_multiple_of(SHARE_ALIGNMENT);
    bytes.min(u64::from(index) * share)..bytes.min(u64::from(index + 1) * share)
}

pub(super) fn shared(place: Place) -> Result<SymPtr<u8>> {
    place.shared.ok_or_else(|| Error::Unsupported("a buffer that peers need was not staged".to_owned()))
}

/// `parts` parts of `bytes`, each given by an address and a step.
pub(super) fn parts(
    (from, from_step): (u64, u64),
    (to, to_step): (u64, u64),
    parts: u32,
    bytes: u64,
    flags: u32,
) -> Parts {
    Parts { from, from_step, to: alone(to), to_step, count: bytes, total: u64::from(parts) * bytes, parts, flags }
}

impl<'a> Moves<'a> {
    /// For copies around a kernel of another kind, with the grid of a pull of `collective`.
    pub fn local(
        lsa: &'a Lsa,
        collective: Collective,
        bytes: u64,
        stream: Option<Stream<'a>>,
        signature: Signature,
    ) -> Self {
        let plan = tuning::plan(&lsa.options.algorithm(Algorithm::Pull), lsa.limits, collective, bytes);
        Self { lsa, plan, stream, signature, reduction: None, root: 0 }
    }

    /// For launches that others of the call follow, and that need not poison its output as well.
    pub fn before_the_end(self) -> Self {
        Self { signature: Signature { output: abi::Output::default(), ..self.signature }, ..self }
    }

    pub fn prepare_copy(&self) -> Result<()> {
        self.lsa.kernels.copy()?.check(&self.lsa.dev_comm, self.plan.grid())
    }

    /// All that an empty call does. Otherwise a peer whose call is not empty would be paired with this rank's next.
    pub fn meet_peers(&self) -> Result<()> {
        // SAFETY: it copies nothing.
        unsafe { self.copy_between_barriers(0, 0, 0..0) }
    }

    /// If a kernel could not be loaded because a rank on the same GPU is in another call, one that is
    /// loaded takes this call's signature to the peers. All ranks then fail, and can tell both sides.
    pub fn explain(&self, error: Error) -> Error {
        if !matches!(error, Error::RanksDisagree(_)) {
            return error;
        }
        let unmatched = Signature { hash: (self.signature.hash ^ 2).max(1), ..self.signature };
        let meeting = Self::local(self.lsa, Collective::AllGather, 0, self.stream, unmatched);
        let met = super::in_order(&self.lsa.rank, self.stream, || meeting.meet_peers());
        let found = met.and_then(|()| self.lsa.rank.synchronize()).err();
        found.filter(|found| matches!(found, Error::RanksDisagree(_))).unwrap_or(error)
    }

    /// Copies `blocks` blocks, or multiplies them by `scalar`, with no peer involved.
    pub unsafe fn on_this_rank(
        &self,
        from: Side,
        to: Side,
        blocks: u32,
        bytes: u64,
        scalar: Option<u64>,
    ) -> Result<()> {
        let scaled = scalar.zip(self.reduction);
        let count = scaled.map_or(bytes, |(_, by)| bytes / by.element.bytes as u64);
        let args = parts((from.place.local(), from.step), (to.place.local(), to.step), blocks, count, 0);
        let function =
            scaled.map_or_else(|| self.lsa.kernels.copy(), |(_, by)| self.lsa.kernels.scale(by.element.name))?;
        // SAFETY: see the module's contract.
        unsafe { self.launch(&function, (args, scalar.unwrap_or(0))) }
    }

    /// Divides elements where they are. They have been divided by `so_far`.
    pub unsafe fn divide(&self, place: Place, bytes: u64, divisor: u32, so_far: u32) -> Result<()> {
        let (function, at) = (self.lsa.kernels.divide(self.operator()?.element.name)?, (place.local(), 0));
        // SAFETY: see the module's contract.
        unsafe {
            self.launch(
                &function,
                (parts(at, at, 1, self.count(bytes), 0), u64::from(so_far) << 32 | u64::from(divisor)),
            )
        }
    }

    /// What a rank has no use for goes to `unwanted`, which is `to` where that is the root's alone.
    pub unsafe fn push(&self, collective: Collective, from: Side, to: Side, unwanted: Place, bytes: u64) -> Result<()> {
        let [send_blocks, recv_blocks] = collective.blocks(self.team().size());
        let step = |side: Side, blocks: u32| if blocks > 1 { side.step } else { 0 };
        let adds_nothing = collective == Collective::Broadcast && self.reduction.is_some() && !self.is_root();
        let args = Push {
            from: if adds_nothing { self.lsa.staging.zeros() } else { from.place.address },
            to: to.place.address,
            count: self.count(bytes),
            from_step: step(from, send_blocks),
            to_step: step(to, recv_blocks),
            unwanted: unwanted.address,
            sender: if collective.root_only()[0] { self.root } else { EVERY_RANK },
            shots: match collective {
                Collective::ReduceScatter => 0,
                _ if self.plan.algorithm == Algorithm::TwoShot => 2,
                _ => 1,
            },
        };
        // SAFETY: see the module's contract.
        unsafe { self.launch(&*self.lsa.kernels.push(self.reduction)?, (args,)) }
    }

    pub unsafe fn pull(&self, collective: Collective, from: Side, to: Side, bytes: u64) -> Result<()> {
        let (team, local) = (self.team(), |side: Side| (side.place.local(), side.step));
        let (ranks, own) = (team.size(), u64::from(team.rank()));
        // The side on rank 0, `offset` further on, and a step that reaches the next rank and `step` further.
        let across = |side: Side, offset: u64, step: u64| {
            let place = shared(side.place)?.add(offset);
            let [first, second] = [0, 1].map(|rank| place.peer(team, rank) as u64);
            Ok::<_, Error>((first, second.wrapping_sub(first) + step))
        };
        // In place, each rank's one block lies a block further on than the last rank's.
        let each_ranks = |side: Side| across(side, (own * side.drift).wrapping_neg(), side.drift);
        // SAFETY: see the module's contract.
        unsafe {
            match collective {
                Collective::AllReduce => self.reduce(shared(from.place)?, shared(to.place)?, bytes, SHARED | TO_ALL),
                Collective::Broadcast => self.broadcast(from, to, bytes),
                Collective::Reduce => self.reduce_to_root(from, to, bytes),
                Collective::AllGather => {
                    self.copy_to_all(from.place.local(), shared(to.place)?.add(own * to.step), bytes)
                }
                Collective::ReduceScatter => {
                    self.reduce(shared(from.place)?.add(own * from.step), alone(to.place.local()), bytes, 0)
                }
                Collective::AllToAll => {
                    self.copy(parts(local(from), across(to, own * to.step, 0)?, ranks, bytes, FENCED))
                }
                Collective::Gather => {
                    self.copy(parts(each_ranks(from)?, local(to), ranks, self.at_root(bytes), FENCED))
                }
                Collective::Scatter => {
                    self.copy(parts(local(from), each_ranks(to)?, ranks, self.at_root(bytes), FENCED))
                }
            }
        }
    }

    pub unsafe fn reduce(&self, from: SymPtr<u8>, to: SymPtr<u8>, bytes: u64, flags: u32) -> Result<()> {
        let function = self.lsa.kernels.pull(self.operator()?, self.plan.algorithm == Algorithm::Multimem)?;
        // SAFETY: see the module's contract.
        unsafe { self.launch(&function, (Pull { from, to, count: self.count(bytes), flags, reserved: 0 },)) }
    }

    pub unsafe fn copy_to_all(&self, from: u64, to: SymPtr<u8>, bytes: u64) -> Result<()> {
        // SAFETY: see the module's contract.
        unsafe { self.copy(Parts { to, ..parts((from, 0), (0, 0), 1, bytes, FENCED | TO_ALL) }) }
    }

    /// A copy on this rank that keeps step with the peers' moves, which may be of another kind.
    pub unsafe fn copy_between_barriers(&self, from: u64, to: u64, part: Range<u64>) -> Result<()> {
        // SAFETY: see the module's contract.
        unsafe { self.copy(parts((from, 0), (to, 0), 1, part.end - part.start, FENCED)) }
    }

    pub unsafe fn copy(&self, parts: Parts) -> Result<()> {
        // SAFETY: see the module's contract.
        unsafe { self.launch(&*self.lsa.kernels.copy()?, (parts, 0)) }
    }

    pub fn team(&self) -> Team {
        self.lsa.dev_comm.handle().lsa_team()
    }

    pub fn is_root(&self) -> bool {
        self.team().rank() == self.root
    }

    /// `bytes` on the root, and none elsewhere.
    pub fn at_root(&self, bytes: u64) -> u64 {
        if self.is_root() { bytes } else { 0 }
    }

    unsafe fn launch<A: Args>(&self, function: &Function<A>, args: A) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { self.launch_with(function, self.plan.grid(), args) }
    }

    pub unsafe fn launch_with<A: Args>(&self, function: &Function<A>, grid: Grid, args: A) -> Result<()> {
        // SAFETY: see the module's contract. The caller has ordered the streams.
        unsafe { function.launch_signed(self.stream, &self.lsa.dev_comm, self.signature, grid, args) }
    }

    fn count(&self, bytes: u64) -> u64 {
        self.reduction.map_or(bytes, |by| bytes / by.element.bytes as u64)
    }

    fn operator(&self) -> Result<Reduction> {
        self.reduction.ok_or_else(|| Error::Unsupported("a reduction has no operator".to_owned()))
    }
}
