//! Release and acquire patterns.
//!
//! A release is an atomic store that says so, or a fence and then any atomic store. An acquire is an atomic load that
//! says so, or any atomic load and then a fence. The two order other accesses if each one's scope has the other's thread.

use std::rc::Rc;

use super::{Actor, History, Joins, Order, Scope};

/// What a flag's value publishes, by the [domain](Actor::domain) of the threads that can acquire it.
#[derive(Clone, Default)]
pub struct Released(Vec<(u64, History)>);

impl Released {
    pub fn to(&self, domain: u64) -> Option<&History> {
        self.0.binary_search_by_key(&domain, |entry| entry.0).ok().map(|index| &self.0[index].1)
    }

    fn add(&mut self, domain: u64, history: &History, joins: &mut Joins) {
        match self.0.binary_search_by_key(&domain, |entry| entry.0) {
            Ok(index) => joins.add(&mut self.0[index].1, history),
            Err(index) => self.0.insert(index, (domain, history.clone())),
        }
    }

    pub fn add_all(&mut self, other: &Self, joins: &mut Joins) {
        other.0.iter().for_each(|(domain, history)| self.add(*domain, history, joins));
    }

    pub fn publish(&mut self, by: Actor, scope: Scope, history: &History, joins: &mut Joins) {
        scope.and_narrower().for_each(|scope| self.add(by.domain(scope), history, joins));
    }
}

/// What an actor has seen.
#[derive(Clone, Default)]
pub struct View {
    pub seen: History,
    /// What its fences have released, which each of its atomic stores publishes.
    pub fenced: Rc<Released>,
    /// By scope, what a fence would acquire.
    pending: [History; 3],
}

impl View {
    /// That of a kernel's threads. A kernel starts and ends with what amounts to a fence of system scope.
    pub fn at_launch(stream: Actor, seen: History, joins: &mut Joins) -> Self {
        let mut fenced = Released::default();
        [Scope::Gpu, Scope::System].into_iter().for_each(|scope| fenced.add(stream.domain(scope), &seen, joins));
        Self { seen, fenced: Rc::new(fenced), pending: Default::default() }
    }

    /// Follows an atomic load of a value that publishes `released`.
    pub fn observe(&mut self, own: Actor, released: &Released, order: Order, reach: Scope, joins: &mut Joins) {
        for scope in Scope::ALL {
            if let Some(history) = released.to(own.domain(scope)) {
                let is_acquired = order.acquires && scope <= reach;
                joins.add(if is_acquired { &mut self.seen } else { &mut self.pending[scope as usize] }, history);
            }
        }
    }

    /// The acquiring half of a fence.
    pub fn acquire(&mut self, scope: Scope, joins: &mut Joins) {
        for scope in scope.and_narrower() {
            joins.add(&mut self.seen, &core::mem::take(&mut self.pending[scope as usize]));
        }
    }

    /// What it has seen, and what it has done itself before `time`.
    pub fn up_to(&self, own: Actor, time: u64) -> History {
        self.seen.joined(&History::of(own.0, 0, time))
    }
}
