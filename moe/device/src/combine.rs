//! Bringing the experts' results back to their tokens.
//!
//! Results in a window are loaded where they are. Others are first stored to their token's inbox, where slot
//! `index * capacity + token` is for the token's result from rank `index` or, by expert, for its pick `index`.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::routes::Routes;
use crate::work::{Piece, Stop, Stops, pieces};

/// Where the results are summed from: the caller's windows, or the inbox.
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
    fn stop(self, comm: &DevComm, rank: u32, index: u32, piece: Piece) -> Stop {
        let piece = Piece { row: index * self.capacity + piece.row, ..piece };
        Stop::new(piece.at(self.rows.peer(comm, rank) as u64, self.row_bytes), rank)
    }
}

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
    /// The rank, the index and the token whose slot a row goes to, in one lane. The whole warp makes the call.
    #[inline(always)]
    unsafe fn origin(&self, comm: &DevComm, row: u32) -> Result<Option<[u32; 3]>, Timeout> {
        let (warp, team, top_k) = (Warp::this(), comm.lsa_team(), self.top_k.max(1));
        // SAFETY: see the crate's contract.
        let origin = unsafe {
            if self.offsets.is_empty() {
                let is_routed =
                    warp.thread_rank() < top_k && self.labels.read_unchecked(row * top_k + warp.thread_rank()) >= 0;
                let capacity = self.capacity.max(1);
                (warp.ballot(is_routed).count > 0).then_some([row / capacity, team.rank(), row % capacity])
            } else {
                let (route, capacity) = (self.labels.read_unchecked(row), self.to.capacity.max(1));
                if !(-1..(team.size() * capacity * top_k) as i32).contains(&route) {
                    let message =
                        "row {} has the origin {}, which is no route; pass the `origins` that the dispatch gave";
                    return Err(comm.reject(message, [row.into(), route.into()]));
                }
                u32::try_from(route)
                    .ok()
                    .map(|route| [route / top_k / capacity, route % top_k, route / top_k % capacity])
            }
        };
        Ok(origin.filter(|_| warp.thread_rank() == 0))
    }

    #[inline(always)]
    unsafe fn rows_in_use(&self, comm: &DevComm) -> Result<u32, Timeout> {
        let Some(last) = self.offsets.len().checked_sub(1) else { return Ok(comm.lsa_team().size() * self.capacity) };
        // SAFETY: see the crate's contract.
        unsafe {
            let (rows, message) = (
                self.offsets.read_unchecked(last),
                "`offsets` ends at {}, and there are {} rows; pass those that the dispatch gave",
            );
            let is_valid = rows as u32 <= self.capacity;
            if is_valid { Ok(rows as u32) } else { Err(comm.reject(message, [rows.into(), self.capacity.into()])) }
        }
    }
}

/// The parameters of a sum.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Combine {
    /// The way to the peers.
    pub link: Link,
    /// What is summed.
    pub from: Results,
    /// This rank's tokens' picks.
    pub routes: Routes,
    /// The address of their sums.
    pub output: u64,
}

impl Combine {
    /// A piece's sources, in the order of its token's picks. The whole warp makes the call.
    #[inline(always)]
    unsafe fn sources(&self, comm: &DevComm, from: Results, piece: Piece) -> Stops {
        let (routes, team, pick) = (&self.routes, comm.lsa_team(), Warp::this().thread_rank());
        // SAFETY: the ids have been checked.
        unsafe {
            Stops::gather(if routes.is_by_expert != 0 {
                let route = piece.row * routes.experts.top_k + pick;
                routes.rank(piece.row, team.size()).map(
                    #[inline(always)]
                    |_| Stop {
                        weight: if routes.weights.is_empty() { 1.0 } else { routes.weights.read_unchecked(route) },
                        ..from.stop(comm, team.rank(), pick, piece)
                    },
                )
            } else {
                routes.distinct_rank(piece.row, team.size()).map(
                    #[inline(always)]
                    |rank| {
                        let (rank, index) =
                            if self.link.is_direct() { (rank, team.rank()) } else { (team.rank(), rank) };
                        from.stop(comm, rank, index, piece)
                    },
                )
            })
        }
    }
}

kernel! {
    /// Stores each result to the inbox of its token's rank.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_return(comm: DevComm, call: Return) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract. A slot has one result, and nobody reads the next bank.
        unsafe {
            await_earlier_kernels(&comm);
            let barrier = PhaseBarrier::open(&comm, call.link.barrier)?;
            let to = Results { rows: call.link.in_bank(barrier.next_bank(), call.to.rows), ..call.to };
            let outcome = pieces(call.rows_in_use(&comm)?, to.row_bytes).try_for_each(#[inline(always)] |piece| {
                let stop = |[rank, index, row]: [u32; 3]| to.stop(&comm, rank, index, Piece { row, ..piece });
                Stops::gather(call.origin(&comm, piece.row)?.map(stop)).copy(piece.at(call.rows, to.row_bytes), piece.bytes);
                Ok(())
            });
            Block::this().all_ok(outcome)?;
            call.link.end_sending(barrier)
        }
    }

    /// Sums each token's results. From the inbox, it waits for nobody.
    #[instances(f32, f16, bf16)]
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_combine<T: Element<Wide = f32>>(comm: DevComm, call: Combine) -> Result<(), Timeout> {
        let (Combine { link, routes, .. }, warp) = (call, Warp::this());
        let pieces = pieces(routes.tokens, call.from.row_bytes);
        // SAFETY: see the crate's contract. The peers' windows are read only between the two phases.
        unsafe {
            await_earlier_kernels(&comm);
            routes.ids.prefetch();
            let mut barrier = PhaseBarrier::open(&comm, link.barrier)?;
            if link.is_direct() {
                barrier.arrive_relaxed();
            }
            routes.check(&comm)?;
            let from = Results { rows: link.in_bank(barrier.last_bank(), call.from.rows), ..call.from };
            let mut work = pieces
                .map(#[inline(always)] |piece| (piece, call.sources(&comm, from, piece)))
                .peekable();
            work.peek();
            if link.is_direct() {
                barrier.wait()?;
            }
            for (piece, sources) in work {
                let to = GlobalPtr::<T>::new(piece.at(call.output, from.row_bytes));
                let count = piece.bytes / size_of::<T>() as u32;
                let weighted = hooks(Sum).before(|value: f32, source, _| value * sources.get(source).weight);
                match sources.count {
                    0 => fill(warp, to, T::from_wide(0.0), count),
                    _ => lsa_reduce_map_copy(warp, sources.pointers::<T>(), to, weighted, count),
                }
            }
            if link.is_direct() { barrier.sync() } else { Ok(()) }
        }
    }
}
