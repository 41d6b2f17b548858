//! What the ranks are told of the routes, beside the rows.

use symfuse_kernels::*;

use crate::routes::Routes;
use crate::slots::Slots;
use crate::work::{expert_words, share};

/// What a rank is told of a route.
pub struct Label {
    rank: u32,
    route: u32,
    id: i32,
    weight: f32,
}

impl Label {
    #[inline(always)]
    pub unsafe fn send(self, comm: &DevComm, to: &Slots) {
        // SAFETY: the route's slot is this rank's to write.
        unsafe {
            to.ids.peer_slice(comm, self.rank).write_unchecked(self.route, self.id);
            if to.has_weights != 0 {
                to.weights.peer_slice(comm, self.rank).write_unchecked(self.route, self.weight);
            }
        }
    }
}

/// This thread's share of those for `tokens` slots. Every rank hears of every route, if only that it is not its own.
#[inline(always)]
pub unsafe fn labels(comm: &DevComm, routes: &Routes, to: &Slots, tokens: u32) -> impl Iterator<Item = Label> {
    let (experts, ranks) = (routes.experts, comm.lsa_team().size());
    let (first, count) = (to.slot(comm, 0) * experts.top_k, tokens * experts.top_k);
    share(ranks * count, Turn::among_blocks()).map(move |index| {
        let (rank, index) = (index / count.max(1), index % count.max(1));
        // SAFETY: the ids have been checked.
        let route = unsafe { routes.load(index, index < routes.ids.len) };
        let (id, weight) = match route.expert().and_then(|expert| experts.among_those_on(expert, rank, ranks)) {
            Some(expert) => (expert as i32, route.weight),
            None => (-1, 0.0),
        };
        Label { rank, route: pinned(first + index), id: pinned(id), weight }
    })
}

/// Tells every inbox how many tokens this rank has.
#[inline(always)]
pub unsafe fn send_count(comm: &DevComm, routes: &Routes, to: &Slots) {
    for rank in share(comm.lsa_team().size(), Turn::among_blocks()) {
        // SAFETY: each rank has a word there.
        unsafe { to.tokens.peer_slice(comm, rank).write_unchecked(comm.lsa_team().rank(), routes.tokens) };
    }
}

/// Numbers each expert's routes in order. A block takes a run of the routes, and first counts those before it: a count
/// does not depend on the order of its atomics, as a number that they handed out would.
#[inline(always)]
pub unsafe fn send_places(comm: &DevComm, routes: &Routes, to: &Slots) {
    let (experts, team, block, before) = (routes.experts, comm.lsa_team(), Block::this(), expert_words());
    let run = routes.ids.len.div_ceil(block.count().max(1));
    let [start, end] = [0, 1].map(|side| routes.ids.len.min((block.index() + side) * run));
    let places = to.places.add((to.slot(comm, 0) * experts.top_k).into());
    // SAFETY: the slots are this rank's to write, and the syncs keep the three uses of the counters apart.
    unsafe {
        share(experts.count, Turn::ALONE).for_each(|expert| before.write_unchecked(expert, 0));
        block.sync();
        for expert in share(start, Turn::ALONE).filter_map(|route| routes.load(route, true).expert()) {
            let count = Atomic::new(before.as_ptr().add(expert as usize));
            count.order(Order::Relaxed).scope(Scope::Block).fetch_add(1);
        }
        block.sync();
        for expert in share(experts.count, Turn::ALONE) {
            let (owner, mut place) = (experts.owner(expert, team.size()), before.read_unchecked(expert));
            for route in start..end {
                if routes.ids.read(route) as u32 == expert {
                    places.peer_slice(team, owner).write_unchecked(route, place);
                    place += 1;
                }
            }
            if block.index() + 1 == block.count() {
                let index = (expert - experts.first_on(owner, team.size())) * team.size() + team.rank();
                to.counts.peer_slice(team, owner).write_unchecked(index, place);
            }
        }
    }
}
