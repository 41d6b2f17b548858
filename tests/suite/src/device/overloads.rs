//! Each of NCCL's 39 overloads, spelled as the docs spell it.

use fastrand::Rng;
use symfuse::kernels::Team;
use symfuse::{ReduceOp, f16};
use symfuse_support::reference::Scalar;
use symfuse_test_kernels::overloads::{
    DISPL, MULTIMEM, ORDINARY, Overload, Side, multimem_overloads, ordinary_overloads,
};

use crate::common::arena::Arena;
use crate::common::cases::{Case, Holder, Place, Slots};
use crate::common::harness::{BOTH, Outcome, Suite, Target, WITH_SWITCH, tests};
use crate::device::multimem;
use crate::device::primitives;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, on_ordinary_memory);
    tests!(suite, WITH_SWITCH, through_the_switch);
    suite.add_once("docs::map_all_39_overloads_to_the_tested_calls", docs_map_all_39);
}

fn on_ordinary_memory(target: Target) -> Outcome {
    run_all(primitives::arena(target, 4, ordinary_overloads)?, ORDINARY)
}

fn through_the_switch(target: Target) -> Outcome {
    run_all(multimem::arena(target, 4, multimem_overloads)?, MULTIMEM)
}

fn run_all(mut arena: Arena, overloads: &[Overload]) -> Outcome {
    let (ranks, rng) = (arena.ranks.len() as u32, &mut Rng::with_seed(30));
    for (variant, overload) in (0..).zip(overloads) {
        for caller in 0..ranks {
            let whole_words = overload.destination == Side::RawMulticast;
            let (count, skew) = if whole_words { (2 * rng.usize(200..500), 4) } else { (rng.usize(400..1000), 2) };
            let mut slots = Slots::of(6 * DISPL as usize);
            let mut places = |side: Side| -> Vec<_> {
                let mut offset = || slots.take(skew * rng.usize(..4));
                let first = offset();
                match side {
                    Side::Local => vec![Place(Holder::Rank(caller), first)],
                    Side::Strided => {
                        (0..3).map(|index| Place(Holder::Rank(caller), first + index * 2 * DISPL as usize)).collect()
                    }
                    Side::All => (0..ranks).map(|rank| Place(Holder::Rank(rank), first)).collect(),
                    Side::EverySecond => {
                        (caller % 2..ranks).step_by(2).map(|rank| Place(Holder::Rank(rank), first)).collect()
                    }
                    Side::Scattered => [caller, 3, 1].map(|rank| Place(Holder::Rank(rank), offset())).to_vec(),
                    Side::Multicast => vec![Place(Holder::Multicast, first)],
                    Side::RawMulticast => vec![Place(Holder::RawMulticast, first)],
                    Side::Multicasts => vec![Place(Holder::Multicast, first), Place(Holder::Multicast, offset())],
                }
            };
            let teams = [Team::new(ranks, caller, 1).outer_factor(2); 2];
            let case = Case {
                caller,
                variant,
                teams,
                ..Case::new(places(overload.source), places(overload.destination), count)
            };
            let op = if squeezed(overload.call).contains(",op,") { ReduceOp::Max } else { ReduceOp::Sum };
            arena.check(&case, op, rng, f16::random_exact)?;
        }
    }
    Ok(())
}

fn squeezed(code: &str) -> String {
    code.split_whitespace().collect::<String>().replace("::<f16>", "::<T>")
}

fn docs_map_all_39() -> Outcome {
    let rows = include_str!("../../nccl-mapping.md").lines().filter(|line| line.starts_with("| `nccl"));
    let mut documented: Vec<_> =
        rows.filter_map(|row| row.split('`').nth(3).filter(|call| call.contains("(coop"))).map(squeezed).collect();
    let mut tested: Vec<_> = ORDINARY.iter().chain(MULTIMEM).map(|overload| squeezed(overload.call)).collect();
    documented.sort();
    tested.sort();
    tested.dedup();
    assert_eq!((documented, tested.len()), (tested.clone(), 39));
    Ok(())
}
