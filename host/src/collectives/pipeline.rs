//! Peers reach only symmetric memory, so any other buffer that they need goes through the staging
//! memory, a piece of each block at a time.
//!
//! It is a pipeline of three stages: while one piece is communicated, the one before is copied out
//! and the one after is copied in.

use symfuse_kernels::abi::Output;

use super::call::{Collective, Transfer};
use super::lsa::Lsa;
use super::moves::{Moves, Side, reduction_of};
use super::operand::Place;
use super::staging::ZEROS;
use crate::Result;
use crate::gpu::Stream;

/// A call, cut into pieces.
pub(super) struct Pipeline<'a> {
    pub moves: Moves<'a>,
    collective: Collective,
    transfer: &'a Transfer,
    /// Whether `send` and `recv` are staged, and how many blocks they have.
    is_staged: [bool; 2],
    blocks: [u32; 2],
    piece: u64,
}

impl<'a> Pipeline<'a> {
    pub fn new(lsa: &'a Lsa, collective: Collective, transfer: &'a Transfer, stream: Option<Stream<'a>>) -> Self {
        let &Transfer { send, recv, bytes, root, .. } = transfer;
        let (plan, blocks) = (lsa.plan(collective, bytes), collective.blocks(lsa.rank.properties.size));
        let reduction = reduction_of(collective, plan, transfer);
        let is_plain = |place: Option<Place>| place.is_none_or(|place| place.shared.is_none());
        let [shares_send, shares_recv] = if plan.pushes() { [false; 2] } else { collective.shared_sides() };
        let is_scaled = reduction.is_some_and(|by| by.scalar.is_some());
        let is_staged = [is_scaled || shares_send && is_plain(send), shares_recv && is_plain(recv)];

        let piece = if plan.pushes() && collective.root_only() != [false; 2] {
            // Every rank sends and receives, so slots and zeros stand in for the buffers that only the root has.
            lsa.staging.piece(blocks[0].max(blocks[1])).min(ZEROS)
        } else if is_staged != [false; 2] {
            lsa.staging.piece(blocks[0].max(blocks[1]))
        } else if lsa.nodes() > 1 && collective != Collective::AllReduce {
            lsa.staging.piece(lsa.nodes())
        } else {
            bytes.max(1)
        };
        let mut signature = transfer.sign(collective, plan.algorithm, &lsa.rank.properties);
        if is_staged[1] && blocks[1] > 1 && signature.output.keeps_own_part != 0 {
            // The copy out of the staging memory overwrites the rank's own block too.
            signature.output = Output { bytes: u64::from(blocks[1]) * bytes, keeps_own_part: 0, ..signature.output };
        }
        Self {
            moves: Moves { lsa, plan, stream, signature, reduction, root },
            collective,
            transfer,
            is_staged,
            blocks,
            piece,
        }
    }

    /// # Safety
    ///
    /// The transfer's buffers are this rank's, have its lengths, and live until the stream has done the work.
    pub unsafe fn run(&self) -> Result<()> {
        let Some(last) = self.transfer.bytes.div_ceil(self.piece).checked_sub(1) else {
            return self.moves.meet_peers();
        };
        let Moves { lsa, stream, .. } = self.moves;
        let copy_stream = lsa.staging.copy_stream.as_deref().filter(|_| last > 0 && self.is_staged != [false; 2]);
        let own_stream = copy_stream.and(lsa.rank.as_gpu()).map(|gpu| gpu.stream());
        let streams = match copy_stream.zip(stream.or(own_stream.as_deref().map(Stream::Cudarc))) {
            Some((copies, main)) if Stream::Cudarc(copies).can_join(main)? => Some((copies, main)),
            _ => None,
        };
        let early = self.moves.before_the_end();
        let beside = Moves { stream: streams.map(|(copies, _)| Stream::Cudarc(copies)).or(stream), ..early };
        // SAFETY: the pieces are in the buffers and the slots. Peers use a slot only between the
        // barriers of its piece, when this rank's copies are in the other slots.
        unsafe {
            self.copy_in(&early, 0)?;
            for piece in 0..=last {
                streams.map_or(Ok(()), |(copies, main)| Stream::Cudarc(copies).join(main, copies.context()))?;
                self.communicate(if piece == last { &self.moves } else { &early }, piece)?;
                if piece > 0 {
                    self.copy_out(&beside, piece - 1)?;
                }
                if piece < last {
                    self.copy_in(&beside, piece + 1)?;
                }
                streams.map_or(Ok(()), |(copies, main)| main.join(Stream::Cudarc(copies), copies.context()))?;
            }
            self.copy_out(&self.moves, last)
        }
    }

    unsafe fn copy_in(&self, moves: &Moves<'_>, piece: u64) -> Result<()> {
        let (Some(own), true) = (self.own(self.transfer.send, piece), self.is_staged[0]) else { return Ok(()) };
        let scalar = self.transfer.reduction.and_then(|by| by.scalar);
        // SAFETY: see `run`.
        unsafe { moves.on_this_rank(own, self.slots(piece)[0], self.blocks[0], self.length(piece), scalar) }
    }

    unsafe fn copy_out(&self, moves: &Moves<'_>, piece: u64) -> Result<()> {
        // A root that works in place has its result already, and keeps it if the call fails.
        let is_needed = self.is_staged[1] && self.moves.signature.output.keeps_own_part == 0;
        let (Some(own), true) = (self.own(self.transfer.recv, piece), is_needed) else { return Ok(()) };
        // SAFETY: see `run`.
        unsafe { moves.on_this_rank(self.slots(piece)[1], own, self.blocks[1], self.length(piece), None) }
    }

    unsafe fn communicate(&self, moves: &Moves<'_>, piece: u64) -> Result<()> {
        let Self { collective, transfer, is_staged, .. } = *self;
        let (slots, length) = (self.slots(piece), self.length(piece));
        let places = [transfer.send, transfer.recv];
        let [from, to] =
            [0, 1].map(|side| self.own(places[side], piece).filter(|_| !is_staged[side]).unwrap_or(slots[side]));
        // SAFETY: see `run`.
        unsafe {
            if moves.lsa.nodes() > 1 {
                moves.across_nodes(collective, from, to, slots.map(|slot| slot.place), length)
            } else if moves.plan.pushes() {
                moves.push(collective, from, to, slots[1].place, length)
            } else {
                moves.pull(collective, from, to, length)
            }
        }
    }

    fn own(&self, place: Option<Place>, piece: u64) -> Option<Side> {
        let (step, in_place) = (self.transfer.bytes, self.transfer.in_place);
        place.map(|place| Side { place: place.at(piece * self.piece), step, drift: if in_place { step } else { 0 } })
    }

    fn slots(&self, piece: u64) -> [Side; 2] {
        self.moves.lsa.staging.slots(piece).map(|place| Side { place, step: self.piece, drift: 0 })
    }

    fn length(&self, piece: u64) -> u64 {
        self.piece.min(self.transfer.bytes - piece * self.piece)
    }
}
