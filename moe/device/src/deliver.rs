//! Moving tokens from the inbox to the caller's buffers. These kernels wait for nobody.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::slots::Slots;
use crate::work::{Distinct, Piece, copy, copy_scales, expert_words, lane, long_pieces, share, steps};

/// The parameters of a delivery.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Deliver {
    /// That of the dispatch.
    pub link: Link,
    /// The inbox.
    pub from: Slots,
    /// The address of the caller's rows.
    pub rows: u64,
    /// Their scales.
    pub scales: SliceMut<f32>,
    /// By rank, each route's weight, and by expert each row's. It may be empty.
    pub weights: SliceMut<f32>,
    /// By rank, each route's id. By expert, each row's route in the inbox.
    pub labels: SliceMut<i32>,
    /// By expert: how many rows each expert has.
    pub counts: SliceMut<i32>,
    /// By expert: where each one's rows start, and where the last one's room ends.
    pub offsets: SliceMut<i32>,
    /// By rank, how many rows each rank has room for, and by expert how many there are in all.
    pub capacity: u32,
    /// By expert: every offset is a multiple of this.
    pub alignment: u32,
    /// How many routes a token has.
    pub top_k: u32,
    /// Zero.
    pub reserved: u32,
}

/// The bank that was written last. The contract of its calls: the senders have ended.
struct Inbox {
    slots: Slots,
    ranks: u32,
    top_k: u32,
}

impl Inbox {
    #[inline(always)]
    fn new(comm: &DevComm, call: &Deliver, bank: u32) -> Self {
        Self { slots: call.from.in_bank(call.link, bank), ranks: comm.lsa_team().size(), top_k: call.top_k }
    }

    #[inline(always)]
    unsafe fn tokens(&self, sender: u32) -> u32 {
        // SAFETY: every rank has sent its number.
        unsafe { self.slots.tokens.local_slice().read_unchecked(sender) }
    }

    /// The most tokens that a rank has sent, and the last such rank.
    #[inline(always)]
    unsafe fn most_tokens(&self) -> (u32, u32) {
        // SAFETY: the same contract.
        (0..self.ranks).map(|rank| (unsafe { self.tokens(rank) }, rank)).fold((0, 0), Ord::max)
    }

    /// Gives lane `k` of a warp the number, the expert and the weight of a token's route `k`, if it is to this rank.
    #[inline(always)]
    unsafe fn route(&self, sender: u32, token: u32) -> Option<(u32, u32, f32)> {
        let Slots { ids, weights, capacity, has_weights, .. } = self.slots;
        let route = (sender * capacity + token) * self.top_k + lane();
        // SAFETY: the same contract.
        unsafe {
            (lane() < self.top_k && token < self.tokens(sender)).then_some(())?;
            let weight = if has_weights != 0 { weights.local_slice().read_unchecked(route) } else { 0.0 };
            Some((route, ids.local_slice().read_unchecked(route).try_into().ok()?, weight))
        }
    }

    /// How many routes an expert has from the ranks before `sender`.
    #[inline(always)]
    unsafe fn count_before(&self, expert: u32, sender: u32) -> u32 {
        // SAFETY: the same contract.
        (0..sender)
            .map(|rank| unsafe { self.slots.counts.local_slice().read_unchecked(expert * self.ranks + rank) })
            .sum()
    }

    /// Copies a piece of a token to each of the caller's rows that a lane brings.
    #[inline(always)]
    unsafe fn copy(&self, call: &Deliver, [sender, token]: [u32; 2], piece: Piece, row: Option<u32>) {
        let Slots { rows, scales, capacity, row_bytes, row_scales, .. } = self.slots;
        let slot = sender * capacity + token;
        // SAFETY: the rows are within the caller's capacity, and each has one token.
        unsafe {
            for (row, _) in Distinct::of(row) {
                let to = piece.in_row(call.rows as *const u8, row, row_bytes);
                copy(piece.in_row(rows.local(), slot, row_bytes), to, piece.bytes);
                copy_scales(
                    scales.local_slice().into(),
                    slot,
                    call.scales,
                    row,
                    if piece.start == 0 { row_scales } else { 0 },
                );
            }
        }
    }
}

impl Deliver {
    #[inline(always)]
    unsafe fn label(&self, index: u32, label: i32, weight: f32) {
        // SAFETY: one thread has each index.
        unsafe {
            self.labels.write_unchecked(index, label);
            if !self.weights.is_empty() {
                self.weights.write_unchecked(index, weight);
            }
        }
    }

    #[inline(always)]
    unsafe fn by_rank(&self, comm: &DevComm) -> Result<(), Timeout> {
        const MESSAGE: &str =
            "rank {} has sent {} tokens, and `rows` has room for {} from each rank; receive into a longer one";
        let Self { capacity, top_k, .. } = *self;
        // SAFETY: see the crate's contract. The warps' pieces are disjoint.
        unsafe {
            let pieces = long_pieces(comm.lsa_team().size() * capacity, self.from.row_bytes);
            let inbox = Inbox::new(comm, self, self.link.filled_bank(comm)?);
            let (most, sender) = inbox.most_tokens();
            if most > capacity {
                return Err(comm.reject(MESSAGE, [sender, most, capacity].map(i64::from)));
            }
            for piece in pieces {
                let (sender, token) = (piece.row / capacity.max(1), piece.row % capacity.max(1));
                let route = inbox.route(sender, token);
                if piece.start == 0 && lane() < top_k {
                    let (id, weight) = route.map_or((-1, 0.0), |(_, expert, weight)| (expert as i32, weight));
                    self.label(piece.row * top_k + lane(), id, weight);
                }
                inbox.copy(self, [sender, token], piece, route.map(|_| piece.row));
            }
        }
        Ok(())
    }

    /// An expert's rows are in the order of their ranks, and then of their routes.
    #[inline(always)]
    unsafe fn by_expert(&self, comm: &DevComm) -> Result<(), Timeout> {
        const MESSAGE: &str = "the experts get {} rows, and `rows` has room for {}; receive into a longer one";
        let (block, offsets, experts, mut total) = (Block::this(), expert_words(), self.counts.len() as u32, 0);
        let room_for = |count: u32| count.next_multiple_of(self.alignment.max(1));
        // SAFETY: see the crate's contract. The warps' pieces are disjoint, and a sync follows the offsets' writes.
        unsafe {
            let inbox = Inbox::new(comm, self, self.link.filled_bank(comm)?);
            let (most, _) = inbox.most_tokens();
            for expert in steps(0, block.size(), experts).map(|first| first + block.thread_rank()) {
                let room = if expert < experts { room_for(inbox.count_before(expert, inbox.ranks)) } else { 0 };
                let end = total + block.inclusive_scan(room, |a, b| a + b);
                (expert < experts).then(|| offsets.write_unchecked(expert, end - room));
                total = block.broadcast(end, block.size() - 1);
            }
            block.sync();
            if total > self.capacity {
                return Err(comm.reject(MESSAGE, [total, self.capacity].map(i64::from)));
            }

            for piece in long_pieces(inbox.ranks * most, self.from.row_bytes) {
                let (sender, token, mut row) = (piece.row / most.max(1), piece.row % most.max(1), None);
                if let Some((route, expert, weight)) = inbox.route(sender, token) {
                    let place =
                        inbox.count_before(expert, sender) + inbox.slots.places.local_slice().read_unchecked(route);
                    let row = *row.insert(offsets.read_unchecked(expert) + place);
                    (piece.start == 0).then(|| self.label(row, route as i32, weight));
                }
                inbox.copy(self, [sender, token], piece, row);
            }
            for expert in share(experts, Turn::among_blocks()) {
                let (offset, count) = (offsets.read_unchecked(expert), inbox.count_before(expert, inbox.ranks));
                self.offsets.write_unchecked(expert, offset as i32);
                self.counts.write_unchecked(expert, count as i32);
                steps(offset + count, 1, offset + room_for(count)).for_each(|padding| self.label(padding, -1, 0.0));
            }
            share(1, Turn::among_blocks()).for_each(|_| self.offsets.write_unchecked(experts, total as i32));
        }
        Ok(())
    }
}

kernel! {
    /// Gives each rank's tokens a run of rows.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_deliver_by_rank(comm: DevComm, call: Deliver) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract.
        unsafe { call.by_rank(&comm) }
    }

    /// Gives each expert's routes a run of rows. The launch poisons the offsets.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_deliver_by_expert(comm: DevComm, call: Deliver) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract.
        unsafe { call.by_expert(&comm).inspect_err(|_| poison(Block::this(), call.counts.as_ptr(), call.counts.len())) }
    }
}
