//! The classic shapes of a memory model, with PTX's verdict at each order and scope.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the mistakes are the point")]

use std::sync::atomic::{AtomicU32, Ordering};

use symfuse::Grid;
use symfuse::ReportKind::Race;
use symfuse::kernels::Order::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use symfuse::kernels::{Atomic, Block, Coop, Order, Scope, SliceMut, fence};

use super::{Body, seeded, with_hosts};
use crate::common::harness::{CPU, Outcome, Suite, Target, tests};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        CPU,
        message_passing,
        message_passing_with_fences,
        a_fence_acts_for_its_own_threads_flags,
        store_buffering,
        release_sequences,
        a_chain_through_a_third,
        atomics_race_with_plain_accesses,
        each_atomic_access_counts,
        a_value_that_was_read_is_never_unread,
    );
}

const SCOPES: [Scope; 3] = [Scope::Block, Scope::Gpu, Scope::System];
const ORDERS: [Order; 4] = [Relaxed, Acquire, Release, AcqRel];

/// Rank 0's words. The first is the data, and the others are flags.
#[derive(Clone, Copy)]
struct Words(SliceMut<u32>);

impl Words {
    fn write(self) {
        unsafe { self.0.write(0, 1) }
    }

    fn read(self) {
        unsafe { self.0.read(0) };
    }

    fn flag(self, index: u32, order: Order, scope: Scope) -> Atomic<u32> {
        unsafe { self.0.atomic(1 + index).order(order).scope(scope) }
    }

    fn await_flag(self, index: u32, value: u32, order: Order, scope: Scope) {
        while self.flag(index, order, scope).load() != value {}
    }
}

type Role<'a> = &'a (dyn Fn(Words) + Sync);

/// Gives each role a thread, whose narrowest common scope is `distance`. Tells whether that races.
fn races_on(seed: u64, distance: Scope, roles: &[Role<'_>]) -> bool {
    let [threads, blocks, ranks] = SCOPES.map(|scope| if scope == distance { roles.len() as u32 } else { 1 });
    let body: Body<'_> = &|gpu| {
        let own = gpu.rank + Block::this().index() + Block::this().thread_rank();
        // The ranks start together, and that orders nothing that they do.
        unsafe { symfuse::kernels::GridBarrier::open(&gpu.comm) }.sync_ranks()?;
        roles[own as usize](Words(gpu.data.peer_slice(&gpu.comm, 0)));
        Ok(())
    };
    let outcome =
        with_hosts(seeded(seed), ranks as usize, |_, host| host.launch(None, Grid::new(blocks, threads), &body));
    outcome.inspect_err(|error| assert_eq!(error.report().map(|report| report.kind), Some(Race), "{error}")).is_err()
}

/// The verdict, which is the same on every seed.
#[track_caller]
fn races(distance: Scope, roles: &[Role<'_>]) -> bool {
    let verdicts = Vec::from_iter((0..4).map(|seed| races_on(seed, distance, roles)));
    assert!(verdicts.iter().all(|&verdict| verdict == verdicts[0]), "{verdicts:?} at {distance:?}");
    verdicts[0]
}

fn covers(scopes: &[Scope], distance: Scope) -> bool {
    scopes.iter().all(|&scope| scope as u32 >= distance as u32)
}

fn pairs<T: Copy, const N: usize>(all: [T; N]) -> impl Iterator<Item = (T, T)> {
    all.into_iter().flat_map(move |first| all.map(|second| (first, second)))
}

/// Every pair of orders in the widest scope, and then `enough` in every pair of scopes.
fn orders_then_scopes(enough: (Order, Order)) -> impl Iterator<Item = ((Order, Order), (Scope, Scope))> {
    let widest = pairs(ORDERS).map(|orders| (orders, (Scope::System, Scope::System)));
    widest.chain(pairs(SCOPES).map(move |scopes| (enough, scopes)))
}

fn is_pair(release: Order, acquire: Order) -> bool {
    matches!((release, acquire), (Release | AcqRel, Acquire | AcqRel))
}

fn message_passing(_: Target) -> Outcome {
    for ((store, load), (near, far)) in orders_then_scopes((Release, Acquire)) {
        let send: Role<'_> = &|words| {
            words.write();
            words.flag(0, store, near).store(1);
        };
        let receive: Role<'_> = &|words| {
            words.await_flag(0, 1, load, far);
            words.read();
        };
        for distance in SCOPES {
            let is_ordered = is_pair(store, load) && covers(&[near, far], distance);
            assert_eq!(
                races(distance, &[send, receive]),
                !is_ordered,
                "{store:?} {near:?}, {load:?} {far:?}, {distance:?}"
            );
        }
    }
    Ok(())
}

fn message_passing_with_fences(_: Target) -> Outcome {
    for ((before, after), (near, far)) in orders_then_scopes((AcqRel, AcqRel)) {
        let send: Role<'_> = &|words| {
            words.write();
            fence(before, near);
            words.flag(0, Relaxed, Scope::System).store(1);
        };
        let receive: Role<'_> = &|words| {
            words.await_flag(0, 1, Relaxed, Scope::System);
            fence(after, far);
            words.read();
        };
        for distance in SCOPES {
            let is_ordered = is_pair(before, after) && covers(&[near, far], distance);
            assert_eq!(
                races(distance, &[send, receive]),
                !is_ordered,
                "{before:?} {near:?}, {after:?} {far:?}, {distance:?}"
            );
        }
    }
    Ok(())
}

fn a_fence_acts_for_its_own_threads_flags(_: Target) -> Outcome {
    let receive: Role<'_> = &|words| {
        words.await_flag(0, 1, Acquire, Scope::System);
        words.read();
    };
    let fence_too_early: Role<'_> = &|words| {
        fence(AcqRel, Scope::System);
        words.write();
        words.flag(0, Relaxed, Scope::System).store(1);
    };
    let release_of_another_flag: Role<'_> = &|words| {
        words.write();
        words.flag(1, Release, Scope::System).store(1);
        words.flag(0, Relaxed, Scope::System).store(1);
    };
    assert!(
        SCOPES
            .into_iter()
            .all(|at| races(at, &[fence_too_early, receive]) && races(at, &[release_of_another_flag, receive]))
    );
    Ok(())
}

/// Each stores to its flag and loads the other's. Both may miss, unless sequentially consistent fences cover them.
fn store_buffering(_: Target) -> Outcome {
    for (scope, distance) in pairs(SCOPES) {
        for order in [AcqRel, SeqCst] {
            let both_miss = |seed| {
                let misses = AtomicU32::new(0);
                let play = |own: u32, words: Words| {
                    words.flag(own, Release, Scope::System).store(1);
                    fence(order, scope);
                    misses.fetch_add(1 - words.flag(1 - own, Acquire, Scope::System).load(), Ordering::Relaxed);
                };
                assert!(!races_on(seed, distance, &[&|words| play(0, words), &|words| play(1, words)]));
                misses.into_inner() == 2
            };
            let is_allowed = order != SeqCst || !covers(&[scope], distance);
            assert_eq!(
                (0..if is_allowed { 400 } else { 100 }).any(both_miss),
                is_allowed,
                "{order:?} {scope:?}, {distance:?}"
            );
        }
        let play = |own: u32, words: Words| {
            words.flag(own, SeqCst, scope).store(1);
            words.flag(1 - own, SeqCst, scope).load();
        };
        assert_eq!(races(distance, &[&|words| play(0, words), &|words| play(1, words)]), !covers(&[scope], distance));
    }
    Ok(())
}

fn release_sequences(_: Target) -> Outcome {
    let send: Role<'_> = &|words| {
        words.write();
        words.flag(0, Release, Scope::System).store(1);
    };
    let receive: Role<'_> = &|words| {
        // A load before the end could acquire the first value.
        words.await_flag(0, 2, Relaxed, Scope::System);
        words.flag(0, Acquire, Scope::System).load();
        words.read();
    };
    let store_again: Role<'_> = &|words| {
        send(words);
        words.flag(0, Relaxed, Scope::System).store(2);
    };
    for (scope, distance) in pairs(SCOPES) {
        let add: Role<'_> = &|words| while words.flag(0, Relaxed, scope).compare_exchange(1, 2).is_err() {};
        assert_eq!(races(distance, &[send, add, receive]), !covers(&[scope], distance), "{scope:?}, {distance:?}");
    }
    let store: Role<'_> = &|words| {
        words.await_flag(0, 1, Relaxed, Scope::System);
        words.flag(0, Relaxed, Scope::System).store(2);
        words.flag(1, Relaxed, Scope::System).store(1);
    };
    let receive_late: Role<'_> = &|words| {
        words.await_flag(1, 1, Relaxed, Scope::System);
        (words.flag(0, Acquire, Scope::System).fetch_add(0) == 2).then(|| words.read());
    };
    for distance in SCOPES {
        assert!(!races(distance, &[store_again, receive]), "a thread's own store carries on its release");
        assert!(races(distance, &[send, store, receive_late]), "another thread's does not");
    }
    Ok(())
}

fn a_chain_through_a_third(_: Target) -> Outcome {
    for ((store, load), (first, second)) in orders_then_scopes((Release, Acquire)) {
        let send: Role<'_> = &|words| {
            words.write();
            words.flag(0, Release, first).store(1);
        };
        let relay: Role<'_> = &|words| {
            words.await_flag(0, 1, load, first);
            words.flag(1, store, second).store(1);
        };
        let receive: Role<'_> = &|words| {
            words.await_flag(1, 1, Acquire, second);
            words.read();
        };
        for distance in SCOPES {
            let is_ordered = is_pair(store, load) && covers(&[first, second], distance);
            assert_eq!(
                races(distance, &[send, relay, receive]),
                !is_ordered,
                "{load:?} {first:?}, {store:?} {second:?}, {distance:?}"
            );
        }
    }
    // A narrow link counts where both its threads are near: here the first two share a block.
    let body: Body<'_> = &|gpu| {
        let words = Words(gpu.data.peer_slice(&gpu.comm, 0));
        match (gpu.rank, Block::this().thread_rank()) {
            (0, 0) => (words.write(), words.flag(0, Release, Scope::Block).store(1)),
            (0, _) => (words.await_flag(0, 1, Acquire, Scope::Block), words.flag(1, Release, Scope::System).store(1)),
            _ => (words.await_flag(1, 1, Acquire, Scope::System), words.read()),
        };
        Ok(())
    };
    super::assert_clean(|seed| with_hosts(seeded(seed), 2, |_, host| host.launch(None, Grid::new(1, 2), &body)));
    Ok(())
}

fn atomics_race_with_plain_accesses(_: Target) -> Outcome {
    let add: Role<'_> = &|words| _ = words.flag(0, Relaxed, Scope::System).fetch_add(1);
    let clear: Role<'_> = &|words| unsafe { words.0.write(1, 0) };
    let clear_and_add: Role<'_> = &|words| _ = (clear(words), add(words));
    let clear_once_seen: Role<'_> = &|words| _ = (words.await_flag(0, 1, Relaxed, Scope::System), clear(words));
    let add_wider: Role<'_> =
        &|words| unsafe { _ = Atomic::new(words.0.as_ptr().cast::<u64>()).order(Relaxed).fetch_add(1) };
    for distance in SCOPES {
        assert!(!races(distance, &[add, add]) && !races(distance, &[add, clear_once_seen]));
        assert!([clear, clear_and_add, add_wider].into_iter().all(|other| races(distance, &[add, other])));
    }
    Ok(())
}

fn each_atomic_access_counts(_: Target) -> Outcome {
    let relaxed = |words: Words| words.flag(0, Relaxed, Scope::System);
    let clear = |words: Words| unsafe { words.0.write(1, 0) };
    // The second role's last step comes after all of the first's, but by a flag that orders nothing.
    let done = |words: Words| words.flag(2, Relaxed, Scope::System).store(1);
    let await_done = |words: Words| words.await_flag(2, 1, Relaxed, Scope::System);
    let load_again: [Role<'_>; 2] = [
        &|words| {
            _ = (
                relaxed(words).load(),
                words.flag(1, Release, Scope::System).store(1),
                relaxed(words).load(),
                done(words),
            )
        },
        &|words| _ = (await_done(words), words.await_flag(1, 1, Acquire, Scope::System), clear(words)),
    ];
    let overwritten: [Role<'_>; 2] = [&|words| _ = (relaxed(words).store(1), done(words)), &|words| {
        _ = (await_done(words), relaxed(words).store(2), clear(words))
    }];
    let last_one_clears: [Role<'_>; 2] =
        [&|words| _ = (relaxed(words).scope(Scope::Gpu).fetch_add(1), done(words)), &|words| {
            _ = (await_done(words), relaxed(words).fetch_add(1), clear(words))
        }];
    assert!(races(Scope::Gpu, &load_again) && races(Scope::Gpu, &overwritten) && !races(Scope::Gpu, &last_one_clears));
    Ok(())
}

fn a_value_that_was_read_is_never_unread(_: Target) -> Outcome {
    let count: Role<'_> = &|words| (1..=50).for_each(|value| words.flag(0, Relaxed, Scope::System).store(value));
    let watch: Role<'_> = &|words| {
        let values = (0..200).map(|_| words.flag(0, Relaxed, Scope::System).load());
        assert!(values.is_sorted());
    };
    assert!((0..60).all(|seed| !races_on(seed, SCOPES[seed as usize % 3], &[count, watch, watch])));
    Ok(())
}
