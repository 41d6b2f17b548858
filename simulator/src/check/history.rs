//! Vector clocks for millions of threads.
//!
//! A history is a binary trie over the [actors'](super::Actor) numbers, in which a node gives one time to its whole
//! range: a warp, a block or a stream. Tries share their nodes, so a join costs only as much as the two differ.

use std::array;
use std::rc::Rc;

/// The accesses that have happened before some point: for each actor, those before a time.
#[derive(Clone, Default)]
pub struct History(Option<Rc<Node>>);

struct Node {
    /// It has the actors that differ from `first` only in the low `bits`.
    first: u64,
    bits: u32,
    time: u64,
    /// The greatest time here or below.
    latest: u64,
    halves: [History; 2],
}

impl Node {
    fn has(&self, actor: u64) -> bool {
        (actor ^ self.first) >> self.bits == 0
    }

    fn half_of(&self, actor: u64) -> usize {
        (actor >> self.bits.saturating_sub(1) & 1) as usize
    }
}

impl History {
    /// What the `1 << bits` actors around `actor` did before `time`.
    pub fn of(actor: u64, bits: u32, time: u64) -> Self {
        Self::node(actor, bits, time, Default::default())
    }

    fn node(actor: u64, bits: u32, time: u64, halves: [Self; 2]) -> Self {
        let latest = time.max(halves[0].latest()).max(halves[1].latest());
        Self(Some(Rc::new(Node { first: actor >> bits << bits, bits, time, latest, halves })))
    }

    fn latest(&self) -> u64 {
        self.0.as_ref().map_or(0, |node| node.latest)
    }

    fn identity(&self) -> usize {
        self.0.as_ref().map_or(0, |node| Rc::as_ptr(node).addr())
    }

    /// Whether it has what `actor` did at `time`.
    pub fn has(&self, actor: u64, time: u64) -> bool {
        let mut below = self;
        while let Some(node) = &below.0
            && node.has(actor)
            && time < node.latest
        {
            if time < node.time {
                return true;
            }
            below = &node.halves[node.half_of(actor)];
        }
        false
    }

    pub fn joined(&self, other: &Self) -> Self {
        let (Some(wide), Some(narrow)) = (&self.0, &other.0) else {
            return if self.0.is_some() { self } else { other }.clone();
        };
        if wide.bits < narrow.bits {
            return other.joined(self);
        }
        if !wide.has(narrow.first) {
            let bits = (wide.first ^ narrow.first).ilog2() + 1;
            let halves = if wide.first < narrow.first { [self, other] } else { [other, self] };
            return Self::node(wide.first, bits, 0, halves.map(Self::clone));
        }
        if Rc::ptr_eq(wide, narrow) || narrow.latest <= wide.time {
            return self.clone();
        }
        let is_same_range = wide.bits == narrow.bits;
        let time = if is_same_range { wide.time.max(narrow.time) } else { wide.time };
        let halves = array::from_fn(|half| {
            let joined = match &wide.halves[half] {
                own if is_same_range => own.joined(&narrow.halves[half]),
                own if half == wide.half_of(narrow.first) => own.joined(other),
                own => own.clone(),
            };
            if joined.latest() > time { joined } else { Self::default() }
        });
        let is_same = |node: &Node| {
            node.time == time && (0..2).all(|half| node.halves[half].identity() == Self::identity(&halves[half]))
        };
        if is_same(wide) {
            self.clone()
        } else if is_same_range && is_same(narrow) {
            other.clone()
        } else {
            Self::node(wide.first, wide.bits, time, halves)
        }
    }
}

/// Recent joins. A block's threads make the same ones, and then share the results.
pub struct Joins(Box<[[History; 3]; 1024]>);

impl Default for Joins {
    fn default() -> Self {
        Self(Box::new(array::from_fn(|_| Default::default())))
    }
}

impl Joins {
    pub fn add(&mut self, to: &mut History, more: &History) {
        let pair = [to.identity(), more.identity()];
        if pair[0] == pair[1] || pair[1] == 0 {
            return;
        }
        let known = &mut self.0[((pair[0] >> 4) ^ (pair[1] >> 4).wrapping_mul(31)) % 1024];
        if [known[0].identity(), known[1].identity()] != pair {
            *known = [to.clone(), more.clone(), to.joined(more)];
        }
        *to = known[2].clone();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joins_give_what_plain_vectors_would() {
        let (mut random, mut joins) = (fastrand::Rng::with_seed(1), Joins::default());
        let mut all = vec![(History::default(), [0; 64]); 8];
        for step in 1..4000 {
            let (actor, bits, time) =
                (random.usize(..64), random.u32(..7).min(random.u32(..7)), step + random.u64(..99));
            let range = array::from_fn(|other| if (other ^ actor) >> bits == 0 { time } else { 0 });
            let more = if random.bool() {
                all[random.usize(..8)].clone()
            } else {
                (History::of(actor as u64, bits, time), range)
            };
            let (history, times) = &mut all[random.usize(..8)];
            joins.add(history, &more.0);
            for (actor, (time, other)) in (0..).zip(times.iter_mut().zip(more.1)) {
                *time = other.max(*time);
                assert!(!history.has(actor, *time) && (*time == 0 || history.has(actor, *time - 1)));
            }
        }
    }
}
