//! Each missing step is reported at its lines, and the same kernel with the step runs clean.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the mistakes are the point")]

use symfuse::ReportKind::{Race, SharedIndex};
use symfuse::kernels::*;
use symfuse::{Grid, Options};

use super::{Body, Gpu, LEN, assert_clean, assert_reported, seeded, simulate, with_hosts};
use crate::common::harness::{CPU, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        CPU,
        no_barrier_before_reading_peers,
        no_barrier_after_writing_to_peers,
        no_barrier_between_a_peers_read_and_the_next_kernel,
        a_relaxed_barrier_publishes_nothing,
        a_barrier_joins_one_block_of_each_rank,
        shared_memory_needs_a_sync_of_both_threads,
        blocks_need_a_grid_barrier,
        two_groups_share_an_index,
        a_barrier_can_be_opened_again,
        streams_need_a_fork_and_a_join,
        an_access_before_awaiting_earlier_kernels,
        neighbouring_narrow_elements_do_not_race,
        the_check_can_be_turned_off,
    );
}

fn barrier(gpu: Gpu) -> LsaBarrier<Block> {
    unsafe { LsaBarrier::open(Block::this(), &gpu.comm, Block::this().index()) }
}

fn next_rank(gpu: Gpu) -> SliceMut<u32> {
    gpu.data.peer_slice(&gpu.comm, (gpu.rank + 1) % gpu.comm.lsa_team().size())
}

fn no_barrier_before_reading_peers(_: Target) -> Outcome {
    for way in 0..4 {
        let run = |seed, meets: bool| {
            simulate(seed, 3, Grid::new(1, 40), &|gpu @ Gpu { comm, data, flags, .. }| unsafe {
                let (block, mut barrier, all) = (Block::this(), barrier(gpu), data.multimem(comm.multimem().unwrap()));
                meets.then(|| barrier.meet()).transpose()?;
                match way {
                    0 => lsa_reduce_sum(block, data.over(&comm), flags.local(), 100), // reads
                    1 => multimem_reduce_sum(block, all, flags.local(), 100),         // reads
                    2 => _ = Fragment::load(next_rank(gpu).as_ptr(), 3),              // reads
                    _ => _ = next_rank(gpu).read(LEN - 1),                            // reads
                }
                barrier.sync()
            })
        };
        assert_reported(Race, &[&["host writes", "reads"]], &["of `data` on rank", "a barrier"], |seed| {
            run(seed, false)
        });
        assert_clean(|seed| run(seed, true));
    }
    Ok(())
}

fn no_barrier_after_writing_to_peers(_: Target) -> Outcome {
    for way in 0..4 {
        let run = |seed, syncs: bool| {
            simulate(seed, 2, Grid::new(1, 33), &|gpu @ Gpu { flags, .. }| unsafe {
                let (block, mut barrier, to) = (Block::this(), barrier(gpu), next_rank(gpu));
                barrier.meet()?;
                match way {
                    0 => lsa_copy(block, flags.local(), to, 100),      // writes
                    1 => lsa_bulk_copy(block, flags.local(), to, 100), // writes
                    2 => fill(block, to, 7, 3),                        // writes
                    _ => to.write(block.thread_rank(), 7),             // writes
                }
                if syncs { barrier.sync() } else { Ok(()) }
            })
        };
        assert_reported(Race, &[&["host reads", "writes"]], &["after its last"], |seed| run(seed, false));
        assert_clean(|seed| run(seed, true));
    }
    Ok(())
}

fn no_barrier_between_a_peers_read_and_the_next_kernel(_: Target) -> Outcome {
    for syncs in [false, true] {
        let pull: Body<'_> = &|gpu| unsafe {
            let mut barrier = barrier(gpu);
            barrier.meet()?;
            next_rank(gpu).read(5); // reads
            if syncs { barrier.sync() } else { Ok(()) }
        };
        let overwrite: Body<'_> = &|gpu| unsafe {
            gpu.data.local_slice().write(5, 1); // writes
            Ok(())
        };
        let run = |seed| {
            with_hosts(seeded(seed), 2, |_, host| {
                [&pull, &overwrite].into_iter().try_for_each(|body| host.launch(None, Grid::new(1, 1), body))
            })
        };
        if syncs {
            assert_clean(run)
        } else {
            assert_reported(Race, &[&["reads", "writes"]], &["element 5 (byte 20)"], run)
        }
    }
    Ok(())
}

fn a_relaxed_barrier_publishes_nothing(_: Target) -> Outcome {
    for (is_multimem, releases, acquires) in (0..8).map(|bits| (bits & 1 == 0, bits & 2 == 0, bits & 4 == 0)) {
        let run = |seed| {
            simulate(seed, 3, Grid::new(1, 64), &|gpu @ Gpu { comm, data, .. }| unsafe {
                let own = Block::this().thread_rank();
                let mut barrier =
                    if is_multimem { LsaBarrier::open_multimem(Block::this(), &comm, 0) } else { barrier(gpu) };
                barrier.meet()?;
                next_rank(gpu).write(own, 1); // writes
                if releases {
                    barrier.arrive()
                } else {
                    barrier.arrive_relaxed()
                }
                if acquires { barrier.wait() } else { barrier.wait_relaxed() }?;
                data.local_slice().read(63 - own); // reads
                Ok(())
            })
        };
        let words = ["needs a release and an acquire in `Scope::System`"];
        let words = if is_multimem { &[][..] } else { &words };
        if releases && acquires {
            assert_clean(run)
        } else {
            assert_reported(Race, &[&["reads", "writes"]], words, run)
        }
    }
    Ok(())
}

fn a_barrier_joins_one_block_of_each_rank(_: Target) -> Outcome {
    for blocks in [2, 5] {
        let run = |seed, joins_grids: bool| {
            simulate(seed, 2, Grid::new(blocks, 32), &|gpu @ Gpu { comm, data, .. }| unsafe {
                let (block, mut barrier) = (Block::this(), barrier(gpu));
                fill(block, data.local_slice().part(block.index() * 32, 32), 1, 32); // writes
                if joins_grids { GridBarrier::open(&comm).sync_ranks() } else { barrier.sync() }?;
                next_rank(gpu).read((block.index() + 1) % blocks * 32); // reads
                barrier.sync()
            })
        };
        assert_reported(Race, &[&["reads", "writes"]], &["`GridBarrier::sync_ranks`"], |seed| run(seed, false));
        assert_clean(|seed| run(seed, true));
    }
    Ok(())
}

fn shared_memory_needs_a_sync_of_both_threads(_: Target) -> Outcome {
    // Each thread reads the word of the one that is `distance` away in its bits, after the `way` of syncing.
    for (way, distance, is_enough) in [
        (0, 1, false),
        (1, 1, false),
        (2, 4, true),
        (2, 8, false),
        (3, 16, true),
        (3, 32, false),
        (4, 32, true),
        (4, 64, false),
        (5, 64, true),
    ] {
        for writes_first in [true, false] {
            let run = |seed| {
                simulate(seed, 1, Grid::new(2, 128).shared_bytes(512), &|_| unsafe {
                    let (own, words) = (Block::this().thread_rank(), Block::this().shared_memory().take::<u32>(128));
                    let write = || words.write(own, own); // writes
                    let read = || _ = words.read(own ^ distance); // reads
                    if writes_first {
                        write()
                    } else {
                        read()
                    }
                    match way {
                        0 => {}
                        1 => _ = Warp::this().shuffle(own, 0),
                        2 => Tile::<8>::this().sync(),
                        3 => Warp::this().sync(),
                        4 => WarpSpan::new(own / 64 * 2, 2, own / 64).sync(),
                        _ => Block::this().sync(),
                    }
                    if writes_first {
                        read()
                    } else {
                        write()
                    }
                    Ok(())
                })
            };
            let words = ["the block's shared memory", "a group that has both threads"];
            if is_enough { assert_clean(run) } else { assert_reported(Race, &[&["reads", "writes"]], &words, run) }
        }
    }
    // All read one word, and then the middle one writes it.
    assert_reported(Race, &[&["reads", "writes"]], &[], |seed| {
        simulate(seed, 1, Grid::new(1, 96).shared_bytes(4), &|_| unsafe {
            let word = Block::this().shared_memory().take::<u32>(1);
            word.read(0); // reads
            Warp::this().sync();
            (Block::this().thread_rank() == 48).then(|| word.write(0, 1)); // writes
            Ok(())
        })
    });
    Ok(())
}

fn blocks_need_a_grid_barrier(_: Target) -> Outcome {
    let run = |seed, syncs: bool| {
        simulate(seed, 1, Grid::new(40, 1), &|Gpu { comm, data, .. }| unsafe {
            data.local_slice().read(0); // reads
            syncs.then(|| GridBarrier::open(&comm).sync()).transpose()?;
            (Block::this().index() == 17).then(|| data.local_slice().write(0, 1)); // writes
            Ok(())
        })
    };
    assert_reported(Race, &[&["reads", "writes"]], &["block 17, thread 0", "`GridBarrier::sync`"], |seed| {
        run(seed, false)
    });
    assert_clean(|seed| run(seed, true));
    Ok(())
}

fn a_barrier_can_be_opened_again(_: Target) -> Outcome {
    assert_clean(|seed| simulate(seed, 2, Grid::new(2, 70), &|gpu| (0..3).try_for_each(|_| barrier(gpu).sync())));
    Ok(())
}

fn two_groups_share_an_index(_: Target) -> Outcome {
    for (ranks, grid) in [(1, Grid::new(2, 32)), (4, Grid::new(3, 32)), (2, Grid::new(1, 64))] {
        assert_reported(SharedIndex, &[&["opens", "opens"]], &["barrier index 3"], |seed| {
            simulate(seed, ranks, grid, &|gpu| unsafe {
                LsaBarrier::open(Warp::this(), &gpu.comm, 3).sync() // opens
            })
        });
        assert_reported(SharedIndex, &[&["uses", "uses"]], &["mailbox index 3"], |seed| {
            simulate(seed, ranks, grid, &|Gpu { comm, data, .. }| unsafe {
                let own = data.add((2 * Block::this().index() + Warp::this().index()).into()).local();
                Mailbox::open(Warp::this(), &comm, 3).all_reduce(Shots::One, own, own, Sum, 1) // uses
            })
        });
    }
    // Groups may take turns.
    assert_clean(|seed| {
        simulate(seed, 2, Grid::new(1, 64), &|gpu| unsafe {
            (0..2).try_for_each(|turn| {
                let own = (Warp::this().index() == turn).then(|| LsaBarrier::open(Warp::this(), &gpu.comm, 3).sync());
                Block::this().all_ok(own.unwrap_or(Ok(())))
            })
        })
    });
    Ok(())
}

fn streams_need_a_fork_and_a_join(_: Target) -> Outcome {
    let on_own: Body<'_> = &|gpu| unsafe {
        gpu.data.local_slice().write(0, 1); // own
        Ok(())
    };
    let on_side: Body<'_> = &|gpu| unsafe {
        gpu.data.local_slice().write(0, 2); // side
        Ok(())
    };
    let run = |seed, forks: bool, joins: bool| {
        with_hosts(seeded(seed), 1, |comm, host| {
            let side = comm.side_stream()?;
            host.launch(None, Grid::new(1, 1), &on_own)?;
            forks.then(|| side.fork()).transpose()?;
            host.launch(Some(&side), Grid::new(1, 1), &on_side)?;
            joins.then(|| side.join()).transpose()?;
            host.data.read() // host
        })
    };
    assert_reported(Race, &[&["own", "side"]], &["on side stream 1", "`fork`"], |seed| run(seed, false, true));
    assert_reported(Race, &[&["host", "side"]], &["`join` the side stream"], |seed| run(seed, true, false));
    assert_clean(|seed| run(seed, true, true).inspect(|data| assert_eq!(data[0][0], 2)));
    let unjoined = with_hosts(seeded(0), 1, |comm, host| {
        let side = comm.side_stream()?;
        comm.capture(|| side.fork().and_then(|()| host.launch(Some(&side), Grid::new(1, 1), &on_side)))
    });
    assert_error(unjoined, &["`join` it"]);
    Ok(())
}

fn an_access_before_awaiting_earlier_kernels(_: Target) -> Outcome {
    assert_reported(Race, &[&["awaits", "reads"]], &["the stream's earlier kernels"], |seed| {
        simulate(seed, 1, Grid::new(1, 2), &|gpu| unsafe {
            gpu.data.local_slice().read(0); // reads
            await_earlier_kernels(&gpu.comm); // awaits
            Ok(())
        })
    });
    Ok(())
}

fn neighbouring_narrow_elements_do_not_race(_: Target) -> Outcome {
    let run = |seed, overlap: u32| {
        simulate(seed, 4, Grid::new(2, 8), &|gpu @ Gpu { comm, data, rank, .. }| unsafe {
            let own = (Block::this().thread_rank() * 2 + Block::this().index()) * 4 + rank;
            let (bytes, halves) = (data.cast::<u8>().peer_slice(&comm, 0), data.cast::<u16>().peer_slice(&comm, 0));
            let mut barrier = barrier(gpu);
            barrier.meet()?;
            bytes.write(own, bytes.read(own) + 1); // bytes
            halves.write(32 - overlap + own, 1); // halves
            data.cast::<f16>()
                .peer_slice(&comm, 0)
                .atomic(100 + own)
                .order(Order::Relaxed)
                .scope(Scope::Block)
                .store(f16::ONE);
            barrier.sync()
        })
    };
    assert_clean(|seed| run(seed, 0).inspect(|data| assert_eq!(data[0][15..17], [0x0101_0101, 0x0001_0001])));
    assert_reported(Race, &[&["bytes", "halves"]], &[], |seed| run(seed, 1));
    Ok(())
}

fn the_check_can_be_turned_off(_: Target) -> Outcome {
    let body: Body<'_> = &|gpu| unsafe {
        gpu.data.local_slice().write(0, 7);
        Ok(())
    };
    let run = |options| {
        with_hosts(options, 1, |_, host| host.launch(None, Grid::new(2, 1), &body).and_then(|()| host.data.read()))
    };
    assert_error(run(Options::new()), &["a race"]);
    assert_eq!(run(Options::new().check_races(false))?[0][0], 7);
    Ok(())
}
