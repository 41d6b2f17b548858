//! What is where in a bank of a mixture of experts' inbox.

use symfuse_moe_kernels::SCALE_GROUP;

use crate::{Layout, MoeOptions, Shape};

const LINE_BYTES: u64 = 128;
const PACK_BYTES: u64 = 16;

/// The offsets of the parts of [`Slots`](symfuse_moe_kernels::slots::Slots). Its `tokens` are first.
#[derive(Clone, Copy, Debug)]
pub struct Inbox {
    pub counts: u64,
    pub ids: u64,
    pub weights: u64,
    pub places: u64,
    pub rows: u64,
    pub bytes: u64,
    /// The room for a row and its scales.
    pub slot_bytes: u64,
    slots: u64,
}

/// What a row takes with its scales.
pub fn slot_bytes(row_bytes: u64, scales: u64) -> u64 {
    row_bytes.next_multiple_of(PACK_BYTES) + 4 * scales
}

impl Inbox {
    pub fn new(options: &MoeOptions, ranks: u32) -> Self {
        let Shape { max_tokens, hidden, experts, top_k } = options.shape;
        let [ranks, max_tokens, hidden, experts, top_k] =
            [ranks as usize, max_tokens, hidden, experts, top_k].map(|size| size as u64);
        let quantised = slot_bytes(hidden, hidden.div_ceil(SCALE_GROUP.into()));
        // The weights' gradients come back as rows of `top_k` floats.
        let slot_bytes = slot_bytes((hidden * options.element.bytes() as u64).max(4 * top_k), 0).max(quantised);
        let (slots, is_by_expert) = (ranks * max_tokens, options.layout == Layout::ByExpert);

        let words = |count: u64| (4 * count).next_multiple_of(LINE_BYTES);
        let counts = words(ranks);
        let ids = counts + words(experts.div_ceil(ranks) * ranks);
        let weights = ids + words(slots * top_k);
        let places = weights + words(slots * top_k);
        let rows = places + if is_by_expert { words(slots * top_k) } else { 0 };
        let bytes = rows + slots.max(if is_by_expert { top_k * max_tokens } else { 0 }) * slot_bytes;
        Self { counts, ids, weights, places, rows, bytes, slot_bytes, slots }
    }

    /// The scales follow the rows of a call.
    pub fn scales(&self, row_bytes: u64) -> u64 {
        self.rows + self.slots * slot_bytes(row_bytes, 0)
    }
}
