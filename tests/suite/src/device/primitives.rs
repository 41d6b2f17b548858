//! The primitives on ordinary memory, against the reference.

use fastrand::Rng;
use symfuse::kernels::Team;
use symfuse::{F8E4M3, F8E5M2, Grid, ReduceOp, Requirements, bf16, f16};
use symfuse_support::reference::{Scalar, reduce_at};
use symfuse_test_kernels::lsa;

use crate::common::arena::{Arena, Memory, put};
use crate::common::cases::{
    Case, Holder, ListedKernel, Place, Slots, Tested, awkward, for_all_types, random_count, random_skew,
};
use crate::common::harness::{BOTH, GPU, LSA_PTX, Outcome, Suite, Target, tests};

/// In the order of the built-in kernels' variants.
pub const OPS: [ReduceOp; 4] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max];

pub fn register(suite: &mut Suite) {
    for_all_types!(suite, BOTH, "primitives::random_calls", random_calls);
    suite.add(BOTH, "primitives::all_pairs::e4m3", all_pairs::<F8E4M3>);
    suite.add(BOTH, "primitives::all_pairs::e5m2", all_pairs::<F8E5M2>);
    suite.add(BOTH, "primitives::all_pairs::i8", all_pairs::<i8>);
    suite.add(BOTH, "primitives::all_pairs::u8", all_pairs::<u8>);
    tests!(
        suite,
        BOTH,
        every_group_and_block_shape,
        every_unroll,
        wide_elements_in_small_groups,
        every_pair_of_offsets,
        only_the_last_source_is_misaligned,
        strided_and_factored_teams,
        strides_in_both_units,
        a_closure_keeps_its_state,
        a_closure_sees_only_sources_in_order,
        fp8_sums_in_f32,
        the_accumulator_is_wide,
        the_stack_is_an_operand,
        offsets_pass_4_gib,
    );
    suite.add(BOTH, "primitives::bulk_copies::u8", |target| bulk_copies::<u8>(target, lsa::in_bulk_u8));
    suite.add(BOTH, "primitives::bulk_copies::f32", |target| bulk_copies::<f32>(target, lsa::in_bulk_f32));
    tests!(suite, GPU, u32_counts_reach_their_limit);
}

pub fn arena(target: Target, ranks: usize, kernel: ListedKernel) -> Outcome<Arena> {
    Arena::new(target.world(ranks)?, kernel, LSA_PTX, false)
}

fn random_calls<T: Tested>(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, T::BUILT_IN)?, &mut Rng::with_seed(1));
    for round in 0..400 {
        // Half are sums. Past 8 sources the loop takes further rounds.
        let (variant, sources) = (rng.usize(..6).saturating_sub(2), [round % 8 + 1, rng.usize(1..20)][round / 360]);
        let destinations = rng.usize(1..=8);
        let case = Case { variant: variant as u64, ..Case::random::<T>(rng, 3, sources, destinations) };
        arena.check(&case, OPS[variant], rng, awkward::<T>)?;
    }
    Ok(())
}

/// A call whose two sources hold all 65,536 pairs of bytes.
pub fn pairs_of_bytes(arena: &Arena) -> (Case, Memory) {
    let mut slots = Slots::of(1 << 16);
    let [first, second, result] = [0, 1, 0].map(|rank| Place(Holder::Rank(rank), slots.take(0)));
    let case = Case::new(vec![first, second], vec![result], 1 << 16);
    let mut memory = arena.fill(&case, &mut Rng::with_seed(2), u8::random);
    put(&mut memory[0], first.1, &(0..=u16::MAX).map(|pair| pair as u8).collect::<Vec<_>>());
    put(&mut memory[1], second.1, &(0..=u16::MAX).map(|pair| (pair >> 8) as u8).collect::<Vec<_>>());
    (case, memory)
}

fn all_pairs<T: Tested>(target: Target) -> Outcome {
    let mut arena = arena(target, 3, T::BUILT_IN)?;
    let (case, memory) = pairs_of_bytes(&arena);
    (0..).zip(OPS).try_for_each(|(variant, op)| {
        arena.check_model::<T>(&Case { variant, ..case.clone() }, &memory, |sources, index| {
            reduce_at(op, sources, index)
        })
    })
}

fn every_group_and_block_shape(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, lsa::grouped)?, &mut Rng::with_seed(3));
    let shapes = [[1, 1, 1], [31, 1, 1], [48, 1, 1], [100, 1, 1], [128, 1, 1], [5, 9, 1], [16, 4, 3], [3, 5, 7]];
    for variant in 0..lsa::GROUP_KINDS {
        for threads in shapes.repeat(4) {
            let blocks = if variant == lsa::GROUP_KINDS - 1 { [2, 1, 3] } else { [1; 3] };
            let (sources, destinations) = (rng.usize(1..=6), rng.usize(1..=3));
            let case = Case {
                variant,
                grid: Grid::xyz(blocks, threads),
                ..Case::random::<bf16>(rng, 3, sources, destinations)
            };
            arena.check(&case, ReduceOp::Sum, rng, awkward::<bf16>)?;
        }
    }
    Ok(())
}

fn every_unroll(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, lsa::unrolled)?, &mut Rng::with_seed(4));
    for (variant, sources) in
        (1..=16).flat_map(|unroll| [1, 2, 3, 4, 5, 8, 9, 17].repeat(5).into_iter().map(move |n| (unroll, n)))
    {
        let case = Case { variant, ..Case::random::<f16>(rng, 3, sources, 2) };
        arena.check(&case, ReduceOp::Sum, rng, awkward::<f16>)?;
    }
    Ok(())
}

fn wide_elements_in_small_groups(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, lsa::wide_in_small_groups)?, &mut Rng::with_seed(14));
    (0..120).try_for_each(|round| {
        let case = Case { variant: round % 2, ..Case::random::<u64>(rng, 3, round as usize / 2 % 12 + 1, 2) };
        arena.check(&case, ReduceOp::Sum, rng, u64::random)
    })
}

/// The largest counts go round the stages several times.
fn bulk_copies<T: Scalar>(target: Target, kernel: ListedKernel) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, kernel)?, &mut Rng::with_seed(15));
    for (round, bytes) in (0..48).zip([0, 8, 100, 16_128, 96_768, 400_040].into_iter().cycle()) {
        let (mut slots, shared_skew) = (Slots::of(bytes), random_skew::<T>(rng));
        let mut place = || {
            let skew = if round < 36 { shared_skew } else { random_skew::<T>(rng) };
            Place(Holder::Rank(rng.u32(..3)), slots.take(skew))
        };
        let (source, destinations) = (place(), (0..=round / 12).map(|_| place()).collect());
        let case = Case { variant: round / 6 % 2, ..Case::new(vec![source], destinations, bytes / size_of::<T>()) };
        arena.check(&case, ReduceOp::Sum, rng, awkward::<T>)?;
    }
    Ok(())
}

fn every_pair_of_offsets(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, lsa::built_in_u8)?, &mut Rng::with_seed(5));
    for (from, to, count) in (0..256).flat_map(|pair| [15, 47, 64, 129].map(|count| (pair % 16, pair / 16, count))) {
        let mut slots = Slots::of(count);
        let [a, b, c] = [(1, from), (2, from), (0, to)].map(|(rank, skew)| Place(Holder::Rank(rank), slots.take(skew)));
        arena.check(&Case::new(vec![a, b], vec![c], count), ReduceOp::Sum, rng, u8::random)?;
    }
    Ok(())
}

fn only_the_last_source_is_misaligned(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, lsa::built_in_f16)?, &mut Rng::with_seed(8));
    for (last, to) in (0..64).map(|pair| (pair % 8, pair / 8)) {
        let mut slots = Slots::of(2 * 64);
        let places = [(0, 0), (1, 0), (2, last), (0, to)];
        let [a, b, c, d] = places.map(|(rank, skew)| Place(Holder::Rank(rank), slots.take(2 * skew)));
        arena.check(&Case::new(vec![a, b, c], vec![d], 64), ReduceOp::Sum, rng, awkward::<f16>)?;
    }
    Ok(())
}

/// A call between two teams of an eight-rank world, with the members worked out apart from `Team`.
pub fn random_teams(rng: &mut Rng) -> Case {
    let (caller, count) = (rng.u32(..8), random_count::<bf16>(rng));
    let (all, mut slots) = (Team::new(8, caller, 1), Slots::of(2 * count));
    let mut side = || {
        let run = 1 << rng.u32(..4);
        let those = |member: &dyn Fn(u32) -> bool| (0..8).filter(|&rank| member(rank)).collect::<Vec<_>>();
        let (team, members) = match rng.u32(..5) {
            0 => (all.inner_factor(run), those(&|rank| rank / run == caller / run)),
            1 => (all.outer_factor(run), those(&|rank| rank % run == caller % run)),
            2 => (all.outer_factor(2).inner_factor(2), those(&|rank| rank % 2 == caller % 2 && rank / 4 == caller / 4)),
            3 => (Team::new(if caller % 3 == 2 { 2 } else { 3 }, caller / 3, 3), those(&|rank| rank % 3 == caller % 3)),
            _ => (Team::new(8, 7 - caller, -1), (0..8).rev().collect()),
        };
        let offset = slots.take(if rng.bool() { 0 } else { random_skew::<bf16>(rng) });
        (team, members.into_iter().map(|rank| Place(Holder::Rank(rank), offset)).collect())
    };
    let ((from, sources), (to, destinations)) = (side(), side());
    Case { caller, teams: [from, to], ..Case::new(sources, destinations, count) }
}

fn strided_and_factored_teams(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 8, lsa::over_teams)?, &mut Rng::with_seed(6));
    for round in 0..300 {
        let mut case = random_teams(rng);
        if round % 4 == 0 {
            case.destinations.iter_mut().for_each(|place| place.1 = case.sources[0].1);
        }
        arena.check(&case, ReduceOp::Sum, rng, awkward::<bf16>)?;
    }
    Ok(())
}

fn strides_in_both_units(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, lsa::over_strides)?, &mut Rng::with_seed(7));
    for (stride, variant) in (64..=80).flat_map(|stride| [(stride, 0), (stride, 1)]) {
        let spaced =
            |base: usize, n: usize| (0..n).map(|index| Place(Holder::Rank(0), base + 2 * stride * index)).collect();
        let case = Case { variant, ..Case::new(spaced(64, rng.usize(1..=5)), spaced(2048, rng.usize(1..=5)), 64) };
        arena.check(&case, ReduceOp::Sum, rng, awkward::<f16>)?;
    }
    Ok(())
}

/// Gives source `i` the value `values[i]` everywhere, and expects `result` everywhere.
fn check_constant<T: Scalar>(arena: &mut Arena, variant: u64, values: &[f64], result: f64) -> Outcome {
    let rng = &mut Rng::with_seed(8);
    (0..30).try_for_each(|_| {
        let case = Case { variant, ..Case::random::<T>(rng, 3, values.len(), 2) };
        let mut filled = 0..;
        let memory = arena.fill(&case, rng, |_| T::from_f64(values[filled.next().unwrap_or(0) / case.count]));
        arena.check_model(&case, &memory, |_, _| T::from_f64(result))
    })
}

fn a_closure_keeps_its_state(target: Target) -> Outcome {
    check_constant::<i32>(&mut arena(target, 3, lsa::capped_max)?, 4, &[1.0, 3.0, 5.0], 4.0)
}

fn a_closure_sees_only_sources_in_order(target: Target) -> Outcome {
    let (mut arena, rng) = (arena(target, 3, lsa::remainders)?, &mut Rng::with_seed(9));
    (0..100).try_for_each(|round| {
        let case = Case::random::<u16>(rng, 3, round % 10 + 1, 2);
        let memory = arena.fill(&case, rng, |rng| rng.u16(1..));
        arena.check_model::<u16>(&case, &memory, |sources, index| {
            sources[1..].iter().fold(sources[0][index], |a, source| a.wrapping_mul(31) % source[index])
        })
    })
}

fn fp8_sums_in_f32(target: Target) -> Outcome {
    fn random_sums<T: Scalar>(arena: &mut Arena, to_f32: fn(&T) -> f32) -> Outcome {
        let rng = &mut Rng::with_seed(10);
        (2..60).try_for_each(|round| {
            let case = Case::random::<T>(rng, 3, round % 9 + 2, 2);
            let memory = arena.fill(&case, rng, awkward::<T>);
            let sum =
                |sources: &[Vec<T>], index: usize| sources.iter().map(|source| to_f32(&source[index])).sum::<f32>();
            arena.check_model(&case, &memory, |sources, index| T::from_f64(sum(sources, index).into()))
        })
    }

    let overflows_f16 = [57344.0, 57344.0, -57344.0, -57344.0];
    check_constant::<F8E5M2>(&mut arena(target, 3, lsa::built_in_e5m2)?, 0, &overflows_f16, 57344.0)?;
    let mut e5m2 = arena(target, 3, lsa::in_f32_e5m2)?;
    check_constant::<F8E5M2>(&mut e5m2, 0, &overflows_f16, 0.0)?;
    random_sums(&mut e5m2, F8E5M2::to_f32)?;
    random_sums(&mut arena(target, 3, lsa::in_f32_e4m3)?, F8E4M3::to_f32)
}

fn the_accumulator_is_wide(target: Target) -> Outcome {
    check_constant::<bf16>(&mut arena(target, 3, lsa::built_in_bf16)?, 0, &[256.0, 1.0, 1.0], 258.0)?;
    check_constant::<f16>(&mut arena(target, 3, lsa::built_in_f16)?, 0, &[2048.0, 1.0, 1.0], 2050.0)?;
    check_constant::<F8E4M3>(&mut arena(target, 3, lsa::built_in_e4m3)?, 0, &[16.0, 1.0, 1.0], 18.0)
}

fn the_stack_is_an_operand(target: Target) -> Outcome {
    let on_all = |offset| (0..3).map(|rank| Place(Holder::Rank(rank), offset)).collect();
    let case = Case::new(on_all(64), on_all(8192), 64 * 21);
    arena(target, 3, lsa::through_the_stack)?.check(&case, ReduceOp::Sum, &mut Rng::with_seed(11), f32::random)
}

/// Copies `count` bytes inside one large window, and looks at both ends and at the 2 GiB mark.
fn copy_far(target: Target, to: usize, count: usize) -> Outcome {
    let (world, rng) = (target.world(1)?, &mut Rng::with_seed(12));
    let comm = &world.ranks()[0];
    let mut data = comm.alloc::<i8>(to + count + 64)?;
    let (dev_comm, function) =
        (comm.device_communicator(Requirements::new(0))?, comm.load(lsa::copy_with_u32_count, LSA_PTX)?);
    let samples = [0, ((1 << 31) - 32).min(count - 64), count - 64].map(|start| start..start + 64);
    for range in samples.clone() {
        data.slice_mut(range)?.write(&[(); 64].map(|()| rng.i8(1..)))?;
    }
    let args = (data.sym_ptr(), data.sym_ptr().add(to as u64), count as u32);
    // SAFETY: the two ranges are disjoint and inside the window.
    unsafe { function.launch(&dev_comm, Grid::new(1, 512), args) }?;
    for range in samples {
        assert_eq!(data.slice(range.start + to..range.end + to)?.read()?, data.slice(range)?.read()?);
    }
    assert_eq!([data.slice(to - 1..to)?.read()?, data.slice(to + count..to + count + 1)?.read()?], [[0], [0]]);
    Ok(())
}

fn offsets_pass_4_gib(target: Target) -> Outcome {
    copy_far(target, (1 << 32) + 16, 1000)
}

fn u32_counts_reach_their_limit(target: Target) -> Outcome {
    copy_far(target, (1 << 32) + 16, (1 << 31) + 17)?;
    copy_far(target, (1 << 32) + 16, u32::MAX as usize)?;
    copy_far(target, (1 << 32) + 3, u32::MAX as usize)
}
