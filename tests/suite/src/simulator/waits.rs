//! Waits that must end well, and those that are deadlocks.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the mistakes are the point")]

use std::collections::HashSet;
use std::thread::sleep;
use std::time::Duration;

use symfuse::ReportKind::Deadlock;
use symfuse::kernels::*;
use symfuse::{Grid, Options, World};

use super::{Body, Gpu, Host, LEN, assert_clean, assert_reported, seeded, simulate, with_hosts};
use crate::common::harness::{CPU, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        CPU,
        everyone_waits,
        a_block_spins_together,
        rewriting_the_same_bits_is_no_progress,
        a_rank_may_launch_in_the_next_round,
        a_rank_that_has_ended_cannot_signal,
        a_grid_that_no_gpu_holds,
        a_later_warp_or_block_sets_the_flag,
        a_spin_on_a_raw_pointer_ends,
        a_late_host_is_no_deadlock,
        nine_blocks_meet_at_the_board,
        a_full_gpu_meets,
        the_seed_gives_the_order,
    );
}

/// Longer than it takes to report a deadlock.
const LONG: Duration = Duration::from_millis(600);

fn everyone_waits(_: Target) -> Outcome {
    assert_reported(
        Deadlock,
        &[&["takes"; 3]],
        &["rank 2, block 0, thread 0", "for element 2 (byte 8) of `flags`"],
        |seed| {
            simulate(seed, 3, Grid::new(1, 64), &|Gpu { comm, flags, rank, .. }| unsafe {
                let signals = Signals::open(Block::this(), &comm, flags.cast());
                signals.take(1, 1)?; // takes
                signals.add((rank + 1) % 3, 1, 1);
                Ok(())
            })
        },
    );
    assert_reported(Deadlock, &[&["syncs"; 2]], &["the barriers' state"], |seed| {
        simulate(seed, 2, Grid::new(1, 32), &|gpu| unsafe {
            LsaBarrier::open(Block::this(), &gpu.comm, gpu.rank).sync() // syncs
        })
    });
    assert_reported(Deadlock, &[&["spins"]], &["as do 7 more"], |seed| {
        simulate(seed, 1, Grid::new(2, 4), &|gpu| unsafe {
            while gpu.flags.local_slice().atomic(0).load() == 0 {} // spins
            Ok(())
        })
    });
    Ok(())
}

fn a_block_spins_together(_: Target) -> Outcome {
    let error = simulate(0, 1, Grid::new(1, 40), &|gpu| unsafe {
        let flag = gpu.flags.local_slice();
        while Block::this().broadcast(flag.atomic(0).load() + flag.read(1), 0) == 0 {}
        Ok(())
    });
    assert_error(error, &["a deadlock"]);
    Ok(())
}

fn rewriting_the_same_bits_is_no_progress(_: Target) -> Outcome {
    for count in [1, 64, LEN] {
        let wait: Body<'_> = &|gpu| unsafe {
            let block = Block::this();
            while block.broadcast(gpu.flags.local_slice().atomic(0).load(), 0) == 0 {
                fill(block, gpu.data.local(), 7, count);
            }
            Ok(())
        };
        let options = Options::new().timeout(Duration::from_millis(100));
        let error =
            with_hosts(options, 1, |_, host| host.launch(None, Grid::new(1, 4), &wait)).unwrap_err().to_string();
        assert!(error.contains("has got nowhere for 100ms") || error.contains("a deadlock"), "{error}");
    }
    Ok(())
}

fn a_rank_may_launch_in_the_next_round(_: Target) -> Outcome {
    let meet: Body<'_> = &|gpu| unsafe { LsaBarrier::open(Block::this(), &gpu.comm, 0).sync() };
    let world = World::cpu(2, &seeded(0))?;
    let hosts = world.each(Host::new)?;
    for turn in [0, 1] {
        world.each_with(&hosts, |comm, host| {
            (comm.rank() == turn).then(|| host.launch(None, Grid::new(1, 1), &meet).map(|()| sleep(LONG))).transpose()
        })?;
    }
    Ok(world.each(|comm| comm.synchronize()).map(drop)?)
}

fn a_rank_that_has_ended_cannot_signal(_: Target) -> Outcome {
    assert_reported(Deadlock, &[&["", "syncs"]], &["the host of rank 1 has no kernel running"], |seed| {
        simulate(seed, 2, Grid::new(1, 32), &|gpu| unsafe {
            let mut barrier = LsaBarrier::open(Block::this(), &gpu.comm, 0);
            (gpu.rank..2).try_for_each(|_| barrier.sync()) // syncs
        })
    });
    Ok(())
}

fn a_grid_that_no_gpu_holds(_: Target) -> Outcome {
    let run = |seed, blocks| {
        simulate(seed, 1, Grid::new(blocks, 2).shared_bytes(100 << 10), &|gpu| unsafe {
            GridBarrier::open(&gpu.comm).sync() // syncs
        })
    };
    assert_reported(Deadlock, &[&["syncs"]], &["1 blocks of `call` cannot start", "holds 264"], |seed| run(seed, 265));
    Ok(run(0, 264).map(drop)?)
}

/// Each waits for the one after it, or before it.
fn chain(gpu: Gpu, own: u32, count: u32, is_backward: bool) {
    let (place, flag) = (if is_backward { count - 1 - own } else { own }, unsafe { gpu.flags.local_slice().atomic(0) });
    while flag.load() != place {}
    unsafe { gpu.data.local_slice().write(0, gpu.data.local_slice().read(0) + 1) };
    flag.store(place + 1);
}

fn a_later_warp_or_block_sets_the_flag(_: Target) -> Outcome {
    for is_backward in [false, true] {
        assert_clean(|seed| {
            let counts = simulate(seed, 1, Grid::new(12, 128), &|gpu| {
                if Warp::this().thread_rank() == 0 {
                    chain(gpu, Block::this().index() * 4 + Warp::this().index(), 48, is_backward);
                }
                unsafe { Block::this().sync() };
                Ok(())
            });
            counts.inspect(|data| assert_eq!(data[0][0], 48))
        });
    }
    Ok(())
}

/// The simulator sees none of these accesses, unless it is built by `symfuse sanitize`.
fn a_spin_on_a_raw_pointer_ends(_: Target) -> Outcome {
    let pass_back: Body<'_> = &|Gpu { comm, flags, rank, .. }| unsafe {
        let (flag, own) = (flags.peer(&comm, 0), (rank * 3 + Block::this().index()) * 2 + Warp::this().index());
        while flag.read_volatile() < 11 - own {}
        Warp::this().sync();
        (Warp::this().thread_rank() == 0).then(|| flag.write_volatile(12 - own));
        Ok(())
    };
    simulate(0, 2, Grid::new(3, 64), pass_back)?;
    let options = Options::new().timeout(Duration::from_millis(500));
    let alone = with_hosts(options, 1, |_, host| host.launch(None, Grid::new(1, 1), &pass_back));
    let text = alone.unwrap_err().to_string();
    assert!(text.contains("has got nowhere for 500ms") || text.contains("a deadlock"), "{text}");
    Ok(())
}

fn a_late_host_is_no_deadlock(_: Target) -> Outcome {
    let wait: Body<'_> = &|gpu| unsafe { Signals::open(Block::this(), &gpu.comm, gpu.flags.cast()).take(0, 1) };
    let send: Body<'_> = &|gpu| unsafe {
        Signals::open(Block::this(), &gpu.comm, gpu.flags.cast()).add(1 - gpu.rank, 0, 1);
        Ok(())
    };
    with_hosts(seeded(0), 2, |comm, host| {
        let side = comm.side_stream()?;
        host.launch(None, Grid::new(1, 1), &wait)?;
        sleep(LONG * (1 + comm.rank()));
        host.launch(Some(&side), Grid::new(1, 1), &send)
    })?;
    let spin: Body<'_> = &|gpu| unsafe {
        assert_eq!(gpu.rank, 0, "this rank fails");
        while gpu.flags.local_slice().atomic(0).load() == 0 {}
        Ok(())
    };
    assert_error(simulate(0, 2, Grid::new(1, 1), spin), &["this rank fails"]);
    Ok(())
}

fn nine_blocks_meet_at_the_board(_: Target) -> Outcome {
    let sums = simulate(0, 2, Grid::new(9, 256), &|gpu| unsafe {
        let (block, board) = (Block::this(), Board::open(&gpu.comm));
        (block.thread_rank() == 0).then(|| board.post(block.index(), block.index()));
        let sum = (0..9).map(|slot| board.read::<u32>(slot)).sum::<Result<_, _>>()?;
        gpu.data.local_slice().write(block.index() * 256 + block.thread_rank(), sum);
        Ok(())
    })?;
    assert_eq!(sums[1][..9 * 256], [36; 9 * 256]);
    Ok(())
}

/// So many threads share their stacks, on which each keeps its own number across the barrier.
fn a_full_gpu_meets(_: Target) -> Outcome {
    for (blocks, threads) in [(264, 1024), (4224, 2)] {
        let counts = simulate(0, 1, Grid::new(blocks, threads), &|gpu| unsafe {
            let number = || Block::this().index() * threads + Block::this().thread_rank();
            let (kept, count) = (std::hint::black_box([number(); 16]), gpu.data.local_slice().atomic(0));
            count.order(Order::Relaxed).fetch_add(1);
            GridBarrier::open(&gpu.comm).sync()?;
            assert!(count.load() == blocks * threads && *std::hint::black_box(&kept) == [number(); 16]);
            Ok(())
        })?;
        assert_eq!(counts[0][0], blocks * threads);
    }
    Ok(())
}

fn the_seed_gives_the_order(_: Target) -> Outcome {
    let order = |seed| {
        let arrivals = simulate(seed, 1, Grid::new(5, 40), &|Gpu { data, flags, .. }| unsafe {
            let slot = flags.local_slice().atomic(0).fetch_add(1);
            data.local_slice().write(slot, Block::this().index() * 40 + Block::this().thread_rank());
            Ok(())
        });
        arrivals.unwrap().remove(0)
    };
    assert_eq!(order(3), order(3));
    let firsts = Vec::from_iter((0..12).map(|seed| order(seed)[0]));
    assert!(
        [|first| first / 40, |first| first % 40].iter().all(|part: &fn(u32) -> u32| HashSet::<u32>::from_iter(
            firsts.iter().copied().map(part)
        )
        .len()
            > 2)
    );
    Ok(())
}
