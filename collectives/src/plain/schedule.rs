//! A checked collective's plan, and its launches.

use std::array;

use symfuse_collective_kernels as entries;
use symfuse_host::{Call, Copier, Error, Launches, Pieces, Place, Reduction, Result, Side, Transfer};
use symfuse_kernels::ElementType;

use super::hierarchy::Levels;
use super::moves::{Chunks, Kernels, Moves};
use crate::lsa::Lsa;
use crate::scratch::ZEROS;
use crate::{Algorithm, BufferKind, Collective, Collectives, Plan, ReduceOp};

/// All that is decided before a call's buffers are looked at. Its pairs are of `send` and `recv`.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub collective: Collective,
    /// Those in a chunk.
    pub bytes: u64,
    pub reduction: Option<Reduction>,
    pub root: u32,
    /// Whether this rank has the side.
    pub uses: [bool; 2],
    /// Whether both sides are in one buffer, and how far into it they would start.
    pub is_in_place: bool,
    pub offsets: [u64; 2],
}

impl Schedule {
    /// One of no bytes.
    pub fn empty(collective: Collective, reduction: Option<Reduction>) -> Self {
        Self { collective, bytes: 0, reduction, root: 0, uses: [true; 2], is_in_place: false, offsets: [0; 2] }
    }

    /// Loads every kernel that the call may need on any rank, and checks its grid.
    pub fn load<'a>(&self, on: &'a Collectives, kind: BufferKind) -> Result<Option<(&'a Lsa, Plan, Kernels)>> {
        let (collective, Some(lsa)) = (self.collective, on.lsa_for(self.collective)) else { return Ok(None) };
        let has_dense_kernel = self.reduction.is_some_and(|by| entries::dense(by.op, by.element).is_some());
        // No peer can use the buffer itself if its products are wanted.
        let kind = if self.is_scaled() { BufferKind::Plain } else { kind };
        let plan = lsa.plan(collective, kind, self.bytes, has_dense_kernel);
        Ok(Some((lsa, plan, self.kernels(on, lsa, plan)?)))
    }

    pub fn kernels(&self, on: &Collectives, lsa: &Lsa, plan: Plan) -> Result<Kernels> {
        let (collective, by) = (self.collective, self.reduction_in_kernels(plan));
        if plan.algorithm == Algorithm::Multimem && collective != Collective::AllReduce {
            return Err(Error::Unsupported(format!("the switch does no {collective:?}; use the LSA algorithm")));
        }
        let levels = by.filter(|_| lsa.nodes > 1).map(|by| Levels::of(by, lsa));
        let divides = levels.is_some_and(|levels| levels.divides);
        let by = by.map(|by| Reduction { op: levels.map_or(by.op, |levels| levels.within), ..by });
        Kernels::load(&on.executor, lsa, plan, by, divides)
    }

    /// Within a node. Otherwise it may be cut into pieces.
    pub fn is_one_launch(&self, plan: Plan, kind: BufferKind) -> bool {
        let is_rooted = self.collective.root_only() != [false; 2];
        plan.algorithm == Algorithm::Ring
            || !is_rooted && !self.is_scaled() && (plan.pushes() || kind == BufferKind::Symmetric)
    }

    fn is_scaled(&self) -> bool {
        self.reduction.is_some_and(|by| by.scalar.is_some())
    }

    /// A broadcast in two shots is the sum of the root's bytes and the others' zeros.
    fn reduction_in_kernels(&self, plan: Plan) -> Option<Reduction> {
        let is_a_sum = plan.algorithm == Algorithm::TwoShot && self.collective == Collective::Broadcast;
        self.reduction.or(is_a_sum.then_some(Reduction::new(ReduceOp::Sum, ElementType::U8)))
    }

    pub fn run(&self, on: &Collectives, call: Call<'_, 2>) -> Result<()> {
        call.run(|launches, buffers| {
            let place = |side: usize| {
                if self.is_in_place { buffers[0].place.at(self.offsets[side]) } else { buffers[side].place }
            };
            let places = array::from_fn(|side| self.uses[side].then(|| place(side)));
            // SAFETY: the places are in the call's buffers, which have the schedule's chunks, and the ranks compare it.
            unsafe {
                self.declare_output(on, launches, places, false);
                let Some((lsa, plan, kernels)) = self.load(on, BufferKind::of(&buffers))? else {
                    return launches.transfer(self.for_nccl(on, places));
                };
                let (reduction, root) = (self.reduction_in_kernels(plan), self.root);
                let moves = Moves { launches, lsa, kernels: &kernels, plan, reduction, root };
                match plan.algorithm {
                    Algorithm::Ring => moves.through_rings(self.collective, places, self.bytes),
                    _ => self.launch(on, moves, places),
                }
            }
        })
    }

    fn for_nccl(&self, on: &Collectives, places: [Option<Place>; 2]) -> Transfer {
        let &Self { collective, bytes, reduction, root, .. } = self;
        let [send, recv] = places.map(|place| place.map(Place::address));
        let [sender, receiver] = collective.root_only().map(|root_only| root_only.then_some(root));
        let scatters = collective.chunks(on.properties.size.max(2))[0] > 1;
        Transfer { sender, receiver, scatters, reduction, send, recv, bytes, on_rail: false }
    }

    /// A failure poisons the result, less what is this rank's own input and right as it stands. Tells
    /// whether that leaves nothing to write. A copy out of the staging memory writes all chunks or none.
    unsafe fn declare_output(
        &self,
        on: &Collectives,
        launches: Launches<'_>,
        [send, recv]: [Option<Place>; 2],
        is_staged: bool,
    ) -> bool {
        let chunks = self.collective.chunks(on.properties.size);
        let own = |place: Option<Place>, chunks: u32| {
            place.map(|place| place.address() + if chunks > 1 { u64::from(on.properties.rank) * self.bytes } else { 0 })
        };
        let is_there = self.reduction.is_none() && own(send, chunks[0]) == own(recv, chunks[1]);
        let (bytes, keeps_own_chunk) = match (recv, is_there, chunks[1]) {
            (None, ..) | (_, true, 1) => (0, false),
            (_, true, _) if !is_staged => (self.bytes, true),
            (.., chunks) => (u64::from(chunks) * self.bytes, false),
        };
        // SAFETY: the caller's `recv` has those chunks.
        unsafe { launches.poisons(recv.map_or(0, Place::address), bytes, keeps_own_chunk) };
        bytes == 0
    }

    unsafe fn launch(&self, on: &Collectives, moves: Moves<'_>, places: [Option<Place>; 2]) -> Result<()> {
        let (&Self { collective, bytes, .. }, Moves { launches, lsa, kernels, plan, .. }) = (self, moves);
        let (executor, chunks) = (&on.executor, collective.chunks(on.properties.size));
        let is_shared = if plan.pushes() { [false; 2] } else { collective.shared_sides() };
        let needs_staging = |side: usize| is_shared[side] && !places[side].is_some_and(Place::is_symmetric);
        let is_staged = [needs_staging(0) || kernels.scale.is_some(), needs_staging(1)];
        // SAFETY: the same contract.
        let is_there = unsafe { self.declare_output(on, launches, places, is_staged[1]) };
        let sides: [_; 2] = array::from_fn(|side| Side {
            place: places[side].unwrap_or_default(),
            chunks: chunks[side],
            len: bytes,
            item_bytes: 1,
            is_staged: is_staged[side],
            is_read: side == 0,
            is_written: side == 1 && !is_there,
            ..Side::default()
        });
        let max_len = if plan.pushes() && collective.root_only() != [false; 2] {
            // Every rank sends and receives, so slots and zeros take the place of the buffers that only the root has.
            Some(executor.piece_bytes(chunks[0].max(chunks[1])).min(ZEROS))
        } else if is_staged != [false; 2] {
            Some(executor.piece_bytes(chunks[0].max(chunks[1])))
        } else {
            (lsa.nodes > 1 && collective != Collective::AllReduce).then(|| executor.piece_bytes(lsa.nodes))
        };
        let copy = lsa.copier(plan);
        let scale = kernels.scale.as_deref().zip(self.reduction).map(|(function, by)| Copier {
            function,
            scalar: by.scalar.unwrap_or(0),
            item_bytes: by.element.bytes() as u64,
            ..copy
        });
        let pieces = Pieces { max_len, copy_in: scale.or(Some(copy)), copy_out: Some(copy) };
        // SAFETY: the same contract. Each move ends with a barrier, or uses no peer's buffer.
        unsafe {
            launches.in_pieces(sides, pieces, |launches, piece| {
                let (moves, slots) = (Moves { launches, ..moves }, executor.slots());
                let [from, to] = array::from_fn(|side| match places[side] {
                    Some(_) => {
                        let rank_step = if self.is_in_place && !is_staged[side] { bytes } else { 0 };
                        Chunks { place: piece.places[side], step: piece.steps[side], rank_step }
                    }
                    None => Chunks { place: slots[side], step: max_len.unwrap_or(0), rank_step: 0 },
                });
                if lsa.nodes > 1 {
                    moves.across_nodes(collective, from, to, slots, piece.len)
                } else if plan.pushes() {
                    moves.push(collective, from, to, slots[1], piece.len)
                } else {
                    moves.pull(collective, from, to, piece.len)
                }
            })
        }
    }
}
