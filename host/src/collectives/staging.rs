//! Peers reach only symmetric memory, so any other buffer that they need goes through the staging
//! memory, a piece of each block at a time.
//!
//! It is a pipeline of three stages: while one piece is communicated, the one before is copied out
//! and the one after is copied in. So each direction has two slots, which the pieces use in turn.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use symfuse_kernels::SymPtr;

use super::call::{Collective, Transfer};
use super::lsa::Lsa;
use super::moves::{Moves, Side, reduction_of};
use super::operand::Place;
use crate::error::require;
use crate::gpu::Stream;
use crate::{Backend, Communicator, Result, SymBuffer, SymView};

/// Staged blocks start at multiples of this.
const ALIGNMENT: u64 = 512;
const SLOTS: u64 = 4;
/// The memory starts with this many bytes that stay zero. The slots follow, and then the sums of an RMSNorm.
const ZEROS: u64 = 512 << 10;
/// Enough for a few of the longest rows.
const FEWEST_SUMS: usize = 256 << 10;

pub(super) struct Staging {
    memory: SymBuffer<u8>,
    slots_bytes: u64,
    /// Where the copies run beside the communication. Ranks that share a GPU have none: there the
    /// two need the same memory bandwidth, and more streams could block each other's queues.
    copy_stream: Option<Arc<CudaStream>>,
}

impl Staging {
    pub fn new(comm: &Communicator, bytes: usize) -> Result<Self> {
        let (ranks, least) = (comm.size(), (SLOTS * ALIGNMENT) as usize * comm.size() as usize);
        require!(bytes >= least, "`staging_bytes` is {bytes}; {ranks} ranks need at least {least}");
        let memory = comm.alloc(bytes.saturating_add(ZEROS as usize + (bytes / 4).max(FEWEST_SUMS)))?;
        let has_own_gpu = matches!(comm.properties().backend, Backend::Gpu { ranks_on_device: 1, .. });
        let copy_stream = comm.stream().filter(|_| has_own_gpu).map(|own| own.context().new_stream()).transpose()?;
        Ok(Self { memory, slots_bytes: bytes as u64 / ALIGNMENT * ALIGNMENT, copy_stream })
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    pub fn zeros(&self) -> u64 {
        self.memory.address()
    }

    /// Peers may still read these after the kernel that wrote them has ended, so they are no slot.
    pub fn sums(&self) -> SymPtr<u8> {
        self.memory.sym_ptr().add(ZEROS + self.slots_bytes)
    }

    pub fn sums_bytes(&self) -> u64 {
        self.bytes() as u64 - ZEROS - self.slots_bytes
    }

    /// The most bytes of each of `blocks` blocks that a slot holds.
    pub fn piece(&self, blocks: u32) -> u64 {
        self.slots_bytes / SLOTS / u64::from(blocks) / ALIGNMENT * ALIGNMENT
    }

    /// About the most launches of a call.
    pub fn launches(&self, bytes: u64, blocks: u32) -> u64 {
        5 * bytes.div_ceil(self.piece(blocks))
    }

    /// The slots for what is sent and for what is received, in this piece's turn.
    pub fn slots(&self, piece: u64) -> [Place; 2] {
        let view = SymView::from(&self.memory);
        let start = Place { address: view.address(), shared: Some(view.sym_ptr()) };
        [0, 2].map(|first| start.at(ZEROS + (first + piece % 2) * self.piece(1)))
    }
}

/// A call, cut into pieces.
pub(super) struct Pipeline<'a> {
    moves: Moves<'a>,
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
        let [shares_send, shares_recv] = if plan.pushes() { [false; 2] } else { shared_sides(collective) };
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
        Self { moves: Moves { lsa, plan, stream, reduction, root }, collective, transfer, is_staged, blocks, piece }
    }

    /// # Safety
    ///
    /// The transfer's buffers are this rank's, have its lengths, and live until the stream has done the work.
    pub unsafe fn run(&self) -> Result<()> {
        let Some(last) = self.transfer.bytes.div_ceil(self.piece).checked_sub(1) else { return Ok(()) };
        let Moves { lsa, stream, .. } = self.moves;
        let copy_stream = lsa.staging.copy_stream.as_deref().filter(|_| last > 0 && self.is_staged != [false; 2]);
        let own_stream = copy_stream.and(lsa.rank.as_gpu()).map(|gpu| gpu.stream());
        let streams = copy_stream.zip(stream.or(own_stream.as_deref().map(Stream::Cudarc)));
        let beside = Moves { stream: copy_stream.map(Stream::Cudarc).or(stream), ..self.moves };
        // SAFETY: the pieces are in the buffers and the slots. Peers use a slot only between the
        // barriers of its piece, when this rank's copies are in the other slots.
        unsafe {
            self.copy_in(&self.moves, 0)?;
            for piece in 0..=last {
                streams.map_or(Ok(()), |(copies, main)| Stream::Cudarc(copies).join(main, copies.context()))?;
                self.communicate(piece)?;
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
        let (Some(own), true) = (self.own(self.transfer.recv, piece), self.is_staged[1]) else { return Ok(()) };
        // SAFETY: see `run`.
        unsafe { moves.on_this_rank(self.slots(piece)[1], own, self.blocks[1], self.length(piece), None) }
    }

    unsafe fn communicate(&self, piece: u64) -> Result<()> {
        let Self { ref moves, collective, transfer, is_staged, .. } = *self;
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

/// Whether peers load from `send`, and store to `recv`, in a pull.
fn shared_sides(collective: Collective) -> [bool; 2] {
    match collective {
        Collective::AllReduce => [true, true],
        Collective::Reduce | Collective::ReduceScatter | Collective::Gather => [true, false],
        Collective::Broadcast | Collective::AllGather | Collective::AllToAll | Collective::Scatter => [false, true],
    }
}
