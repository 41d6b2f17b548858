//! The mailbox as a primitive.

use std::time::Duration;

use fastrand::Rng;
use symfuse::kernels::abi::MAILBOX_STAMPS;
use symfuse::{Grid, Requirements};
use symfuse_test_kernels::mailbox::{SLOTS, exchange, many_rounds, pushed_remainders, scattered_sums};

use crate::common::harness::{BOTH, CPU, LSA_PTX, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        BOTH,
        an_exchange_keeps_every_bit,
        a_closure_sees_only_sources_in_order,
        a_reduce_scatter_takes_strided_blocks,
        stamps_repeat_safely,
        opening_one_that_is_not_there_is_named,
    );
    tests!(suite, CPU, bad_requirements_are_named, an_exchange_needs_a_pointer_per_rank);
}

/// What other protocols take for "not arrived", and what this one uses as stamps.
fn suspicious_words(rng: &mut Rng, count: usize) -> Vec<u16> {
    let mut word = || [0, 0x8000_0000, 0x8000_0001, u32::MAX, rng.u32(1..40), rng.u32(..)][rng.usize(..6)];
    bytemuck::cast_slice(&(0..count.div_ceil(2)).map(|_| word()).collect::<Vec<u32>>())[..count].to_vec()
}

fn an_exchange_keeps_every_bit(target: Target) -> Outcome {
    const LEN: usize = 8 * 700 + 8;
    // The blocks are smaller and larger than the mailboxes.
    for (ranks, threads) in [(1, 32), (2, 100), (3, 5), (4, 64), (8, 40)] {
        target.world(ranks)?.each(|comm| {
            let (mut send, mut recv) = (comm.alloc::<u16>(LEN)?, comm.alloc::<u16>(LEN)?);
            let dev_comm = comm.device_communicator(Requirements::new(1).mailbox_threads(50))?;
            let (function, rng, own) = (comm.load(exchange, LSA_PTX)?, &mut Rng::with_seed(60), comm.rank() as usize);
            for (call, count) in [4, 700, 0, 1, 256, 3, 699, 64].repeat(3).into_iter().enumerate() {
                let (in_place, stride) = (call % 3 == 0, if call % 3 == 1 { 0 } else { count });
                // The ranks' alignments differ in the last calls.
                let start = |rank: usize| if call < 16 { 4 } else { rank % 4 };
                let inputs: Vec<_> = (0..ranks).map(|_| suspicious_words(rng, LEN)).collect();
                let mut expected = if in_place { inputs[own].clone() } else { vec![0x5a5a; LEN] };
                send.write(&inputs[own])?;
                recv.write(&expected)?;
                for (rank, input) in inputs.iter().enumerate() {
                    expected[start(own) + rank * count..][..count]
                        .copy_from_slice(&input[start(rank) + own * stride..][..count]);
                }
                let [from, to] =
                    [if in_place { &recv } else { &send }, &recv].map(|buffer| buffer.sym_ptr().add(start(own) as u64));
                // SAFETY: the ranges are in the buffers, and all ranks launch alike.
                unsafe {
                    function.launch(
                        &dev_comm,
                        Grid::new(1, threads),
                        (from, stride as u64, to, count as u64, ranks as u32),
                    )
                }?;
                assert!(recv.read()? == expected, "call {call} on rank {own} of {ranks}");
            }
            Ok(())
        })?;
    }
    Ok(())
}

fn a_closure_sees_only_sources_in_order(target: Target) -> Outcome {
    target.world(3)?.each(|comm| {
        let (mut data, dev_comm) =
            (comm.alloc::<u8>(999)?, comm.device_communicator(Requirements::new(1).mailbox_threads(32))?);
        let (function, rng) = (comm.load(pushed_remainders, LSA_PTX)?, &mut Rng::with_seed(61));
        for (count, shots) in [1, 8, 13, 800, 999].into_iter().flat_map(|count| [(count, 1), (count, 2)]) {
            let inputs: Vec<Vec<u8>> = (0..3).map(|_| (0..count).map(|_| rng.u8(1..)).collect()).collect();
            data.slice_mut(..count)?.write(&inputs[comm.rank() as usize])?;
            // SAFETY: the range is in the buffer, and all ranks launch alike.
            unsafe { function.launch(&dev_comm, Grid::new(1, 32), (data.sym_ptr(), count as u32, shots)) }?;
            let fold = |index: usize| inputs.iter().map(|input| input[index]).reduce(|a, b| a.wrapping_mul(31) % b);
            assert_eq!(Some(data.slice(..count)?.read()?), (0..count).map(fold).collect());
        }
        Ok(())
    })?;
    Ok(())
}

fn a_reduce_scatter_takes_strided_blocks(target: Target) -> Outcome {
    const STRIDE: u16 = 301;
    target.world(3)?.each(|comm| {
        let (mut send, recv, rank) = (comm.alloc(3 * STRIDE as usize)?, comm.alloc(300)?, comm.rank() as u16);
        let (dev_comm, function) =
            (comm.device_communicator(Requirements::new(1).mailbox_threads(32))?, comm.load(scattered_sums, LSA_PTX)?);
        send.write(&(0..3 * STRIDE).map(|index| index * (rank + 1)).collect::<Vec<_>>())?;
        // SAFETY: the ranges are in the buffers, and all ranks launch alike.
        unsafe { function.launch(&dev_comm, Grid::new(1, 32), (send.sym_ptr(), STRIDE.into(), recv.sym_ptr(), 299)) }?;
        assert!(recv.read()?.into_iter().eq((0..299).map(|index| 6 * (rank * STRIDE + index)).chain([0])));
        Ok(())
    })?;
    Ok(())
}

fn stamps_repeat_safely(target: Target) -> Outcome {
    let (cycles, threads) = if target == Target::Cpu { (1, 3) } else { (25, 40u32) };
    // The wipes are in the cycle's last rounds.
    for (ranks, phase) in
        [(2, 100), (3, MAILBOX_STAMPS - 3), (if target == Target::Cpu { 2 } else { 8 }, MAILBOX_STAMPS - 1)]
    {
        target.world(ranks)?.each(|comm| {
            let warps = threads.div_ceil(32);
            let (slots, function) = (comm.alloc::<u32>((warps * SLOTS) as usize)?, comm.load(many_rounds, LSA_PTX)?);
            let dev_comm = comm.device_communicator(Requirements::new(warps).mailbox_threads(32))?;
            // The second launch goes on from the round that the first one saved, amid the wipes.
            for (first, rounds) in [(0, MAILBOX_STAMPS - 2), (MAILBOX_STAMPS - 2, cycles * MAILBOX_STAMPS + 110)] {
                // SAFETY: each warp has its slots and its mailbox, and all ranks launch alike.
                unsafe {
                    function.launch(
                        &dev_comm,
                        Grid::new(1, threads).barriers(warps),
                        (slots.sym_ptr(), first, rounds, phase),
                    )
                }?;
            }
            for slots in slots.read()?.chunks(SLOTS as usize) {
                assert!(slots[0] != 0 && slots.last() == Some(&0), "a sum was wrong before round {:?}", slots.last());
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// The outcome of an exchange of one element, on one rank.
fn failed_exchange(target: Target, requirements: Requirements, pointers: u32) -> Outcome<symfuse::Result<Vec<()>>> {
    Ok(target.new_world(1, Duration::from_secs(30))?.each(|comm| {
        let (data, dev_comm) = (comm.alloc::<u16>(8)?, comm.device_communicator(requirements)?);
        let args = (data.sym_ptr(), 1, data.sym_ptr().add(4), 1, pointers);
        // SAFETY: the ranges are in the buffer.
        unsafe { comm.load(exchange, LSA_PTX)?.launch(&dev_comm, Grid::new(1, 32), args) }?;
        comm.synchronize()
    }))
}

fn opening_one_that_is_not_there_is_named(target: Target) -> Outcome {
    assert_error(failed_exchange(target, Requirements::new(1), 1)?, &["has no mailboxes", "`mailbox_threads(..)`"]);
    Ok(())
}

fn an_exchange_needs_a_pointer_per_rank(target: Target) -> Outcome {
    assert_error(failed_exchange(target, Requirements::new(1).mailbox_threads(32), 2)?, &["2 pointers for 1 ranks"]);
    Ok(())
}

fn bad_requirements_are_named(target: Target) -> Outcome {
    let world = target.world(2)?;
    let with =
        |requirements: fn(u32) -> Requirements| world.each(|comm| comm.device_communicator(requirements(comm.rank())));
    assert_error(with(|_| Requirements::new(1).mailbox_threads(1025)), &["1025 threads", "at most 1024"]);
    assert_error(with(|_| Requirements::new(0).mailbox_threads(32)), &["one mailbox per barrier"]);
    assert_error(
        with(|rank| Requirements::new(1).mailbox_threads(32 * rank)),
        &["threads is 0 on rank 0 and 32 on rank 1"],
    );
    Ok(())
}
