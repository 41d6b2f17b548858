//! Calls follow each other with no step of the host, and other work comes between a call's halves.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use symfuse::moe::{Layout, Moe, MoeOptions, Shape};
use symfuse::{CollectiveOptions, Collectives, Result, Sum};
use symfuse_support::moe::Pattern;

use super::case::{Case, LAYOUTS, Payload, WAYS, Way};
use super::layer::Layer;
use super::memory::Memory;
use super::rows::{SMALL, TOKENS, with_each_layout};
use crate::common::harness::{BOTH, Outcome, Suite, Target, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, other_calls_come_between_the_halves, mixed_calls_follow_each_other_with_a_late_rank);
}

fn other_calls_come_between_the_halves(target: Target) -> Outcome {
    target.world(3)?.each(|comm| {
        let (mut memory, on, mut sum) =
            (Memory::new(comm)?, Collectives::new(comm, &CollectiveOptions::new())?, comm.alloc(1)?);
        let [first, second] = LAYOUTS.map(|layout| Moe::new(comm, &MoeOptions::new(SMALL, layout)));
        let moes = [first?, second?];
        // This loads its kernel.
        on.all_reduce_in_place(&mut sum, Sum)?;
        for (seed, (outer, way)) in (1..).zip([0, 1].into_iter().flat_map(|outer| WAYS.map(|way| (outer, way)))) {
            memory.clear();
            let case = Case::new(SMALL, &TOKENS, Pattern::ALL[seed as usize % 4], Way::Split, seed);
            let split = Layer::plan(&mut memory, &moes[outer], case);
            let other = Layer::plan(&mut memory, &moes[1 - outer], Case::usual(SMALL, &[1, 5, 3], way, 10 + seed));
            sum.write(&[1u32]).and(memory.upload())?;

            split.send_tokens()?;
            on.all_reduce_in_place(&mut sum, Sum).and_then(|()| other.dispatch())?;
            split.receive_tokens().and_then(|()| split.send_results())?;
            other.combine().and_then(|()| on.all_reduce_in_place(&mut sum, Sum))?;
            split.receive_results()?;

            assert_eq!(sum.read()?, [9]);
            [&split, &other].into_iter().for_each(|layer| layer.expect_round_trip(&mut memory));
            memory.assert_modelled(&format!("{}, around {}", split.describe(), other.describe()))?;
        }
        comm.host_barrier()
    })?;
    Ok(())
}

/// Direct calls of fewer tokens have fewer blocks, and must leave the inbox's banks in step for the others.
fn mixed_calls_follow_each_other_with_a_late_rank(target: Target) -> Outcome {
    let (count, max_tokens) = (30, 12);
    let shape = Shape { max_tokens, hidden: 264, ..SMALL };
    with_each_layout(target, 3, |comm, memory, layout| {
        let (moe, mut rng) = (Moe::new(comm, &MoeOptions::new(shape, layout))?, Rng::with_seed(4));
        memory.clear();
        let layers = Vec::from_iter((0..count).map(|seed| {
            let most = [1, max_tokens][seed % 2];
            let tokens = [most, rng.usize(..=most), rng.usize(..=most)];
            let case = Case {
                payload: [Payload::Unchanged, Payload::Quantise, Payload::Quantised][rng.usize(..3)],
                room: (layout == Layout::ByRank).then_some(most),
                has_weights: rng.bool(),
                ..Case::usual(shape, &tokens, WAYS[seed % 3], seed as u64)
            };
            Layer::plan(memory, &moe, case)
        }));
        memory.upload()?;

        // Each layer's first turn is its dispatch, and its second its combine.
        let (mut turns, mut has_begun) = (Vec::from_iter((0..count).chain(0..count)), vec![false; count]);
        rng.shuffle(&mut turns);
        turns.into_iter().try_for_each(|index| -> Result<()> {
            if rng.u32(..4 * comm.size()) == comm.rank() {
                thread::sleep(Duration::from_millis(10));
            }
            if std::mem::replace(&mut has_begun[index], true) {
                layers[index].combine()
            } else {
                layers[index].dispatch()
            }
        })?;
        layers.iter().for_each(|layer| layer.expect_round_trip(memory));
        comm.synchronize().and_then(|()| memory.assert_modelled(&format!("one of {count} layers {layout:?}")))
    })
}
