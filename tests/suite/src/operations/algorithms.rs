//! The all-reduce's algorithms: how they follow each other, what they ask of the links, and how they give up.

use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;
use symfuse::{Algorithm, Collective, CollectiveOptions, Collectives, Communicator, Sum, SymBuffer};

use crate::common::harness::{BOTH, CPU, GPU, Outcome, Suite, Target, assert_error, tests};
use crate::device::barrier::SHORT_TIMEOUT;
use crate::operations::all_reduce::LSA;

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, sizes_mix_with_no_host_sync, a_push_names_a_missing_rank);
    tests!(suite, &[Target::Cpu, Target::OneGpu], all_ranks_plan_alike);
    tests!(suite, GPU, nccl_behind_a_push_leaves_room_for_a_late_rank);
    tests!(suite, CPU, remote_bytes_and_trips_follow_their_formulas);
}

/// Each call works in place on what the calls before it wrote, so none may start too early.
fn sizes_mix_with_no_host_sync(target: Target) -> Outcome {
    const LEN: usize = 1 << 18;
    // Each call multiplies by the number of ranks, and an f64 has room for 300 such steps exactly.
    let (calls, passes) = if target == Target::Cpu { (40, 2) } else { (300, 20) };
    for ranks in [2, 4, 8] {
        let rng = &mut Rng::with_seed(70);
        let mut range = || {
            let (start, count) = (rng.usize(..64), rng.usize(..=LEN - 64) >> rng.u32(..10));
            start..start + count
        };
        let (ranges, mut uses) = ((0..calls).map(|_| range()).collect::<Vec<_>>(), vec![0; LEN]);
        ranges.iter().flat_map(Clone::clone).for_each(|index| uses[index] += 1);

        target.world(ranks)?.each(|comm| {
            let (mut data, all_reduce) = (comm.alloc::<f64>(LEN)?, Collectives::new(comm, &CollectiveOptions::new())?);
            let planned: Vec<_> = ranges
                .iter()
                .map(|range| all_reduce.plan(Collective::AllReduce, 8 * range.len()).unwrap().algorithm)
                .collect();
            assert!(LSA.iter().all(|algorithm| planned.contains(algorithm)));
            let run_all = |data: &mut SymBuffer<f64>| {
                ranges.iter().try_for_each(|range| all_reduce.all_reduce_in_place(data.slice_mut(range.clone())?, Sum))
            };
            let mut graph = comm.capture(|| run_all(&mut data))?;
            for pass in 0..passes {
                let input = |index: usize| (index + pass + 1) as f64;
                data.write(&(0..LEN).map(input).collect::<Vec<_>>())?;
                // SAFETY: the buffer and the all-reduce are alive, and all ranks replay.
                if pass % 2 == 0 { unsafe { graph.launch() } } else { run_all(&mut data) }?;
                let expected = (0..LEN).map(|index| input(index) * (ranks as f64).powi(uses[index]));
                assert!(data.read()?.into_iter().eq(expected), "pass {pass} on rank {} of {ranks}", comm.rank());
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn nccl_behind_a_push_leaves_room_for_a_late_rank(target: Target) -> Outcome {
    target.world(8)?.each(|comm| {
        let (mut data, options) = (comm.alloc::<u32>(1 << 22)?, CollectiveOptions::new());
        let (ours, nccl) =
            (Collectives::new(comm, &options)?, Collectives::new(comm, &options.algorithm(Algorithm::Nccl))?);
        data.write(&vec![1; data.len()])?;
        for late in 0..8 {
            comm.host_barrier()?;
            if comm.rank() == late {
                std::thread::sleep(Duration::from_millis(5));
            }
            ours.all_reduce_in_place(data.slice_mut(..1 << 15)?, Sum)?;
            nccl.all_reduce_in_place(data.slice_mut(1 << 15..)?, Sum)?;
        }
        assert!(data.read()?.iter().all(|&sum| sum == 8u32.pow(8)));
        Ok(())
    })?;
    Ok(())
}

fn all_ranks_plan_alike(target: Target) -> Outcome {
    let two_shots = if target == Target::OneGpu { 32_768 } else { 131_072 };
    let plans = target.world(8)?.each(|comm| {
        let all_reduce = Collectives::new(comm, &CollectiveOptions::new())?;
        assert!((1..64 << 20).contains(&all_reduce.scratch_bytes()));
        Ok([0, 4096, 4097, two_shots, two_shots + 1, usize::MAX / 4]
            .map(|count| all_reduce.plan(Collective::AllReduce, 4 * count).unwrap()))
    })?;
    assert!(plans.iter().all(|plan| *plan == plans[0]));
    let [one_shot, two_shot, pull] = LSA;
    assert_eq!(plans[0].map(|plan| plan.algorithm), [one_shot, one_shot, two_shot, two_shot, pull, pull]);
    Ok(())
}

/// Rank 1 launches only after the others have given up.
fn a_push_names_a_missing_rank(target: Target) -> Outcome {
    for algorithm in [Algorithm::OneShot, Algorithm::TwoShot] {
        let set_up = |comm: &Communicator| {
            let mut data = comm.alloc::<u32>(800)?;
            data.write(&[[1; 400], [100; 400]].concat())?;
            Ok((data, Collectives::new(comm, &CollectiveOptions::new().algorithm(algorithm))?))
        };

        let world = target.new_world(3, SHORT_TIMEOUT)?;
        let mut ready = world.each(set_up)?;
        // An empty call loads the kernel.
        ready
            .iter_mut()
            .try_for_each(|(data, all_reduce)| all_reduce.all_reduce_in_place(data.slice_mut(..0)?, Sum))?;
        let mut run = |rank: usize, calls: Range<usize>| {
            let (data, all_reduce) = &mut ready[rank];
            calls
                .map(|call| call.min(1) * 400)
                .try_for_each(|at| all_reduce.all_reduce_in_place(data.slice_mut(at..at + 400)?, Sum))
        };

        let start = Instant::now();
        // The calls behind the first must neither wait again nor pass for its packets.
        [0, 2].into_iter().try_for_each(|rank| run(rank, 0..50))?;
        for rank in [0, 2] {
            assert_error(world.ranks()[rank].synchronize(), &["rank 1 did not reach barrier or mailbox"]);
        }
        assert!(
            start.elapsed() >= SHORT_TIMEOUT && start.elapsed() < 25 * SHORT_TIMEOUT,
            "waited {:?}",
            start.elapsed()
        );
        run(1, 0..1)?;
        // What the others sent in their first round is enough for one shot.
        let late = &mut ready[1];
        if algorithm == Algorithm::OneShot {
            assert_eq!(late.0.slice(..400)?.read()?, [3; 400]);
            late.1.all_reduce_in_place(&mut late.0, Sum)?;
        }
        assert_error(world.ranks()[1].synchronize(), &["rank 0 has failed"]);
    }
    Ok(())
}

fn remote_bytes_and_trips_follow_their_formulas(target: Target) -> Outcome {
    const BLOCKS: u64 = 2;
    for ranks in [2, 3, 4, 8] {
        // One step for each thread of a pull. A push of that size takes several rounds.
        let (peers, bytes) = (ranks - 1, BLOCKS * 32 * ranks * if ranks == 2 { 64 } else { 32 });
        let (shares, flags) = (peers * bytes / ranks, BLOCKS * peers * (8 + 4));
        let one_shot_rounds = bytes / (BLOCKS * 32 * 8);
        let formulas = [
            (Algorithm::OneShot, [0, 2 * peers * bytes, one_shot_rounds]),
            (Algorithm::TwoShot, [0, 4 * shares, 2 * one_shot_rounds / ranks]),
            // A greeting in, a load and its answer, a store and its answer, and a flag out.
            (Algorithm::Pull, [shares, shares + flags, 6]),
        ];
        for (algorithm, formula) in formulas {
            target.new_world(ranks as usize, Duration::from_secs(60))?.each(|comm| {
                let options = CollectiveOptions::new().algorithm(algorithm).blocks(BLOCKS as u32).block_threads(32);
                let mut data = comm.alloc::<u8>(bytes as usize)?;
                Collectives::new(comm, &options)?.all_reduce_in_place(&mut data, Sum)?;
                comm.synchronize()?;
                let traffic = comm.remote_traffic().map(|traffic| [traffic.loaded, traffic.stored, traffic.trips]);
                assert_eq!(traffic, Some(formula), "{algorithm:?} on {ranks} ranks");
                Ok(())
            })?;
        }
    }
    Ok(())
}
