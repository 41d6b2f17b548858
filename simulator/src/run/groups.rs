//! The syncs, votes and shuffles of a block's threads.

use super::State;
use crate::check::{Actor, History};
use crate::links::Path;
use crate::machine::Failure;

/// The threads of a block that come together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// At a hardware barrier.
    Warps { id: u32, threads: u32 },
    /// A shuffle or a bare vote orders no memory.
    Lanes { warp: u16, mask: u32, orders: bool },
}

/// What a thread brings to its group, and what it gets back.
#[derive(Clone, Copy, Default)]
pub struct Vote {
    /// It becomes whether all brought `true`.
    pub yes: bool,
    /// It becomes that of lane `from`.
    pub value: u32,
    pub from: u32,
    /// The lanes that brought `true`.
    pub ballot: u32,
}

impl State {
    /// The current thread has come.
    pub(super) fn arrive(&mut self, group: Group) {
        let (current, block) = (self.current, self.block());
        let (size, orders) = match group {
            Group::Warps { threads, .. } => (threads, true),
            Group::Lanes { mask, orders, .. } => (mask.count_ones(), orders),
        };
        let index = block.syncs.iter().position(|(other, _)| *other == group).unwrap_or_else(|| {
            block.syncs.push((group, Vec::with_capacity(size as usize)));
            block.syncs.len() - 1
        });
        block.syncs[index].1.push(current);
        block.syncing += 1;
        if block.syncs[index].1.len() < size as usize {
            return self.check_syncs(self.threads[current].block);
        }
        block.syncing -= size;
        let members = block.syncs.swap_remove(index).1;
        self.count_votes(&members);
        if orders && self.machine.checks_races {
            self.share_views(&members);
        }
        self.schedule(members);
    }

    fn count_votes(&mut self, members: &[usize]) {
        let (mut path, mut yes, mut ballot, mut values) = (Path::default(), true, 0, [0; 32]);
        for thread in members.iter().map(|&member| &self.threads[member]) {
            let lane = usize::from(thread.index % 32);
            (path, yes, values[lane]) = (path.joined(thread.path), yes && thread.vote.yes, thread.vote.value);
            ballot |= u32::from(thread.vote.yes) << lane;
        }
        for &member in members {
            let thread = &mut self.threads[member];
            thread.vote = Vote { yes, value: values[thread.vote.from as usize % 32], from: 0, ballot };
            thread.path = path;
        }
    }

    /// The members of a group are neighbours.
    fn share_views(&mut self, members: &[usize]) {
        let (time, mut all, mut first) = (self.tick(), History::default(), u16::MAX);
        for thread in members.iter().map(|&member| &self.threads[member]) {
            self.joins.add(&mut all, &thread.view.seen);
            first = first.min(thread.index);
        }
        let (block, mut end) = (self.block(), first + members.len() as u16);
        if u32::from(end) == block.shape.iter().product() {
            end = 1 << Actor::BLOCK_BITS;
        }
        while first < end {
            let bits = first.trailing_zeros().min((end - first).ilog2());
            all = all.joined(&History::of(block.actor.with_thread(first).0, bits, time));
            first += 1 << bits;
        }
        members.iter().for_each(|&member| self.threads[member].view.seen = all.clone());
    }

    /// Ends the launch if all that is left of a block waits for threads that will not come.
    pub(super) fn check_syncs(&mut self, block: usize) {
        let block = &self.blocks[block];
        if let Some((_, waiting)) = block.syncs.first().filter(|_| block.syncing == block.alive) {
            let source = self.threads[waiting[0]].site.source();
            let failure = format!(
                "{} threads of block {} of `{}` wait at a group sync{} that the rest of their group never reaches; \
                 every thread of a group must make the same calls",
                waiting.len(),
                block.actor.block(),
                block.kernel,
                source.map_or_else(String::new, |(file, line)| format!(", at {file}:{line},")),
            );
            self.abandon(block.actor, Failure::Other(failure));
        }
    }
}
