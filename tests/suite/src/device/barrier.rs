//! The barrier: it orders, it wraps, and it gives up.

use std::thread;
use std::time::{Duration, Instant};

use symfuse::kernels::{Kernel, SymPtr};
use symfuse::{Args, Communicator, DeviceCommunicator, Grid, Ptx, Requirements, SymBuffer, World};
use symfuse_test_kernels::barrier::{preset_epochs, take_turns, take_turns_in_groups, take_turns_in_teams};
use symfuse_test_kernels::multimem::take_turns_through_switch;

use crate::common::harness::{BOTH, LSA_PTX, Outcome, Suite, Target, WITH_SWITCH, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        BOTH,
        it_orders_every_round,
        every_group_can_have_one,
        teams_have_independent_ones,
        epochs_wrap,
        a_missing_rank_is_named,
        a_late_rank_fails_too,
    );
    tests!(suite, WITH_SWITCH, the_multimem_one_orders_and_wraps, the_multimem_one_gives_up);
}

/// A value and an error count for each barrier index.
pub struct Turns {
    pub slots: SymBuffer<u32>,
    pub dev_comm: DeviceCommunicator,
}

impl Turns {
    pub fn new(comm: &Communicator, requirements: Requirements) -> symfuse::Result<Self> {
        let dev_comm = comm.device_communicator(requirements)?;
        Ok(Self { slots: comm.alloc(2 * dev_comm.handle().barriers() as usize)?, dev_comm })
    }

    fn run<A: Args>(
        &self,
        comm: &Communicator,
        (kernel, ptx): (Kernel<A>, Ptx),
        grid: Grid,
        args: A,
    ) -> symfuse::Result<()> {
        let function = comm.load(kernel, ptx)?;
        if comm.rank() == 1 {
            thread::sleep(Duration::from_millis(20));
        }
        // SAFETY: all ranks launch alike, and the slots are enough for the barriers.
        unsafe { function.launch(&self.dev_comm, grid, args) }?;
        comm.host_barrier()
    }

    /// Each barrier has come to round `last`, and no rank has ever seen a peer in another round.
    pub fn assert_reached(&self, last: u32) -> symfuse::Result<()> {
        assert_eq!(self.slots.read()?, [last, 0].repeat(self.slots.len() / 2));
        Ok(())
    }
}

type TurnsKernel = (Kernel<(SymPtr<u32>, u32, u32)>, Ptx);

fn it_orders_every_round(target: Target) -> Outcome {
    let rounds = if target == Target::Cpu { 1000 } else { 100_000 };
    for (ranks, threads) in [(1, 64), (3, 48), (8, 3)] {
        target.world(ranks)?.each(|comm| {
            let turns = Turns::new(comm, Requirements::new(2))?;
            turns.run(comm, (take_turns, LSA_PTX), Grid::new(2, threads), (turns.slots.sym_ptr(), 1, rounds))?;
            turns.assert_reached(rounds)
        })?;
    }
    Ok(())
}

fn every_group_can_have_one(target: Target) -> Outcome {
    target.world(4)?.each(|comm| {
        // The last group is partial in each.
        for (width, threads) in [(1, 5), (8, 43), (32, 100), (64, 170)] {
            let barriers = u32::div_ceil(threads, width);
            let turns = Turns::new(comm, Requirements::new(barriers))?;
            let grid = Grid::new(1, threads).barriers(barriers);
            turns.run(comm, (take_turns_in_groups, LSA_PTX), grid, (turns.slots.sym_ptr(), width, 200))?;
            turns.assert_reached(200)?;
        }
        Ok(())
    })?;
    Ok(())
}

fn teams_have_independent_ones(target: Target) -> Outcome {
    target.world(4)?.each(|comm| {
        let turns = Turns::new(comm, Requirements::new(2))?;
        turns.run(comm, (take_turns_in_teams, LSA_PTX), Grid::new(2, 32), (turns.slots.sym_ptr(), 200))?;
        assert_eq!(turns.slots.read()?, [200, 0, 200 >> (comm.rank() % 2), 0]);
        Ok(())
    })?;
    Ok(())
}

fn wraps(world: &World, kernel: TurnsKernel, multimem: bool) -> Outcome {
    world.each(|comm| {
        let turns = Turns::new(comm, Requirements::new(2).multimem(multimem))?;
        for (first, epoch) in [(1, 0), (101, 0x7fff_fffd), (201, 0xffff_fffd)] {
            turns.run(comm, (preset_epochs, LSA_PTX), Grid::new(1, 1), (epoch,))?;
            // The second launch goes on from the epoch that the first one saved.
            for (first, rounds) in [(first, 1), (first + 1, 99)] {
                turns.run(comm, kernel, Grid::new(2, 40), (turns.slots.sym_ptr(), first, rounds))?;
            }
            turns.assert_reached(first + 99)?;
        }
        Ok(())
    })?;
    Ok(())
}

fn epochs_wrap(target: Target) -> Outcome {
    wraps(&*target.world(3)?, (take_turns, LSA_PTX), false)
}

fn the_multimem_one_orders_and_wraps(target: Target) -> Outcome {
    wraps(&*target.world(3)?, (take_turns_through_switch, target.multimem_ptx()), target.has_switch())
}

pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

/// Rank 1 launches only after the others have given up. Returns what each rank's `synchronize` says.
fn with_a_late_rank(
    target: Target,
    ranks: usize,
    (kernel, ptx): TurnsKernel,
    multimem: bool,
) -> Outcome<Vec<symfuse::Result<()>>> {
    // Loading can take longer than the short timeout, unless the driver has the kernel in its cache.
    target.world(ranks)?.each(|comm| comm.load(kernel, ptx))?;
    let world = target.new_world(ranks, SHORT_TIMEOUT)?;
    let ready =
        world.each(|comm| Ok((Turns::new(comm, Requirements::new(2).multimem(multimem))?, comm.load(kernel, ptx)?)))?;
    let launch = |rank: usize| {
        let (turns, function) = &ready[rank];
        // SAFETY: the slots are enough for the barriers.
        unsafe { function.launch(&turns.dev_comm, Grid::new(2, 64), (turns.slots.sym_ptr(), 1, 1)) }
    };

    let start = Instant::now();
    // The launches behind the first must neither wait again nor pass for its arrival.
    (0..ready.len()).filter(|&rank| rank != 1).try_for_each(|rank| (0..50).try_for_each(|_| launch(rank)))?;
    world.ranks().iter().for_each(|comm| drop(comm.synchronize()));
    assert!(start.elapsed() >= SHORT_TIMEOUT && start.elapsed() < 25 * SHORT_TIMEOUT, "waited {:?}", start.elapsed());
    assert_error(launch(0), &["did not reach"]);
    launch(1)?;
    Ok(world.ranks().iter().map(Communicator::synchronize).collect())
}

fn a_missing_rank_is_named(target: Target) -> Outcome {
    let outcomes = with_a_late_rank(target, 3, (take_turns, LSA_PTX), false)?;
    assert_error(outcomes[0].clone(), &["on rank 0", "rank 1 did not reach barrier", "timeout"]);
    assert_error(outcomes[2].clone(), &["on rank 2", "rank 1 did not reach barrier"]);
    Ok(())
}

fn a_late_rank_fails_too(target: Target) -> Outcome {
    let outcomes = with_a_late_rank(target, 2, (take_turns, LSA_PTX), false)?;
    assert_error(outcomes[1].clone(), &["rank 0 has failed"]);
    Ok(())
}

fn the_multimem_one_gives_up(target: Target) -> Outcome {
    let outcomes =
        with_a_late_rank(target, 3, (take_turns_through_switch, target.multimem_ptx()), target.has_switch())?;
    assert_error(outcomes[0].clone(), &["1 of the ranks did not reach multimem barrier"]);
    assert_error(outcomes[1].clone(), &["on rank 1", "has failed"]);
    Ok(())
}
