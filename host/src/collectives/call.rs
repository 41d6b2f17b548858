//! One call of a collective: its shape, its checks, and where its buffers are.

use std::sync::Arc;

use symfuse_kernels::abi::{Output, Signature};

use super::operand::{Buffer, Place};
use super::operator::Reduction;
use super::tracking::{InUse, Tracking};
use crate::element::ElementType;
use crate::error::require;
use crate::gpu::Stream;
use crate::rank::Rank;
use crate::signature::{Description, PRE_MUL_SUM};
use crate::{Algorithm, Error, Properties, Result};

/// A kind of collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is a method of `Collectives`")]
pub enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
}

impl Collective {
    /// How many blocks its `send` and its `recv` have.
    pub(super) fn blocks(self, ranks: u32) -> [u32; 2] {
        match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce => [1, 1],
            Self::AllGather | Self::Gather => [1, ranks],
            Self::ReduceScatter | Self::Scatter => [ranks, 1],
            Self::AllToAll => [ranks, ranks],
        }
    }

    /// Whether only the root uses its `send`, and its `recv`.
    pub(super) fn root_only(self) -> [bool; 2] {
        [matches!(self, Self::Broadcast | Self::Scatter), matches!(self, Self::Reduce | Self::Gather)]
    }

    /// Whether peers load from `send`, and store to `recv`, in a pull.
    pub(super) fn shared_sides(self) -> [bool; 2] {
        match self {
            Self::AllReduce => [true, true],
            Self::Reduce | Self::ReduceScatter | Self::Gather => [true, false],
            Self::Broadcast | Self::AllGather | Self::AllToAll | Self::Scatter => [false, true],
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Collective(Collective),
    Send,
    Recv,
}

pub(super) enum Buffers<'a> {
    Apart([Option<Buffer<'a>>; 2]),
    /// The larger side, of which the smaller one is this rank's block.
    InPlace(Buffer<'a>),
}

pub(super) struct Call<'a> {
    pub kind: Kind,
    pub buffers: Buffers<'a>,
    pub element: ElementType,
    pub reduction: Option<Reduction>,
    /// The root, or the peer.
    pub root: u32,
    pub stream: Option<Stream<'a>>,
}

/// A checked call, as the engines see it.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    /// `None` where this rank has no use for it.
    pub send: Option<Place>,
    pub recv: Option<Place>,
    /// The bytes in a block.
    pub bytes: u64,
    pub element: ElementType,
    pub reduction: Option<Reduction>,
    pub root: u32,
    /// Whether the side with one block is this rank's block of the other.
    pub in_place: bool,
}

impl Transfer {
    /// A step of a call that is left to NCCL.
    pub fn step(send: Place, recv: Place, bytes: u64, reduction: Option<Reduction>) -> Self {
        let element = ElementType::of::<u8>();
        Self { send: Some(send), recv: Some(recv), bytes, element, reduction, root: 0, in_place: false }
    }

    /// What a failure of `collective` poisons: the result, less what is this rank's own input and right as it stands.
    fn output(&self, collective: Collective, properties: &Properties) -> Output {
        let (Some(recv), blocks) = (self.recv, collective.blocks(properties.size)) else { return Output::default() };
        let own = |place: Place, blocks: u32| {
            place.address + if blocks > 1 { u64::from(properties.rank) * self.bytes } else { 0 }
        };
        let is_there =
            self.reduction.is_none() && self.send.is_some_and(|send| own(send, blocks[0]) == own(recv, blocks[1]));
        let bytes = match (is_there, blocks[1]) {
            (true, 1) => 0,
            (true, _) => self.bytes,
            (false, blocks) => u64::from(blocks) * self.bytes,
        };
        Output { address: recv.address, bytes, keeps_own_part: is_there.into() }
    }

    /// A push uses no peer's buffer, but a mistake should not wait for a larger call to show.
    pub fn sign(&self, collective: Collective, algorithm: Algorithm, properties: &Properties) -> Signature {
        let &Self { send, recv, bytes, element, reduction, root, in_place } = self;
        let drifts = in_place && matches!(collective, Collective::Gather | Collective::Scatter);
        let location = |side: usize| {
            let place = [send, recv][side].filter(|_| collective.shared_sides()[side]);
            // NCCL knows a window even if it is staged.
            let place = place.map(|place| if algorithm == Algorithm::Nccl { place } else { place.as_kernels_see_it() });
            place.map(|place| place.location(drifts.then_some(u64::from(properties.rank) * bytes))).unwrap_or_default()
        };
        // Complex numbers are told apart by their parts.
        let plain = Description::of(collective as u8, reduction.map_or(element, |by| by.element), bytes);
        let description = Description {
            operator: reduction
                .map_or(plain.operator, |by| if by.scalar.is_some() { PRE_MUL_SUM } else { by.op as u8 }),
            algorithm: algorithm as u8,
            root: if collective.root_only() == [false; 2] { plain.root } else { root as u16 },
            ..plain
        };
        description.sign([0, 1].map(location), self.output(collective, properties))
    }
}

const NAMES: [&str; 2] = ["`send`", "`recv`"];

impl<'a> Call<'a> {
    pub fn is_message(&self) -> bool {
        !matches!(self.kind, Kind::Collective(_))
    }

    fn blocks(&self, ranks: u32) -> [usize; 2] {
        match self.kind {
            Kind::Collective(collective) => collective.blocks(ranks).map(|blocks| blocks as usize),
            Kind::Send | Kind::Recv => [1, 1],
        }
    }

    /// Whether this rank uses `send`, and `recv`.
    fn uses(&self, rank: u32) -> [bool; 2] {
        match self.kind {
            Kind::Collective(collective) => collective.root_only().map(|root_only| !root_only || rank == self.root),
            kind => [kind == Kind::Send, kind == Kind::Recv],
        }
    }

    /// Checks all but the addresses, and returns the bytes in a block.
    pub fn check(&mut self, rank: &Arc<Rank>) -> Result<u64> {
        let (own, ranks, root) = (rank.properties.rank, rank.properties.size, self.root);
        let role = if matches!(self.kind, Kind::Collective(_)) { "`root`" } else { "`peer`" };
        require!(root < ranks, "{role} is {root} and there are {ranks} ranks, numbered from 0");
        if let Some(stream) = self.stream {
            rank.gpu("a CUDA stream")?.check_other_stream(stream)?;
        }
        let (blocks, uses) = (self.blocks(ranks), self.uses(own));
        let items = |name: &str, buffer: &Buffer<'_>, blocks: usize| {
            buffer.belongs_to(rank, name)?;
            let len = buffer.len;
            require!(
                len.is_multiple_of(blocks),
                "{name} has {len} elements; that must be a multiple of the {ranks} ranks"
            );
            Ok(len / blocks)
        };
        let items = match &mut self.buffers {
            Buffers::InPlace(data) => items("`data`", data, blocks[0].max(blocks[1]))?,
            Buffers::Apart(buffers) => {
                for side in 0..2 {
                    buffers[side].take_if(|_| !uses[side]);
                    require!(
                        buffers[side].is_some() == uses[side],
                        "{} is `None` on rank {own}, which is the root and needs it",
                        NAMES[side]
                    );
                }
                if let [Some(send), Some(recv)] = buffers {
                    let ([from, to], relation) = (
                        [send.len, recv.len],
                        match blocks[0].cmp(&blocks[1]) {
                            std::cmp::Ordering::Equal => format_args!("they must match"),
                            std::cmp::Ordering::Less => format_args!("`recv` must have as many for each rank"),
                            std::cmp::Ordering::Greater => format_args!("`send` must have as many for each rank"),
                        },
                    );
                    require!(
                        from as u128 * blocks[1] as u128 == to as u128 * blocks[0] as u128,
                        "`send` has {from} elements and `recv` has {to}, with {ranks} ranks; {relation}"
                    );
                }
                (0..2).try_fold(0, |found, side| {
                    buffers[side].as_ref().map_or(Ok(found), |buffer| items(NAMES[side], buffer, blocks[side]))
                })?
            }
        };
        Ok((items * self.element.bytes) as u64)
    }

    pub fn is_tracked(&self) -> bool {
        match &self.buffers {
            Buffers::InPlace(data) => data.home().is_some(),
            Buffers::Apart(buffers) => buffers.iter().flatten().any(|buffer| buffer.home().is_some()),
        }
    }

    /// Finds the buffers of a checked call, and has `stream` wait for their other users until the guards are dropped.
    pub fn acquire<'b>(
        &'b mut self,
        rank: &'b Rank,
        bytes: u64,
        tracking: Option<Tracking<'b>>,
    ) -> Result<(Transfer, [Option<InUse<'b>>; 2])> {
        let (own, ranks) = (rank.properties.rank, rank.properties.size);
        let (blocks, uses, kind) = (self.blocks(ranks), self.uses(own), self.kind);
        let element = self.element;
        let (reduction, root, in_place) = (self.reduction, self.root, matches!(self.buffers, Buffers::InPlace(_)));
        // In place, the side with one block starts this far into the other.
        let offsets = [0, 1].map(|side| if blocks[side] < blocks[1 - side] { u64::from(own) * bytes } else { 0 });
        let ([send, recv], guards) = match &mut self.buffers {
            Buffers::InPlace(data) => {
                let (place, guard) = data.acquire(rank, tracking)?;
                ([0, 1].map(|side| Some(place.at(offsets[side])).filter(|_| uses[side])), [guard, None])
            }
            Buffers::Apart(buffers) => {
                let [send, recv] = buffers
                    .each_mut()
                    .map(|buffer| buffer.as_mut().map(|buffer| buffer.acquire(rank, tracking)).transpose());
                let [(send, first), (recv, second)] = [send?.unzip(), recv?.unzip()];
                ([send, recv], [first.flatten(), second.flatten()])
            }
        };
        if let Some((send, recv)) = send.zip(recv).filter(|_| !in_place) {
            let lengths = blocks.map(|blocks| blocks as u64 * bytes);
            let may_be_in_place = kind != Kind::Collective(Collective::AllToAll);
            for [from, to] in send.overlaps(lengths[0], recv, lengths[1]) {
                if !(may_be_in_place
                    && from + offsets[1] == to + offsets[0]
                    && from.wrapping_sub(to) == send.address.wrapping_sub(recv.address))
                {
                    return Err(Error::InvalidArgument(format!(
                        "`send` at {from:#x} and `recv` at {to:#x} overlap; keep them apart, or lay them out in place"
                    )));
                }
            }
        }
        Ok((Transfer { send, recv, bytes, element, reduction, root, in_place }, guards))
    }
}
