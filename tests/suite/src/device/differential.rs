//! Identical bits from NCCL's C++ primitives and ours, from the CPU back end and the GPU, and from the
//! sm_80 code and the newer one.

use fastrand::Rng;
use symfuse::collectives::PTX;
use symfuse::kernels::TO_ALL;
use symfuse::{Communicator, ElementType, Error, F8E4M3, F8E5M2, Grid, Ptx, ReduceOp, Requirements, bf16};
use symfuse_collective_kernels::{Pull, SHARED, pull};
use symfuse_support::cpp::{CppKernel, CppModule, HEADERS, arguments};
use symfuse_test_kernels::barrier::take_turns;
use symfuse_test_kernels::lsa;

use crate::common::arena::{Arena, Memory, assert_same, expand, get, put};
use crate::common::cases::{Case, Tested, awkward, for_all_types};
use crate::common::harness::{LSA_PTX, ONE_GPU, Outcome, Stop, Suite, Target, tests};
use crate::device::barrier::Turns;
use crate::device::primitives::{arena, pairs_of_bytes, random_teams};

pub fn register(suite: &mut Suite) {
    for_all_types!(suite, ONE_GPU, "differential::nccl", against_nccl);
    suite.add(ONE_GPU, "differential::nccl_all_pairs::e4m3", all_pairs_against_nccl::<F8E4M3>);
    suite.add(ONE_GPU, "differential::nccl_all_pairs::e5m2", all_pairs_against_nccl::<F8E5M2>);
    for_all_types!(suite, ONE_GPU, "differential::cpu_back_end", against_the_cpu);
    tests!(suite, ONE_GPU, teams_mean_what_nccls_do, rust_and_cpp_share_a_barrier, sm_80_code_gives_the_same_bits);
}

/// A kernel of `tests/cpp/nccl_reference.cu`.
fn load_cpp(comm: &Communicator, name: &str) -> Outcome<CppKernel> {
    match CppModule::load(comm, "nccl_reference.fatbin") {
        Err(Error::Unsupported(why)) => Err(Stop::Skipped(why)),
        module => Ok(module?.kernel(name)?),
    }
}

fn compare_with_nccl(arena: &mut Arena, nccl: &CppKernel, case: &Case, before: &Memory) -> Outcome {
    let world = arena.world.clone();
    let theirs = arena.run_with(case, before, |rank| {
        let (windows, comm) = (
            [rank.arena.nccl_window().unwrap(), rank.table.nccl_window().unwrap()],
            &world.ranks()[case.caller as usize],
        );
        let lengths = [case.sources.len() as i32, case.destinations.len() as i32];
        // SAFETY: the case's places are inside the arena. NCCL's loop needs whole warps.
        Ok(unsafe {
            nccl.launch(comm, 1, 128, arguments!(windows[0], windows[1], lengths[0], lengths[1], case.count))
        }?)
    })?;
    assert!(
        case.count < 16 || case.destinations == case.sources || theirs != *before,
        "NCCL wrote nothing in {case:?}"
    );
    assert_same(&arena.run(case, before)?, &theirs, "our bits and NCCL's differ", case);
    Ok(())
}

fn with_nccl<T: Tested>(target: Target) -> Outcome<(Arena, CppKernel)> {
    let nccl = load_cpp(&target.world(8)?.ranks()[0], &format!("listed_sum_{}", T::NAME))?;
    Ok((arena(target, 8, T::BUILT_IN)?, nccl))
}

fn against_nccl<T: Tested>(target: Target) -> Outcome {
    let ((mut arena, nccl), rng) = (with_nccl::<T>(target)?, &mut Rng::with_seed(50));
    (0..8 * 64).try_for_each(|round| {
        let case = Case::random::<T>(rng, 8, round % 8 + 1, round / 8 % 8 + 1);
        let mut before = arena.fill(&case, rng, awkward::<T>);
        if T::NAME == "f64" {
            keep_nans_apart(&case, &mut before);
        }
        compare_with_nccl(&mut arena, &nccl, &case, &before)
    })
}

/// Where two f64 NaNs meet, NCCL keeps either payload, depending on the element's place in the
/// buffer, so there are no bits to be equal to. This leaves each sum its first NaN.
fn keep_nans_apart(case: &Case, memory: &mut Memory) {
    let mut sums = vec![0.0; case.count];
    for (rank, offset) in case.sources.iter().flat_map(|&place| expand(place, 0)) {
        let mut values = get::<f64>(&memory[rank], offset, case.count);
        for (value, sum) in values.iter_mut().zip(&mut sums) {
            *value = if value.is_nan() && f64::is_nan(*sum) { 1.0 } else { *value };
            *sum += *value;
        }
        put(&mut memory[rank], offset, &values);
    }
}

fn all_pairs_against_nccl<T: Tested>(target: Target) -> Outcome {
    let (mut arena, nccl) = with_nccl::<T>(target)?;
    let (case, before) = pairs_of_bytes(&arena);
    compare_with_nccl(&mut arena, &nccl, &case, &before)
}

fn teams_mean_what_nccls_do(target: Target) -> Outcome {
    let (world, rng) = (target.world(8)?, &mut Rng::with_seed(51));
    let (nccl, mut arena) = (load_cpp(&world.ranks()[0], "over_teams")?, arena(target, 8, lsa::over_teams)?);
    (0..300).try_for_each(|_| {
        let case = random_teams(rng);
        let before = arena.fill(&case, rng, awkward::<bf16>);
        let theirs = arena.run_with(&case, &before, |rank| {
            let (window, from, to) = (rank.arena.nccl_window().unwrap(), case.sources[0].1, case.destinations[0].1);
            let comm = &world.ranks()[case.caller as usize];
            // SAFETY: the case's places are inside the arena.
            Ok(unsafe {
                nccl.launch(comm, 1, 128, arguments!(window, from, case.teams[0], to, case.teams[1], case.count))
            }?)
        })?;
        assert_same(&arena.run(&case, &before)?, &theirs, "our bits and NCCL's differ", &case);
        Ok(())
    })
}

fn against_the_cpu<T: Tested>(target: Target) -> Outcome {
    let (mut gpu, mut cpu) = (arena(target, 3, T::BUILT_IN)?, arena(Target::Cpu, 3, T::BUILT_IN)?);
    let rng = &mut Rng::with_seed(52);
    (0..256).try_for_each(|round| {
        let case = Case { variant: round as u64 % 4, ..Case::random::<T>(rng, 3, round / 4 % 8 + 1, 2) };
        let before = gpu.fill(&case, rng, awkward::<T>);
        assert_same(&cpu.run(&case, &before)?, &gpu.run(&case, &before)?, "the CPU's bits and the GPU's differ", &case);
        Ok(())
    })
}

/// Each rank switches language at a pace of its own, so that every mix meets at the barrier.
fn rust_and_cpp_share_a_barrier(target: Target) -> Outcome {
    let world = target.world(3)?;
    let cpp = load_cpp(&world.ranks()[0], "take_turns")?;
    world.each(|comm| {
        let (turns, rust) =
            (Turns::new(comm, Requirements::new(4).nccl_headers(HEADERS))?, comm.load(take_turns, LSA_PTX)?);
        let (dev_comm, window, rounds) =
            (turns.dev_comm.nccl_bytes().unwrap(), turns.slots.nccl_window().unwrap(), 25u32);
        for launch in 0..64u32 {
            let first = 1 + launch * rounds;
            // SAFETY: both kernels do the same rounds, on slots that are enough for the barriers.
            unsafe {
                if launch >> comm.rank() & 1 == 0 {
                    rust.launch(&turns.dev_comm, Grid::new(4, 64), (turns.slots.sym_ptr(), first, rounds))?;
                } else {
                    cpp.launch(comm, 4, 64, arguments!(dev_comm[0], window, first, rounds))?;
                }
            }
        }
        turns.assert_reached(64 * rounds)
    })?;
    Ok(())
}

/// sm_80 converts fp8 and compares narrow integers in software. The data has every pair of bytes.
fn sm_80_code_gives_the_same_bits(target: Target) -> Outcome {
    let sm_80 = PTX.only("sm_80").ok_or(Stop::Skipped("SYMFUSE_ARCHS has left sm_80 out".to_owned()))?;
    let kernels = {
        use {ElementType::*, ReduceOp::*};
        let fp8 = [(Sum, E4m3), (Sum, E5m2), (Product, E4m3), (Product, E5m2), (Max, E4m3), (Min, E5m2)];
        [&fp8[..], &[(Sum, U16), (Min, I8), (Max, U16), (Sum, Bf16)]].concat()
    };
    target.world(2)?.each(|comm| {
        let input: Vec<u8> = (0..=u16::MAX).map(|pair| (pair >> (8 * comm.rank())) as u8).collect();
        let (mut data, dev_comm) = (comm.alloc(input.len())?, comm.device_communicator(Requirements::new(2))?);
        for &(op, element) in &kernels {
            let mut run = |ptx: Ptx| {
                let function = comm.load(pull(op, element).unwrap(), ptx)?;
                data.write(&input)?;
                let count = (input.len() / element.bytes()) as u64;
                let pull =
                    Pull { from: data.sym_ptr(), to: data.sym_ptr(), count, flags: SHARED | TO_ALL, reserved: 0 };
                // SAFETY: all ranks launch alike, in place.
                unsafe { function.launch(&dev_comm, Grid::new(2, 256), (pull,)) }?;
                data.read()
            };
            let (old, new) = (run(sm_80)?, run(PTX)?);
            assert!(old == new && new != input, "{op:?} of {element:?}");
        }
        Ok(())
    })?;
    Ok(())
}
