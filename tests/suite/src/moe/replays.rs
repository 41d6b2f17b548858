//! One graph of a layer is replayed with other routes each time. Its own kernels load those, and check every byte.

use std::thread;
use std::time::Duration;

use symfuse::moe::{Layout, Moe, MoeOptions, Shape};
use symfuse::{Grid, LocalBuffer, Requirements, Result};
use symfuse_support::moe::Pattern;
use symfuse_test_kernels::toolbox::replays::{compare_image, load_image};

use super::case::{Case, Way};
use super::layer::Layer;
use super::memory::Memory;
use super::rows::with_each_layout;
use crate::common::harness::{BOTH, Outcome, Suite, TOOLBOX_PTX, Target, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, routes_change_and_a_rank_is_late);
}

/// The patterns that the replays take in turn.
const PATTERNS: [Pattern; 7] = {
    use Pattern::*;
    [Uniform, Skewed, OneExpert, Uniform, Empty, Skewed, Uniform]
};

/// One region of the memory, before and after each pattern's layer.
struct Images {
    before: LocalBuffer<u64>,
    after: LocalBuffer<u64>,
    /// How many replays there have been, and how many wrong words.
    tally: LocalBuffer<u32>,
}

/// The layers differ only in what their buffers hold, so any one stands for all.
fn plan<'a>(memory: &mut Memory<'_>, moe: &'a Moe, tokens: &[usize], way: Way) -> Result<(Layer<'a>, Vec<Images>)> {
    let (mut words, mut last): ([[Vec<u64>; 2]; 2], _) = Default::default();
    let mut record = |memory: &Memory<'_>, time: usize| {
        (0..2).for_each(|region| {
            words[region][time].extend(bytemuck::pod_collect_to_vec::<u8, u64>(&memory.model[region]))
        });
    };
    for (seed, pattern) in (1..).zip(PATTERNS) {
        memory.clear();
        let layer = Layer::plan(memory, moe, Case::new(moe.shape(), tokens, pattern, way, seed));
        record(memory, 0);
        layer.expect_round_trip(memory);
        record(memory, 1);
        last = Some(layer);
    }
    let upload = |words: &[u64]| {
        let mut buffer = memory.comm.alloc_local(words.len())?;
        buffer.write(words).map(|()| buffer)
    };
    let images = words.iter().map(|[before, after]| {
        Ok(Images { before: upload(before)?, after: upload(after)?, tally: memory.comm.alloc_local(2)? })
    });
    Ok((Option::unwrap(last), images.collect::<Result<_>>()?))
}

fn routes_change_and_a_rank_is_late(target: Target) -> Outcome {
    let (replays, batch, threads) = if target == Target::Cpu { (35, 5, 32) } else { (10_000, 200, 512) };
    let tokens = &[4, 3, 0, 4, 1];
    let shape = Shape { max_tokens: 4, hidden: 264, experts: 11, top_k: 3 };
    with_each_layout(target, tokens.len(), |comm, memory, layout| {
        let (moe, dev_comm) =
            (Moe::new(comm, &MoeOptions::new(shape, layout))?, comm.device_communicator(Requirements::new(0))?);
        let (load, compare, grid) =
            (comm.load(load_image, TOOLBOX_PTX)?, comm.load(compare_image, TOOLBOX_PTX)?, Grid::new(1, threads));
        for way in [if layout == Layout::ByRank { Way::Windows } else { Way::Plain }, Way::Split] {
            let (layer, mut images) = plan(memory, &moe, tokens, way)?;
            let regions = Vec::from_iter(memory.words().into_iter().zip(&mut images).map(|(live, images)| {
                let tally = images.tally.as_slice_mut();
                [images.before.as_slice(), images.after.as_slice()].map(|table| (live, table, tally))
            }));
            // SAFETY: each table is whole images of its region, which peers touch only during the layer's calls.
            let launch_all = |function: &symfuse::Function<_>, time: usize| unsafe {
                regions.iter().try_for_each(|region| function.launch(&dev_comm, grid, region[time]))
            };
            let mut graph = comm.capture(|| {
                launch_all(&load, 0).and_then(|()| layer.round_trip()).and_then(|()| launch_all(&compare, 1))
            })?;

            for round in 0..replays / batch {
                // The kernel that loads an image makes a rank late too, but not for so long that its peers look for it.
                thread::sleep(Duration::from_millis(if round % (2 * comm.size()) == comm.rank() { 10 } else { 0 }));
                // SAFETY: all that it uses is alive, and all ranks replay.
                (0..batch).try_for_each(|_| unsafe { graph.launch() })?;
                comm.synchronize()?;
            }
            for images in &images {
                assert_eq!(images.tally.read()?, [replays, 0], "the replays and wrong words of {}", layer.describe());
            }
            // With no layer before it, the comparison must find the last replay's bytes.
            launch_all(&compare, 1)?;
            assert!(images[1].tally.read()?[1] > 0);
            comm.host_barrier()?;
        }
        Ok(())
    })
}
