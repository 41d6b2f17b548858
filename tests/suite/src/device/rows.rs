//! What a row-wise epilogue is made of: group reductions, shared memory, fragments and the board.

use std::time::Duration;

use symfuse::{Grid, Requirements, bf16};
use symfuse_test_kernels::fusion::{self, entangle};

use crate::common::harness::{BOTH, CPU, FUSION_PTX, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        BOTH,
        groups_reduce_in_one_order,
        each_block_has_its_shared_memory,
        a_reduced_row_stays_in_registers,
        the_board_is_empty_for_each_kernel,
        the_board_names_a_bad_slot,
    );
    tests!(suite, CPU, shared_memory_has_an_end);
}

fn tree(mut values: Vec<u32>) -> u32 {
    while values.len() > 1 {
        values = values.chunks(2).map(|pair| pair.iter().copied().reduce(entangle).unwrap()).collect();
    }
    values[0]
}

fn groups_reduce_in_one_order(target: Target) -> Outcome {
    target.world(1)?.each(|comm| {
        let (dev_comm, results) = (comm.device_communicator(Requirements::new(0))?, comm.alloc::<[u32; 5]>(1024)?);
        let function = comm.load(fusion::group_reductions, FUSION_PTX)?;
        for threads in [1, 5, 32, 33, 77, 96, 250, 1000, 1024] {
            // SAFETY: each thread has its result.
            unsafe { function.launch(&dev_comm, Grid::new(1, threads), (results.sym_ptr(),)) }?;
            for (own, found) in (0..threads).zip(results.read()?) {
                let of = |size: u32| tree((own / size * size..threads.min((own / size + 1) * size)).collect());
                assert_eq!(found, [of(8), of(32), of(96), of(1024), threads], "thread {own} of {threads}");
            }
        }
        Ok(())
    })?;
    Ok(())
}

fn reverse(target: Target, words: u32, shared_bytes: u32) -> Outcome<symfuse::Result<Vec<Vec<u32>>>> {
    Ok(target.new_world(1, Duration::from_secs(10))?.each(|comm| {
        let (dev_comm, mut data) = (comm.device_communicator(Requirements::new(0))?, comm.alloc(3 * words as usize)?);
        data.write(&Vec::from_iter(0..3 * words))?;
        let grid = Grid::new(3, 64).shared_bytes(shared_bytes);
        // SAFETY: each block has its words, and only the CPU back end, which checks, gets too little shared memory.
        unsafe { comm.load(fusion::reverse, FUSION_PTX)?.launch(&dev_comm, grid, (data.sym_ptr(), words)) }?;
        data.read()
    }))
}

fn each_block_has_its_shared_memory(target: Target) -> Outcome {
    const WORDS: u32 = (227 << 10) / 4;
    let right: Vec<_> = (0..3).flat_map(|block| (block * WORDS..(block + 1) * WORDS).rev()).collect();
    assert_eq!(reverse(target, WORDS, 4 * WORDS)??, [right]);
    assert_error(reverse(target, 1, 4 * WORDS + 1)?, &["232449 bytes of shared memory", "232448"]);
    Ok(())
}

fn shared_memory_has_an_end(target: Target) -> Outcome {
    assert_error(reverse(target, 101, 400)?, &["outside every buffer"]);
    Ok(())
}

fn a_reduced_row_stays_in_registers(target: Target) -> Outcome {
    let value = |rank: u32, index: usize| (index * 7 % 201) as f32 + rank as f32 / 4.0;
    let value = |rank, index| bf16::from_f32(value(rank, index));
    for ranks in [1, 8] {
        target.world(ranks)?.each(|comm| {
            let (dev_comm, mut row) = (comm.device_communicator(Requirements::new(1))?, comm.alloc(600)?);
            let (function, mut out) = (comm.load(fusion::below_the_peak, FUSION_PTX)?, comm.alloc(600)?);
            row.write(&Vec::from_iter((0..600).map(|index| value(comm.rank(), index))))?;
            for (start, count) in [(0, 512), (0, 501), (3, 77)] {
                out.write(&[-1.0; 600])?;
                let args = (row.sym_ptr().add(start as u64), out.sym_ptr().add(start as u64), count as u32);
                comm.host_barrier()?;
                // SAFETY: the row is in the buffers, and the block has a fragment for each part of it.
                unsafe { function.launch(&dev_comm, Grid::new(1, 70), args) }?;
                comm.host_barrier()?;
                let sum = |index| (0..comm.size()).map(|rank| value(rank, index).to_f32()).sum::<f32>();
                let peak = (start..start + count).map(sum).fold(0.0, f32::max);
                let right =
                    |index| if (start..start + count).contains(&index) { 2.0 * (peak - sum(index)) } else { -1.0 };
                assert_eq!(out.read()?, Vec::from_iter((0..600).map(right)));
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The grids and the slots change from launch to launch, so a slot that was not wiped shows an old value.
fn the_board_is_empty_for_each_kernel(target: Target) -> Outcome {
    target.world(2)?.each(|comm| {
        let (dev_comm, sums) =
            (comm.device_communicator(Requirements::new(3).board_slots(300))?, comm.alloc::<u64>(3)?);
        let function = comm.load(fusion::board_sums, FUSION_PTX)?;
        for round in 0..12 {
            let (blocks, value) = ([3, 1, 2][round % 3], (0x1_0000_0001 * round as u64) << comm.rank());
            let args = (sums.sym_ptr(), value, [0, 297][round / 4 % 2], blocks);
            // SAFETY: each block has its sum.
            unsafe { function.launch(&dev_comm, Grid::new(blocks, 33), args) }?;
            let right = value * u64::from(blocks * (blocks + 1) / 2);
            assert!(sums.read()?[..blocks as usize].iter().all(|&sum| sum == right), "round {round}");
        }
        Ok(())
    })?;
    Ok(())
}

fn the_board_names_a_bad_slot(target: Target) -> Outcome {
    let unposted = if target == Target::Cpu { "a deadlock" } else { "nothing was posted to slot 2" };
    for (board, shift, slots, words) in [(4, 4, 1, "slot 4 is not below the board's 4"), (4, 1, 2, unposted)] {
        let outcome = target.new_world(1, Duration::from_secs(1))?.each(|comm| {
            let (dev_comm, sums) =
                (comm.device_communicator(Requirements::new(1).board_slots(board))?, comm.alloc::<u64>(1)?);
            let function = comm.load(fusion::board_sums, FUSION_PTX)?;
            // SAFETY: the board checks its slots.
            unsafe { function.launch(&dev_comm, Grid::new(1, 32), (sums.sym_ptr(), 1, shift, slots)) }?;
            comm.synchronize()
        });
        assert_error(outcome, &[words]);
    }
    Ok(())
}
