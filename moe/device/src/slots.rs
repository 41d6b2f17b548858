//! Where rows arrive: in the caller's windows, or in a bank of the inbox.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::work::Piece;

/// Where a rank receives tokens. Token `t` of rank `r` has slot `r * capacity + t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Slots {
    /// Each slot's row, if this rank needs it.
    pub rows: SymPtr<u8>,
    /// That row's scales.
    pub scales: SymPtr<f32>,
    /// Each route's expert among this rank's, or -1.
    pub ids: SymPtr<i32>,
    /// Each route's weight, or zero if its id is -1.
    pub weights: SymPtr<f32>,
    /// By expert: for each route, how many earlier ones of its rank have the same expert.
    pub places: SymPtr<u32>,
    /// By expert: how many routes each of this rank's experts has from each rank.
    pub counts: SymPtr<u32>,
    /// In the inbox: how many tokens each rank has.
    pub tokens: SymPtr<u32>,
    /// How many slots each rank has.
    pub capacity: u32,
    /// The length of a row.
    pub row_bytes: u32,
    /// How many scales a row has.
    pub row_scales: u32,
    /// Not zero if the weights are sent.
    pub has_weights: u32,
}

impl Slots {
    #[inline(always)]
    pub(crate) fn in_bank(mut self, link: Link, bank: u32) -> Self {
        (self.rows, self.ids) = (link.in_bank(bank, self.rows), link.in_bank(bank, self.ids));
        [self.scales, self.weights] = [self.scales, self.weights].map(|floats| link.in_bank(bank, floats));
        [self.places, self.counts, self.tokens] =
            [self.places, self.counts, self.tokens].map(|words| link.in_bank(bank, words));
        self
    }

    /// That of one of this rank's tokens.
    #[inline(always)]
    pub(crate) fn slot(&self, comm: &DevComm, token: u32) -> u32 {
        comm.lsa_team().rank() * self.capacity + token
    }

    #[inline(always)]
    pub(crate) fn place_on(&self, comm: &DevComm, rank: u32, piece: Piece) -> *mut u8 {
        piece.in_row(self.rows.peer(comm, rank), self.slot(comm, piece.row), self.row_bytes)
    }
}

/// Where results are summed from. Row `index * capacity + token` of the caller's window is for that token of rank `index`.
/// In the inbox it is this rank's token's result from rank `index` or, by expert, for its pick `index`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Results {
    /// Their first row.
    pub rows: SymPtr<u8>,
    /// How many rows there are for each rank or pick.
    pub capacity: u32,
    /// The length of a row.
    pub row_bytes: u32,
}

impl Results {
    #[inline(always)]
    pub(crate) fn in_bank(self, link: Link, bank: u32) -> Self {
        Self { rows: link.in_bank(bank, self.rows), ..self }
    }

    #[inline(always)]
    pub(crate) fn place_on(self, comm: &DevComm, [rank, index, token]: [u32; 3], piece: Piece) -> *mut u8 {
        piece.in_row(self.rows.peer(comm, rank), index * self.capacity + token, self.row_bytes)
    }
}
