//! Accesses outside their buffers.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the mistakes are the point")]

use symfuse::Grid;
use symfuse::ReportKind::OutOfBounds;
use symfuse::kernels::*;

use super::{Body, Gpu, LEN, assert_reported, seeded, simulate, with_hosts};
use crate::common::harness::{CPU, Outcome, Suite, Target, tests};

pub fn register(suite: &mut Suite) {
    tests!(
        suite,
        CPU,
        a_write_past_a_window,
        an_unused_pointer_may_be_anywhere,
        shared_memory_that_was_not_asked_for,
        another_ranks_plain_buffer
    );
}

fn a_write_past_a_window(_: Target) -> Outcome {
    // `None` is the start of the next window.
    for (index, way) in [Some(LEN.into()), Some(100_000), Some(1 << 31), None]
        .into_iter()
        .flat_map(|at| [0, 1, 2, 3].map(|way| (at, way)))
    {
        let element = index.map_or_else(String::new, |index: u64| format!("element {index} "));
        assert_reported(
            OutOfBounds,
            &[&["writes"]],
            &[&element, "of `data` on rank", "of 4096 `u32`", "simulator/mod.rs"],
            |seed| {
                simulate(seed, 2, Grid::new(1, 4), &|Gpu { comm, data, flags, rank }| unsafe {
                    let (block, index) =
                        (Block::this(), index.unwrap_or((flags.local() as u64 - data.local() as u64) / 4));
                    match way {
                        0 => data.peer_slice(&comm, 1 - rank).write(index, 7),    // writes
                        1 => lsa_copy(block, &7, data.add(index).over(&comm), 1), // writes
                        2 => fill(block, data.add(index).peer(&comm, 1 - rank), 7, 1), // writes
                        _ => Atomic::new(data.add(index).local()).store(7),       // writes
                    }
                    Ok(())
                })
            },
        );
    }
    Ok(())
}

fn an_unused_pointer_may_be_anywhere(_: Target) -> Outcome {
    simulate(0, 1, Grid::new(1, 1), &|Gpu { data, flags, .. }| unsafe {
        let flag = Atomic::new(flags.local());
        std::hint::black_box(data.add((flags.local() as u64 - data.local() as u64) / 4).local());
        flag.store(7);
        Ok(())
    })?;
    Ok(())
}

fn shared_memory_that_was_not_asked_for(_: Target) -> Outcome {
    for (bytes, way) in [0, 60].into_iter().flat_map(|bytes| [0, 1, 2].map(|way| (bytes, way))) {
        let words = [&*format!("shared memory, which has {bytes} bytes"), "`Grid::shared_bytes`"];
        assert_reported(OutOfBounds, &[&["uses"]], &words, |seed| {
            simulate(seed, 1, Grid::new(2, 16).shared_bytes(bytes), &|_| unsafe {
                let (block, own) = (Block::this(), Block::this().thread_rank());
                match way {
                    0 => block.shared_memory().take::<u32>(16).write(own, own), // uses
                    1 => fill(block, block.shared::<u32>(), 7, 16),             // uses
                    _ => block.shared::<u32>().add(own as usize).write(own),    // uses
                }
                Ok(())
            })
        });
    }
    Ok(())
}

fn another_ranks_plain_buffer(_: Target) -> Outcome {
    assert_reported(OutOfBounds, &[&["reads"]], &["a plain buffer of 3 `f32`", "only its own rank's"], |seed| {
        let of_first = std::sync::OnceLock::new();
        let body: Body<'_> = &|_| unsafe {
            of_first.get().map(|slice: &Slice<f32>| slice.read(0)); // reads
            Ok(())
        };
        with_hosts(seeded(seed), 2, |comm, host| {
            let own = comm.alloc_local(3)?;
            (comm.rank() == 0).then(|| of_first.set(own.as_slice()));
            comm.host_barrier()?;
            host.launch(None, Grid::new(1, 1), &body).and_then(|()| comm.host_barrier())
        })
    });
    Ok(())
}
