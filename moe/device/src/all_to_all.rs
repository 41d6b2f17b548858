//! An all-to-all whose counts are in device memory.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::routes::Integers;
use crate::work::share;

/// The inbox, which has a count and a slot for each rank.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Parts {
    /// The way to the peers.
    pub link: Link,
    /// How many rows each rank has sent.
    pub counts: SymPtr<u32>,
    /// The first slot.
    pub slots: SymPtr<u8>,
    /// From one slot to the next.
    pub slot_bytes: u64,
    /// The length of a row.
    pub row_bytes: u64,
}

/// The grid copies a part. Each part starts at another block, so short ones move side by side.
#[inline(always)]
unsafe fn copy(part: u32, from: u64, to: u64, bytes: u64) {
    let Turn { index, of } = Turn::among_blocks();
    let turn = Turn { index: (index + part) % of.max(1), of };
    // SAFETY: the caller's ranges are valid, and all blocks pass the same.
    unsafe { turn.reduce_copy(Block::this(), GlobalPtr::<u8>::new(from), GlobalPtr::new(to), Sum, bytes) }
}

kernel! {
    /// Sends each rank its count of the `len` rows at `rows`. No count is above `limit`.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_send_parts(
        comm: DevComm, inbox: Parts, rows: u64, len: u64, counts: Integers, limit: u64,
    ) -> Result<(), Timeout> {
        let (Parts { link, row_bytes, .. }, team) = (inbox, comm.lsa_team());
        // SAFETY: see the crate's contract. A slot has one sender, and nobody reads the next bank.
        unsafe {
            let (barrier, mut total, mut start) = (PhaseBarrier::open(&comm, link.barrier)?, 0, 0);
            for rank in 0..team.size() {
                let count = counts.read(rank);
                if count as u64 > limit {
                    let message = "the count for rank {} is {}; it must be from 0 to {}, the rows that `max_bytes` holds";
                    return Err(comm.reject(message, [rank.into(), count, limit as i64]));
                }
                start = if rank == team.rank() { total } else { start };
                total += count as u64;
            }
            if total > len {
                return Err(comm.reject("the counts come to {} rows, and `send` has {}; lower them", [total as i64, len as i64]));
            }
            let slot = link.in_bank(barrier.next_bank(), inbox.slots).add(u64::from(team.rank()) * inbox.slot_bytes);
            for rank in (team.rank()..team.size()).chain(0..team.rank()) {
                keep_rolled();
                let count = counts.read(rank) as u64;
                start = if rank == 0 { 0 } else { start };
                copy(rank, rows + start * row_bytes, slot.peer(team, rank) as u64, count * row_bytes);
                start += count;
            }
            let sent = link.in_bank(barrier.next_bank(), inbox.counts);
            for rank in share(team.size(), Turn::among_blocks()) {
                sent.peer_slice(team, rank).write_unchecked(team.rank(), counts.read(rank) as u32);
            }
            link.end_sending(barrier)
        }
    }

    /// Packs the inbox's parts into the `len` rows at `rows`. It waits for nobody.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_receive_parts(
        comm: DevComm, inbox: Parts, rows: u64, len: u64, counts: SliceMut<i32>,
    ) -> Result<(), Timeout> {
        let (Parts { link, row_bytes, .. }, ranks, mut start) = (inbox, comm.lsa_team().size(), 0);
        // SAFETY: see the crate's contract. The senders have ended.
        unsafe {
            let bank = link.filled_bank(&comm)?;
            let (sent, slots) = (link.in_bank(bank, inbox.counts).local_slice(), link.in_bank(bank, inbox.slots));
            let total: u64 = (0..ranks).map(|rank| u64::from(sent.read_unchecked(rank))).sum();
            if total > len {
                let message = "the ranks have sent {} rows, and `recv` has room for {}; receive into a longer one";
                return Err(comm.reject(message, [total as i64, len as i64]));
            }
            for rank in 0..ranks {
                keep_rolled();
                let (from, count) = (slots.add(u64::from(rank) * inbox.slot_bytes), u64::from(sent.read_unchecked(rank)));
                copy(rank, from.local() as u64, rows + start * row_bytes, count * row_bytes);
                start += count;
            }
            share(ranks, Turn::among_blocks()).for_each(|rank| counts.write_unchecked(rank, sent.read_unchecked(rank) as i32));
            Ok(())
        }
    }
}
