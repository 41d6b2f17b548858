//! Sending tokens to the ranks that have their experts.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::quantise::{SCALE_GROUP, quantise};
use crate::routes::Routes;
use crate::work::{Piece, Stop, Stops, expert_words, pieces, share};

/// Where a rank receives: in the caller's windows, or in the inbox. Token `t` of rank `r` has slot `r * capacity + t`.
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

/// The parameters of a dispatch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Dispatch {
    /// The way to the peers.
    pub link: Link,
    /// The address of this rank's tokens.
    pub rows: u64,
    /// Their scales, if they are quantised already.
    pub scales: Slice<f32>,
    /// Their picks.
    pub routes: Routes,
    /// Where they go.
    pub to: Slots,
}

impl Dispatch {
    /// `send` moves a piece to its stops. It also gets the bank.
    #[inline(always)]
    unsafe fn run(&self, comm: &DevComm, send: impl Fn(u32, Piece, Stops)) -> Result<(), Timeout> {
        let (Self { link, routes, to, .. }, team) = (self, comm.lsa_team());
        // SAFETY: see the crate's contract. A slot has one sender, and its owner has left it: by the opening phase if it
        // is the caller's, and by the last call's if it is in the next bank.
        unsafe {
            await_earlier_kernels(comm);
            routes.ids.prefetch();
            let mut barrier = PhaseBarrier::open(comm, link.barrier)?;
            routes.check(comm)?;
            let bank = barrier.next_bank();
            if link.is_direct() {
                barrier.arrive_relaxed();
            }

            let own_rows = link.in_bank(bank, to.rows).add(self.slot(comm, 0) * u64::from(to.row_bytes));
            let mut work = pieces(routes.tokens, to.row_bytes)
                .map(
                    #[inline(always)]
                    |piece| {
                        let stop = |rank| Stop::new(piece.at(own_rows.peer(team, rank) as u64, to.row_bytes), rank);
                        (piece, Stops::gather(routes.distinct_rank(piece.row, team.size()).map(stop)))
                    },
                )
                .peekable();
            // The first piece is routed while the arrivals travel.
            work.peek();
            if link.is_direct() {
                barrier.wait()?;
            }
            for (piece, stops) in work {
                keep_rolled();
                send(bank, piece, stops);
            }

            self.send_routes(comm, bank);
            if routes.is_by_expert != 0 {
                self.send_places(comm, bank);
            }
            link.end_sending(barrier)
        }
    }

    #[inline(always)]
    fn slot(&self, comm: &DevComm, token: u32) -> u64 {
        (comm.lsa_team().rank() * self.to.capacity + token).into()
    }

    /// The scales of a token on `rank`, from its group `first` on.
    #[inline(always)]
    fn scales_on(&self, comm: &DevComm, bank: u32, rank: u32, token: u32, first: u32) -> SliceMut<f32> {
        let start = self.slot(comm, token) * u64::from(self.to.row_scales) + u64::from(first);
        self.link.in_bank(bank, self.to.scales).add(start).peer_slice(comm, rank)
    }

    /// Every rank hears of every route, if only that it is not its own. The caller's slots beyond the tokens are emptied.
    #[inline(always)]
    unsafe fn send_routes(&self, comm: &DevComm, bank: u32) {
        let (Self { link, routes, to, .. }, team) = (self, comm.lsa_team());
        let first = self.slot(comm, 0) * u64::from(routes.experts.top_k);
        let (ids, weights) = (link.in_bank(bank, to.ids).add(first), link.in_bank(bank, to.weights).add(first));
        let count = if link.is_direct() { to.capacity * routes.experts.top_k } else { routes.ids.len };
        // SAFETY: as in `run`.
        share(
            count,
            Turn::among_blocks(),
            #[inline(always)]
            |route| unsafe {
                let expert = if route < routes.ids.len { routes.expert(route) } else { None };
                let owner = expert.map(|expert| routes.experts.owner(expert, team.size()));
                let id = expert.unwrap_or(0) - routes.experts.first_on(owner.unwrap_or(0), team.size());
                let weight = if expert.is_some() && to.has_weights != 0 { routes.weights.read(route) } else { 0.0 };
                for rank in 0..team.size() {
                    let (id, weight) = if owner == Some(rank) { (id as i32, weight) } else { (-1, 0.0) };
                    ids.peer_slice(team, rank).write(route, id);
                    if to.has_weights != 0 {
                        weights.peer_slice(team, rank).write(route, weight);
                    }
                }
            },
        );
        // SAFETY: as in `run`.
        share(if link.is_direct() { 0 } else { team.size() }, Turn::among_blocks(), |rank| unsafe {
            link.in_bank(bank, to.tokens).peer_slice(team, rank).write(team.rank(), routes.tokens);
        });
    }

    /// Numbers each expert's routes in order. A block takes a run of the routes, and first counts those before it: a count
    /// does not depend on the order of its atomics, as a number that they handed out would.
    #[inline(always)]
    unsafe fn send_places(&self, comm: &DevComm, bank: u32) {
        let (Self { link, routes, to, .. }, team, block) = (self, comm.lsa_team(), Block::this());
        let (experts, before, run) = (routes.experts, expert_words(), routes.ids.len.div_ceil(block.count().max(1)));
        let [start, end] = [0, 1].map(|side| routes.ids.len.min((block.index() + side) * run));
        let places = link.in_bank(bank, to.places).add(self.slot(comm, 0) * u64::from(experts.top_k));
        // SAFETY: as in `run`, and the syncs keep the three uses of the counters apart.
        unsafe {
            share(experts.count, Turn::ALONE, |expert| before.write(expert, 0));
            block.sync();
            share(
                start,
                Turn::ALONE,
                #[inline(always)]
                |route| {
                    if let Some(expert) = routes.expert(route) {
                        before.atomic(expert).order(Order::Relaxed).scope(Scope::Block).fetch_add(1);
                    }
                },
            );
            block.sync();
            share(
                experts.count,
                Turn::ALONE,
                #[inline(always)]
                |expert| {
                    let (owner, mut place) = (experts.owner(expert, team.size()), before.read(expert));
                    for route in (start..end).filter(|&route| routes.ids.read(route) == expert.into()) {
                        places.peer_slice(team, owner).write(route, place);
                        place += 1;
                    }
                    if block.index() + 1 == block.count() {
                        let index = (expert - experts.first_on(owner, team.size())) * team.size() + team.rank();
                        link.in_bank(bank, to.counts).peer_slice(team, owner).write(index, place);
                    }
                },
            );
        }
    }
}

kernel! {
    /// Sends each token as it is, with its scales if it has any.
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_dispatch(comm: DevComm, call: Dispatch) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract.
        unsafe {
            call.run(&comm, #[inline(always)] |bank, piece, stops| {
                stops.copy(piece.at(call.rows, call.to.row_bytes), piece.bytes);
                let count = if piece.start == 0 { call.to.row_scales } else { 0 };
                stops.copy_scales(call.scales, piece.row, count, |rank| call.scales_on(&comm, bank, rank, piece.row, 0));
            })
        }
    }

    /// Sends each token as e4m3, with a scale for each [`SCALE_GROUP`] elements.
    #[instances(f32, f16, bf16)]
    #[max_threads(crate::THREADS)]
    pub unsafe fn symfuse_moe_quantise<T: Element<Wide = f32>>(comm: DevComm, call: Dispatch) -> Result<(), Timeout> {
        // SAFETY: see the crate's contract. An element becomes a byte.
        unsafe {
            call.run(&comm, #[inline(always)] |bank, piece, stops| {
                let from = (call.rows as *const T).wrapping_add(piece.at(0, call.to.row_bytes) as usize);
                let scales = |rank| call.scales_on(&comm, bank, rank, piece.row, piece.start / SCALE_GROUP);
                quantise(from, piece.bytes, stops, scales);
            })
        }
    }
}
