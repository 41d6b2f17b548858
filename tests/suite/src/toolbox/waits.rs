//! Signals and grid barriers: they order, replay, wrap and give up.

use symfuse::kernels::Signal;
use symfuse::{Grid, Requirements};
use symfuse_support::cpp::{CppModule, arguments};
use symfuse_test_kernels::toolbox::waits::{consume, mirror, pass_on, produce};

use crate::common::harness::{BOTH, GPU, Outcome, Stop, Suite, TOOLBOX_PTX, Target, assert_error, tests};
use crate::device::barrier::SHORT_TIMEOUT;

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        BOTH,
        signals_survive_replays_and_wrap,
        a_side_stream_signals,
        a_grid_barrier_orders_every_round,
        both_give_up_at_the_deadline,
        a_grid_barrier_is_asked_for,
    );
    tests!(suite, GPU, a_cpp_kernel_signals, a_grid_barrier_needs_a_resident_grid);
}

fn signals_survive_replays_and_wrap(target: Target) -> Outcome {
    const LEN: u32 = 3 * 70;
    let laps = if target == Target::Cpu { 3 } else { 2000 };
    for (ranks, start) in [(1, 0), (3, 0x7fff_fffd), (8, 0xffff_fffd)] {
        target.world(ranks)?.each(|comm| {
            let (mut data, inbox, mut signals) =
                (comm.alloc_local(LEN as usize)?, comm.alloc(LEN as usize)?, comm.alloc(6)?);
            let (dev_comm, function) =
                (comm.device_communicator(Requirements::new(3))?, comm.load(pass_on, TOOLBOX_PTX)?);
            data.write(&Vec::from_iter(comm.rank() * LEN..(comm.rank() + 1) * LEN))?;
            signals.write(&[Signal { value: start, taken: start }; 6])?;
            let args = (data.as_slice_mut(), inbox.sym_ptr(), signals.sym_ptr());
            // SAFETY: each thread has its word and each block its signals, and all ranks replay alike.
            unsafe {
                let mut graph = comm.capture(|| function.launch(&dev_comm, Grid::new(3, 70), args))?;
                (0..laps * comm.size()).try_for_each(|_| graph.launch())?;
            }
            let first = comm.rank() * LEN + laps * (0..comm.size()).sum::<u32>();
            assert_eq!(data.read()?, Vec::from_iter(first..first + LEN));
            Ok(())
        })?;
    }
    Ok(())
}

/// The consumer is launched first, so it would wait for ever for a producer on its own stream.
fn a_side_stream_signals(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let (mut inbox, mut copy, signals) = (comm.alloc(200)?, comm.alloc_local(200)?, comm.alloc(1)?);
        let (dev_comm, side) = (comm.device_communicator(Requirements::new(0))?, comm.side_stream()?);
        let (producer, consumer) = (comm.load(produce, TOOLBOX_PTX)?, comm.load(consume, TOOLBOX_PTX)?);
        let (from, to) = (inbox.sym_ptr(), copy.as_slice_mut());
        for rank in [comm.rank(), 1 - comm.rank()] {
            // SAFETY: the five blocks fill the inbox, which is read after their signals.
            let both = || unsafe {
                side.fork()?;
                consumer.launch(&dev_comm, Grid::new(1, 64), (from, to, signals.sym_ptr(), 5))?;
                producer.launch_beside(&side, &dev_comm, Grid::new(5, 40), (from, signals.sym_ptr(), rank))?;
                side.join()
            };
            let mut graph = comm.capture(both)?;
            for is_replay in [false, true, true] {
                inbox.write(&[0; 200])?;
                comm.host_barrier()?;
                // SAFETY: as above.
                if is_replay { unsafe { graph.launch() } } else { both() }?;
                assert_eq!(copy.read()?, Vec::from_iter(0..200));
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn a_cpp_kernel_signals(target: Target) -> Outcome {
    let world = target.world(2)?;
    let ready = world.each(|comm| {
        let launchers = (comm.device_communicator(Requirements::new(0))?, comm.load(consume, TOOLBOX_PTX)?);
        Ok((comm.alloc::<u32>(200)?, comm.alloc::<Signal>(1)?, comm.alloc_local(200)?, launchers))
    })?;
    let [(inbox, signals, ..), mut consumer] = <[_; 2]>::try_from(ready).unwrap();
    let module = CppModule::load(&world.ranks()[0], "nccl_reference.fatbin")
        .map_err(|error| Stop::Skipped(error.to_string()))?;
    let (to, signal) = (inbox.sym_ptr().peer_slice(symfuse::kernels::Team::new(2, 0, 1), 1), signals.sym_ptr());
    let (to, signal) = (to.as_ptr(), signal.peer(symfuse::kernels::Team::new(2, 0, 1), 1));
    let (producer, (inbox, signals, copy, (dev_comm, function))) = (module.kernel("produce")?, &mut consumer);
    // SAFETY: the five blocks fill rank 1's inbox, which is read after their signals.
    unsafe {
        function.launch(dev_comm, Grid::new(1, 64), (inbox.sym_ptr(), copy.as_slice_mut(), signals.sym_ptr(), 5))?;
        producer.launch(&world.ranks()[0], 5, 40, arguments![to, signal])?;
    }
    assert_eq!(copy.read()?, Vec::from_iter(0..200));
    Ok(())
}

fn a_grid_barrier_orders_every_round(target: Target) -> Outcome {
    let rounds = if target == Target::Cpu { 3 } else { 999 };
    for (ranks, blocks, threads) in [(1, 1, 1), (1, 130, 96), (3, 9, 256), (8, 14, 3)] {
        target.world(ranks)?.each(|comm| {
            let (len, function) = (blocks * threads, comm.load(mirror, TOOLBOX_PTX)?);
            let dev_comm = comm.device_communicator(Requirements::new(0).grid_barrier(true))?;
            let mut data = comm.alloc(len as usize)?;
            for across in [0, 1, 0, 1] {
                data.write(&Vec::from_iter(comm.rank() * len..(comm.rank() + 1) * len))?;
                // SAFETY: each thread has its word, and all ranks launch alike.
                unsafe { function.launch(&dev_comm, Grid::new(blocks, threads), (data.sym_ptr(), rounds, across)) }?;
                let first = (comm.rank() + across * rounds) % comm.size() * len + rounds;
                assert!(data.read()?.into_iter().eq((first..first + len).rev()), "{blocks} blocks, across {across}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Rank 1 launches nothing.
fn both_give_up_at_the_deadline(target: Target) -> Outcome {
    // Loading can take longer than the short timeout, unless the driver has the kernels in its cache.
    target.world(2)?.each(|comm| comm.load(mirror, TOOLBOX_PTX).and(comm.load(consume, TOOLBOX_PTX)))?;
    for words in ["signal 0 still lacked 3", "rank 1 did not bring all its blocks"] {
        let world = target.new_world(2, SHORT_TIMEOUT)?;
        let ready = world.each(|comm| {
            let dev_comm = comm.device_communicator(Requirements::new(0).grid_barrier(true))?;
            Ok((
                comm.alloc(64)?,
                comm.alloc(1)?,
                dev_comm,
                comm.load(mirror, TOOLBOX_PTX)?,
                comm.load(consume, TOOLBOX_PTX)?,
            ))
        })?;
        let (data, signals, dev_comm, barrier, signal) = &ready[0];
        let (data, grid) = (data.sym_ptr(), Grid::new(1, 64));
        // SAFETY: each thread has its word.
        unsafe {
            if words.starts_with("signal") {
                signal.launch(dev_comm, grid, (data, data.local_slice(), signals.sym_ptr(), 3))
            } else {
                barrier.launch(dev_comm, grid, (data, 1, 1))
            }
        }?;
        assert_error(world.ranks()[0].synchronize(), &[words]);
    }
    Ok(())
}

fn launch_mirror(target: Target, requirements: Requirements, grid: Grid) -> Outcome<symfuse::Result<Vec<()>>> {
    Ok(target.new_world(1, 5 * SHORT_TIMEOUT)?.each(|comm| {
        let (data, dev_comm) = (comm.alloc(32 * grid.totals()?.0 as usize)?, comm.device_communicator(requirements)?);
        // SAFETY: each thread has its word.
        unsafe { comm.load(mirror, TOOLBOX_PTX)?.launch(&dev_comm, grid, (data.sym_ptr(), 1, 0)) }?;
        comm.synchronize()
    }))
}

fn a_grid_barrier_is_asked_for(target: Target) -> Outcome {
    assert_error(
        launch_mirror(target, Requirements::new(2), Grid::new(2, 32))?,
        &["no grid barrier", "grid_barrier(true)"],
    );
    Ok(())
}

fn a_grid_barrier_needs_a_resident_grid(target: Target) -> Outcome {
    for grid in [Grid::new(9000, 32), Grid::new(9000, 32).barriers(0)] {
        assert_error(launch_mirror(target, Requirements::new(0).grid_barrier(true), grid)?, &["cannot be resident"]);
    }
    Ok(())
}
