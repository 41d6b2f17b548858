//! Sending tokens to the ranks that have their experts.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

use crate::link::Link;
use crate::quantise::{SCALE_GROUP, quantise};
use crate::routes::Routes;
use crate::work::{Piece, Stop, Stops, expert_words, pieces, share, steps};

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

/// What the rank that has a route's expert is told of it.
#[derive(Clone, Copy)]
struct Label {
    route: u32,
    owner: u32,
    id: i32,
    weight: f32,
}

impl Dispatch {
    /// `send` moves a piece to its stops. It also gets the bank.
    #[inline(always)]
    unsafe fn run(&self, comm: &DevComm, send: impl Fn(u32, Piece, Stops)) -> Result<(), Timeout> {
        let (Self { link, routes, to, .. }, team) = (self, comm.lsa_team());
        // Every rank hears of every route, if only that it is not its own. The caller's further slots are emptied.
        let labels = if link.is_direct() { to.capacity * routes.experts.top_k } else { routes.ids.len };
        let (labels, pieces) = (share(labels, Turn::among_blocks()), pieces(routes.tokens, to.row_bytes));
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

            // The first of each is worked out while the arrivals travel.
            let mut labels = labels
                .map(
                    #[inline(always)]
                    |route| self.label(comm, route),
                )
                .peekable();
            let mut pieces = pieces
                .map(
                    #[inline(always)]
                    |piece| (piece, self.destinations(comm, bank, piece)),
                )
                .peekable();
            labels.peek();
            pieces.peek();
            if link.is_direct() {
                barrier.wait()?;
            }
            for (piece, stops) in pieces {
                send(bank, piece, stops);
            }
            for label in labels {
                self.send_label(comm, bank, label);
            }

            for rank in share(if link.is_direct() { 0 } else { team.size() }, Turn::among_blocks()) {
                link.in_bank(bank, to.tokens).peer_slice(team, rank).write_unchecked(team.rank(), routes.tokens);
            }
            if routes.is_by_expert != 0 {
                self.send_places(comm, bank);
            }
            link.end_sending(barrier)
        }
    }

    /// A piece's places on the ranks that need it. The whole warp makes the call.
    #[inline(always)]
    unsafe fn destinations(&self, comm: &DevComm, bank: u32, piece: Piece) -> Stops {
        let (rows, slot) = (self.link.in_bank(bank, self.to.rows), Piece { row: self.slot(comm, piece.row), ..piece });
        let stop = |rank| Stop::new(slot.at(rows.peer(comm, rank) as u64, self.to.row_bytes), rank);
        // SAFETY: the ids have been checked.
        unsafe { Stops::gather(self.routes.distinct_rank(piece.row, comm.lsa_team().size()).map(stop)) }
    }

    #[inline(always)]
    fn slot(&self, comm: &DevComm, token: u32) -> u32 {
        comm.lsa_team().rank() * self.to.capacity + token
    }

    /// The scales of a token on `rank`, from its group `first` on.
    #[inline(always)]
    fn scales_on(&self, comm: &DevComm, bank: u32, rank: u32, token: u32, first: u32) -> SliceMut<f32> {
        let start = u64::from(self.slot(comm, token)) * u64::from(self.to.row_scales) + u64::from(first);
        self.link.in_bank(bank, self.to.scales).add(start).peer_slice(comm, rank)
    }

    #[inline(always)]
    unsafe fn label(&self, comm: &DevComm, route: u32) -> Label {
        let (routes, ranks) = (&self.routes, comm.lsa_team().size());
        // SAFETY: the ids have been checked, and there are as many weights.
        unsafe {
            let has_weight = route < routes.ids.len && self.to.has_weights != 0;
            let weight = if has_weight { routes.weights.read_unchecked(route) } else { 0.0 };
            let Some(expert) = (route < routes.ids.len).then(|| routes.expert(route)).flatten() else {
                return Label { route, owner: u32::MAX, id: -1, weight };
            };
            let owner = routes.experts.owner(expert, ranks);
            Label { route, owner, id: (expert - routes.experts.first_on(owner, ranks)) as i32, weight }
        }
    }

    #[inline(always)]
    unsafe fn send_label(&self, comm: &DevComm, bank: u32, Label { route, owner, id, weight }: Label) {
        let (Self { link, routes, to, .. }, team) = (self, comm.lsa_team());
        let at = self.slot(comm, 0) * routes.experts.top_k + route;
        for rank in steps(0, 1, team.size()) {
            let (id, weight) = if rank == owner { (id, weight) } else { (-1, 0.0) };
            // SAFETY: as in `run`.
            unsafe {
                link.in_bank(bank, to.ids).peer_slice(team, rank).write_unchecked(at, id);
                if to.has_weights != 0 {
                    link.in_bank(bank, to.weights).peer_slice(team, rank).write_unchecked(at, weight);
                }
            }
        }
    }

    /// Numbers each expert's routes in order. A block takes a run of the routes, and first counts those before it: a count
    /// does not depend on the order of its atomics, as a number that they handed out would.
    #[inline(always)]
    unsafe fn send_places(&self, comm: &DevComm, bank: u32) {
        let (Self { link, routes, to, .. }, team, block) = (self, comm.lsa_team(), Block::this());
        let (experts, before, run) = (routes.experts, expert_words(), routes.ids.len.div_ceil(block.count().max(1)));
        let [start, end] = [0, 1].map(|side| routes.ids.len.min((block.index() + side) * run));
        let places = link.in_bank(bank, to.places).add((self.slot(comm, 0) * experts.top_k).into());
        // SAFETY: as in `run`, and the syncs keep the three uses of the counters apart.
        unsafe {
            share(experts.count, Turn::ALONE).for_each(|expert| before.write_unchecked(expert, 0));
            block.sync();
            for expert in share(start, Turn::ALONE).filter_map(|route| routes.expert(route)) {
                Atomic::new(before.as_ptr().add(expert as usize))
                    .order(Order::Relaxed)
                    .scope(Scope::Block)
                    .fetch_add(1);
            }
            block.sync();
            for expert in share(experts.count, Turn::ALONE) {
                let (owner, mut place) = (experts.owner(expert, team.size()), before.read_unchecked(expert));
                for route in start..end {
                    if routes.ids.read(route) == expert.into() {
                        places.peer_slice(team, owner).write_unchecked(route, place);
                        place += 1;
                    }
                }
                if block.index() + 1 == block.count() {
                    let index = (expert - experts.first_on(owner, team.size())) * team.size() + team.rank();
                    link.in_bank(bank, to.counts).peer_slice(team, owner).write_unchecked(index, place);
                }
            }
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
