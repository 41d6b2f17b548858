//! What the benchmarks over batches of tokens share. Each runs in one process, and times a replayed graph.

use std::sync::OnceLock;

use anyhow::ensure;
use symfuse::{Launcher, Result, World};
use symfuse_harness::timing::{Blocking, summarise, wall_clock};

use super::machine;

const SAMPLES: usize = 5;
const REPLAYS: u32 = 4;
/// A graph has as many calls as move about this much over all ranks, within limits.
const GRAPH_BYTES: usize = 128 << 20;
/// The simulator takes seconds for more.
const SIMULATED_TOKENS: u32 = 4;

pub fn refuse_launcher(subcommand: &str) -> anyhow::Result<()> {
    ensure!(
        Launcher::detect()?.is_none_or(|launcher| launcher.size == 1),
        "{subcommand} runs in one process; start it without a launcher, and with -g"
    );
    Ok(())
}

/// Those that are `given`, or else powers of two.
pub fn token_counts(given: &[u32], most_on_gpu: u32, world: &World) -> Vec<u32> {
    let most = if machine::sharing(world).is_some() { most_on_gpu } else { SIMULATED_TOKENS };
    if given.is_empty() { (0..=most.ilog2()).map(|power| 1 << power).collect() } else { given.to_vec() }
}

/// A flag's largest value, for a [`Footprint`](machine::Footprint). The default numbers of tokens count as 1.
pub fn largest(values: &[u32]) -> u128 {
    values.iter().copied().max().unwrap_or(1).into()
}

/// The median microseconds per call on the slowest rank. A call moves about `bytes` over all ranks.
///
/// # Safety
///
/// `call` makes the same checked calls on all ranks, with nothing but what its rank owns.
pub unsafe fn time_in_graph<R: Send>(
    world: &World,
    ranks: &mut [R],
    bytes: usize,
    call: impl Fn(&mut R) -> Result<()> + Sync,
) -> Result<f64> {
    let on_gpu = machine::sharing(world).is_some();
    let calls = (GRAPH_BYTES / bytes.max(1)).clamp(2, 100) as u32;
    let (calls, replays, samples) = if on_gpu { (calls, REPLAYS, SAMPLES) } else { (1, 1, 1) };
    let starts = vec![OnceLock::new(); samples];
    let times = world.each_with(ranks, |comm, rank| {
        // The first call loads kernels, and has NCCL connect.
        call(rank)?;
        let mut graph = comm.capture(|| (0..calls).try_for_each(|_| call(rank)))?;
        // SAFETY: what the rank owns outlives the graph, which all ranks replay alike.
        let mut replay = |_| unsafe { graph.launch() };
        (0..on_gpu.into()).try_for_each(&mut replay)?;
        let sample = |start| Ok(wall_clock(comm, start, Blocking::Never, replays, &mut replay)?[0].as_secs_f64());
        let seconds = starts.iter().map(sample).collect::<Result<Vec<_>>>();
        comm.host_barrier().and(seconds)
    })?;
    Ok(summarise(&times).median * 1e6 / f64::from(calls * replays))
}
