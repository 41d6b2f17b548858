//! Storing the experts' results to their tokens' inboxes, where the peers cannot load them.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::slots::Results;
use crate::work::{copy, lane, long_pieces};

/// The parameters of a return to the inboxes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Return {
    /// The way to the peers.
    pub link: Link,
    /// The address of the experts' results.
    pub rows: u64,
    /// What the delivery gave: by rank each route's id, and by expert each row's route.
    pub labels: Slice<i32>,
    /// What the delivery gave by expert, or else none.
    pub offsets: Slice<i32>,
    /// The inbox.
    pub to: Results,
    /// By rank, how many rows each rank has, and by expert how many there is room for.
    pub capacity: u32,
    /// How many routes a token has.
    pub top_k: u32,
}

impl Return {
    /// The rank, the index and the token whose slot a row goes to. The whole warp makes the call.
    #[inline(always)]
    unsafe fn origin(&self, comm: &DevComm, row: u32) -> Result<Option<[u32; 3]>, Timeout> {
        const MESSAGE: &str = "row {} has the origin {}, which is no route; pass the `origins` that the dispatch gave";
        let (team, top_k) = (comm.lsa_team(), self.top_k.max(1));
        // SAFETY: see the crate's contract.
        unsafe {
            if self.offsets.is_empty() {
                let is_routed = lane() < top_k && self.labels.read_unchecked(row * top_k + lane()) >= 0;
                let origin = [row / self.capacity.max(1), team.rank(), row % self.capacity.max(1)];
                return Ok((WholeWarp::this().ballot(is_routed).count > 0).then_some(origin));
            }
            let (route, capacity) = (self.labels.read_unchecked(row), self.to.capacity.max(1));
            if !(-1..(team.size() * capacity * top_k) as i32).contains(&route) {
                return Err(comm.reject(MESSAGE, [row.into(), route.into()]));
            }
            Ok(u32::try_from(route)
                .ok()
                .map(|route| [route / top_k / capacity, route % top_k, route / top_k % capacity]))
        }
    }

    #[inline(always)]
    unsafe fn rows_in_use(&self, comm: &DevComm) -> Result<u32, Timeout> {
        const MESSAGE: &str = "`offsets` ends at {}, and there are {} rows; pass those that the dispatch gave";
        let Some(last) = self.offsets.len().checked_sub(1) else { return Ok(comm.lsa_team().size() * self.capacity) };
        // SAFETY: see the crate's contract.
        unsafe {
            let rows = self.offsets.read_unchecked(last);
            if rows as u32 > self.capacity {
                return Err(comm.reject(MESSAGE, [rows.into(), self.capacity.into()]));
            }
            Ok(rows as u32)
        }
    }

    #[inline(always)]
    unsafe fn run(&self, comm: &DevComm) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract. A slot has one result, and nobody reads the next bank.
        unsafe {
            let barrier = PhaseBarrier::open(comm, self.link.barrier)?;
            let (to, mut outcome) = (self.to.in_bank(self.link, barrier.next_bank()), Ok(()));
            for piece in long_pieces(self.rows_in_use(comm)?, to.row_bytes) {
                let from = piece.in_row(self.rows as *const u8, piece.row, to.row_bytes);
                match self.origin(comm, piece.row) {
                    Ok(Some(origin)) => copy(from, to.place_on(comm, origin, piece), piece.bytes),
                    Ok(None) => {}
                    Err(timeout) => outcome = Err(timeout),
                }
            }
            Block::this().all_ok(outcome)?;
            self.link.end_sending(barrier)
        }
    }
}

kernel! {
    /// Stores each result to the inbox of its token's rank.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_return(comm: DevComm, call: Return) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract.
        unsafe { call.run(&comm) }
    }
}
