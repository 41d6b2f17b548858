//! Moving tokens from the inbox to the caller's buffers. These kernels wait for nobody.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::dispatch::Slots;
use crate::link::Link;
use crate::work::{Piece, Stop, Stops, expert_words, pieces, share, steps};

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

/// A delivery, from the bank that was written last.
struct Inbox<'a> {
    call: &'a Deliver,
    bank: u32,
    ranks: u32,
}

impl Inbox<'_> {
    #[inline(always)]
    fn part<T>(&self, place: SymPtr<T>) -> SliceMut<T> {
        self.call.link.in_bank(self.bank, place).local_slice()
    }

    /// The most tokens that a rank has sent, and the last such rank.
    #[inline(always)]
    unsafe fn most_tokens(&self) -> (u32, u32) {
        // SAFETY: the senders have ended.
        (0..self.ranks)
            .map(|rank| (unsafe { self.part(self.call.from.tokens).read_unchecked(rank) }, rank))
            .fold((0, 0), Ord::max)
    }

    /// Gives lane `k` of a warp the number and the expert of a token's route `k`, if it is to this rank.
    #[inline(always)]
    unsafe fn route(&self, sender: u32, token: u32) -> Option<(u32, u32)> {
        let (Deliver { from, top_k, .. }, lane) = (self.call, Warp::this().thread_rank());
        let route = (sender * from.capacity + token) * top_k + lane;
        // SAFETY: the senders have ended.
        let id = unsafe {
            let is_sent = lane < *top_k && token < self.part(from.tokens).read_unchecked(sender);
            if is_sent { self.part(from.ids).read_unchecked(route) } else { -1 }
        };
        (id >= 0).then_some((route, id as u32))
    }

    /// How many routes an expert has from the ranks before `sender`.
    #[inline(always)]
    unsafe fn count_before(&self, expert: u32, sender: u32) -> u32 {
        // SAFETY: the senders have ended.
        (0..sender)
            .map(|rank| unsafe { self.part(self.call.from.counts).read_unchecked(expert * self.ranks + rank) })
            .sum()
    }

    /// Copies a piece of a token to each of the caller's rows that a lane brings.
    #[inline(always)]
    unsafe fn copy(&self, sender: u32, token: u32, piece: Piece, row: Option<u32>) {
        let Deliver { from, rows, scales, .. } = *self.call;
        let (slot, count) = (sender * from.capacity + token, if piece.start == 0 { from.row_scales } else { 0 });
        // SAFETY: the rows are within the capacity, and each has one token.
        unsafe {
            let stops = Stops::gather(row.map(|row| Stop::new(Piece { row, ..piece }.at(rows, from.row_bytes), row)));
            stops.copy(
                Piece { row: slot, ..piece }.at(self.part(from.rows).as_ptr() as u64, from.row_bytes),
                piece.bytes,
            );
            let place =
                |row| SliceMut::from_raw(scales.as_ptr() as u64 + 4 * u64::from(row) * u64::from(count), count.into());
            stops.copy_scales(self.part(from.scales).into(), slot, count, place);
        }
    }
}

#[inline(always)]
unsafe fn by_rank(comm: &DevComm, call: &Deliver) -> Result<(), Timeout> {
    let (Deliver { from, capacity, top_k, .. }, warp) = (*call, Warp::this());
    // SAFETY: see the crate's contract. The warps' pieces are disjoint.
    unsafe {
        let inbox = Inbox { call, bank: call.link.filled_bank(comm)?, ranks: comm.lsa_team().size() };
        let (most, sender) = inbox.most_tokens();
        if most > capacity {
            let message =
                "rank {} has sent {} tokens, and `rows` has room for {} from each rank; receive into a longer one";
            return Err(comm.reject(message, [sender, most, capacity].map(i64::from)));
        }
        for piece in pieces(inbox.ranks * capacity, from.row_bytes) {
            let (sender, token) = (piece.row / capacity.max(1), piece.row % capacity.max(1));
            let route = inbox.route(sender, token);
            if piece.start == 0 && warp.thread_rank() < top_k {
                let at = piece.row * top_k + warp.thread_rank();
                call.labels.write_unchecked(at, route.map_or(-1, |(_, expert)| expert as i32));
                if !call.weights.is_empty() {
                    call.weights.write_unchecked(
                        at,
                        route.map_or(0.0, |(route, _)| inbox.part(from.weights).read_unchecked(route)),
                    );
                }
            }
            let is_needed = warp.ballot(route.is_some()).count > 0;
            inbox.copy(sender, token, piece, (is_needed && warp.thread_rank() == 0).then_some(piece.row));
        }
    }
    Ok(())
}

/// An expert's rows are in the order of their ranks, and then of their routes.
#[inline(always)]
unsafe fn by_expert(comm: &DevComm, call: &Deliver) -> Result<(), Timeout> {
    let (Deliver { from, alignment, .. }, block, offsets) = (*call, Block::this(), expert_words());
    let (experts, mut first, mut total) = (call.counts.len() as u32, 0, 0);
    let room_for = |count: u32| count.next_multiple_of(alignment.max(1));
    let label = |row: u32, origin: i32, weight: f32| {
        // SAFETY: one thread has each row.
        unsafe {
            call.labels.write_unchecked(row, origin);
            (!call.weights.is_empty()).then(|| call.weights.write_unchecked(row, weight));
        }
    };
    // SAFETY: see the crate's contract. The warps' pieces are disjoint, and a sync follows the offsets' writes.
    unsafe {
        let inbox = Inbox { call, bank: call.link.filled_bank(comm)?, ranks: comm.lsa_team().size() };
        while first < experts {
            keep_rolled();
            let expert = first + block.thread_rank();
            let room = if expert < experts { room_for(inbox.count_before(expert, inbox.ranks)) } else { 0 };
            let end = total + block.inclusive_scan(room, |a, b| a + b);
            (expert < experts).then(|| offsets.write_unchecked(expert, end - room));
            (first, total) = (first + block.size(), block.broadcast(end, block.size() - 1));
        }
        block.sync();
        if total > call.capacity {
            let message = "the experts get {} rows, and `rows` has room for {}; receive into a longer one";
            return Err(comm.reject(message, [total, call.capacity].map(i64::from)));
        }

        let (most, _) = inbox.most_tokens();
        for piece in pieces(inbox.ranks * most, from.row_bytes) {
            let (sender, token) = (piece.row / most.max(1), piece.row % most.max(1));
            let row = inbox.route(sender, token).map(
                #[inline(always)]
                |(route, expert)| {
                    let row = offsets.read_unchecked(expert)
                        + inbox.count_before(expert, sender)
                        + inbox.part(from.places).read_unchecked(route);
                    if piece.start == 0 {
                        label(
                            row,
                            route as i32,
                            if from.has_weights != 0 { inbox.part(from.weights).read_unchecked(route) } else { 0.0 },
                        );
                    }
                    row
                },
            );
            inbox.copy(sender, token, piece, row);
        }
        for expert in share(experts, Turn::among_blocks()) {
            let (offset, count) = (offsets.read_unchecked(expert), inbox.count_before(expert, inbox.ranks));
            call.offsets.write_unchecked(expert, offset as i32);
            call.counts.write_unchecked(expert, count as i32);
            steps(offset + count, 1, offset + room_for(count)).for_each(|padding| label(padding, -1, 0.0));
        }
        share(1, Turn::among_blocks()).for_each(|_| call.offsets.write_unchecked(experts, total as i32));
    }
    Ok(())
}

kernel! {
    /// Gives each rank's tokens a run of rows.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_deliver_by_rank(comm: DevComm, call: Deliver) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract.
        unsafe { by_rank(&comm, &call) }
    }

    /// Gives each expert's routes a run of rows. The launch poisons the offsets.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_deliver_by_expert(comm: DevComm, call: Deliver) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract.
        unsafe { by_expert(&comm, &call).inspect_err(|_| poison(Block::this(), call.counts.as_ptr(), call.counts.len())) }
    }
}
