//! The phase barrier orders its banks, wraps and knows its turn, and a kernel's rejection reaches the host.

use std::thread;
use std::time::Duration;

use symfuse::kernels::PhaseBarrier;
use symfuse::{Error, Grid, Requirements};
use symfuse_test_kernels::toolbox::phases::{LONG_MESSAGE, await_round, read_round, reject_all, send_round};

use crate::common::harness::{BOTH, CPU, Outcome, Suite, TOOLBOX_PTX, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, banks_take_turns_and_the_count_wraps, a_rejection_has_its_text_and_values);
    tests!(suite, CPU, a_phase_is_awaited_once, a_block_needs_a_thread_for_each_peer);
}

const BLOCKS: u32 = 3;
const TIMEOUT: Duration = Duration::from_secs(30);

/// No kernel meets its peers before it writes to them, so the simulator would find a race if a bank were not free.
/// The last two have just a thread for each peer.
fn banks_take_turns_and_the_count_wraps(target: Target) -> Outcome {
    let rounds = if target == Target::Cpu { 12 } else { 600 };
    for (ranks, threads, first_phase) in
        [(1, 32, 0), (3, 40, 0x7fff_fffd_u64), (3, 2, 0xffff_fffc), (8, 7, 0xffff_fffd)]
    {
        target.world(ranks)?.each(|comm| {
            let (words, slots) = (PhaseBarrier::bytes(comm.size()) as usize / 8, BLOCKS * comm.size());
            let (mut state, banks) = (comm.alloc::<u64>(BLOCKS as usize * words)?, comm.alloc(2 * slots as usize)?);
            let (mut right, dev_comm) =
                (comm.alloc_local(BLOCKS as usize)?, comm.device_communicator(Requirements::new(BLOCKS))?);
            let (send, wait) = (comm.load(send_round, TOOLBOX_PTX)?, comm.load(await_round, TOOLBOX_PTX)?);
            let (read, grid) = (comm.load(read_round, TOOLBOX_PTX)?, Grid::new(BLOCKS, threads));
            // As if so many phases had passed: all words hold the count but the second, which marks an open phase.
            let preset =
                Vec::from_iter((0..state.len()).map(|word| if word % words == 1 { 0 } else { first_phase << 32 }));
            state.write(&preset).and(comm.host_barrier())?;

            let (barriers, banks) = (state.sym_ptr().cast(), banks.sym_ptr());
            for round in 1..=rounds {
                thread::sleep(Duration::from_millis(if round % 100 == 3 * comm.rank() + 1 { 5 } else { 0 }));
                let waits = round % 3 == 0;
                // SAFETY: the state and the banks have room for the grid, and a wait follows each arrival.
                unsafe {
                    send.launch(&dev_comm, grid, (barriers, banks, round, waits.into()))?;
                    (!waits).then(|| wait.launch(&dev_comm, grid, (barriers,))).transpose()?;
                    read.launch(&dev_comm, grid, (barriers, banks, round, right.as_slice_mut()))?;
                }
                (round % 50 == 0).then(|| comm.synchronize()).transpose()?;
            }
            assert_eq!(right.read()?, [rounds * slots; BLOCKS as usize]);
            assert_eq!(state.read()?[0] >> 32, (first_phase + u64::from(rounds)) % (1 << 32));
            comm.host_barrier()
        })?;
    }
    Ok(())
}

fn a_phase_is_awaited_once(target: Target) -> Outcome {
    for (sends, waits, phase) in [(0, 1, 0), (1, 2, 1), (2, 0, 1)] {
        target.new_world(1, TIMEOUT)?.each(|comm| {
            let (state, banks) = (comm.alloc(PhaseBarrier::bytes(1) as usize)?, comm.alloc(2)?);
            let (dev_comm, grid) = (comm.device_communicator(Requirements::new(1))?, Grid::new(1, 32));
            let (send, wait) = (comm.load(send_round, TOOLBOX_PTX)?, comm.load(await_round, TOOLBOX_PTX)?);
            // SAFETY: the state and the banks have room for the grid, and the barrier finds the mistake.
            unsafe {
                (0..sends).try_for_each(|_| send.launch(&dev_comm, grid, (state.sym_ptr(), banks.sym_ptr(), 1, 0)))?;
                (0..waits).try_for_each(|_| wait.launch(&dev_comm, grid, (state.sym_ptr(),)))?;
            }
            assert_error(comm.synchronize(), &[&format!("phase {phase} of barrier 0 is awaited twice or never")]);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_block_needs_a_thread_for_each_peer(target: Target) -> Outcome {
    target.new_world(3, TIMEOUT)?.each(|comm| {
        let (state, banks) = (comm.alloc(PhaseBarrier::bytes(3) as usize)?, comm.alloc(6)?);
        let (dev_comm, send) = (comm.device_communicator(Requirements::new(1))?, comm.load(send_round, TOOLBOX_PTX)?);
        // SAFETY: the state and the banks have room for the grid, and the barrier finds the mistake.
        let launched = unsafe { send.launch(&dev_comm, Grid::new(1, 1), (state.sym_ptr(), banks.sym_ptr(), 1, 1)) };
        assert_error(
            launched.and_then(|()| comm.synchronize()),
            &["a block of 1 threads has a phase barrier with 2 peers"],
        );
        Ok(())
    })?;
    Ok(())
}

/// Rank 0 has a short text and no values, and rank 1 too long a text and all the values.
fn a_rejection_has_its_text_and_values(target: Target) -> Outcome {
    let world = target.new_world(2, TIMEOUT)?;
    let ranks = world
        .each(|comm| Ok((comm.device_communicator(Requirements::new(0))?, comm.load(reject_all, TOOLBOX_PTX)?)))?;
    let mut messages = Vec::new();
    for (comm, (dev_comm, function)) in world.ranks().iter().zip(&ranks) {
        // SAFETY: it uses no buffer.
        unsafe { function.launch(dev_comm, Grid::new(2, 64), (comm.rank(),)) }?;
        let Err(Error::Rejected { rank, message, .. }) = comm.synchronize() else { panic!("{:?}", comm.check()) };
        assert_eq!(rank, comm.rank());
        assert_error(comm.check(), &[&format!("on rank {rank}, {message}")]);
        messages.push(message);
    }
    // Whichever thread is first, both of its values are its own.
    let own: u32 = messages[1].split(' ').nth(1).unwrap().parse()?;
    let values = format!("-1 {own} {own} {} {} 4294967296 0 8", i64::MIN, i64::MAX);
    assert!(own < 128 && LONG_MESSAGE.len() > 256);
    assert_eq!(messages, ["nothing is right".to_owned(), values + &LONG_MESSAGE["{} ".len() * 8 - 1..256]]);
    Ok(())
}
