//! Timing and checking one shape.

use anyhow::{Context, Result};
use fastrand::Rng;
use serde_json::{Value, json};
use symfuse::World;
use symfuse::moe::{Moe, Shape};
use symfuse_harness::round_trip::{Batch, Float, RoundTrip, Traffic};
use symfuse_support::moe::Routing;

use super::args::Args;
use super::rank::{Rank, Steps};
use crate::bench::batches::time_in_graph;

/// The shape's row. It gets a [`Moe`] of its own, whose grid follows from the number of tokens.
pub fn measure<T: Float>(world: &World, args: &Args, shape: Shape) -> Result<Value> {
    let (Shape { max_tokens: tokens, hidden, experts, top_k }, size) = (shape, world.ranks().len());
    let moes = world.each(|comm| Moe::new(comm, &args.options(shape))).with_context(|| {
        format!("cannot set up for --tokens {tokens} and --hidden {hidden}, with the grid of -V and --block-threads")
    })?;
    // A shape has the same routes in every run, whatever comes before it.
    let mut rng = Rng::with_seed(0);
    let routing = Routing::random(args.routing, experts, top_k, &vec![tokens; size], &mut rng);
    let trip = RoundTrip { routing, tokens, hidden, is_by_expert: args.is_by_expert(), is_fp8: args.fp8 };
    // The check has other values, so that what the timed calls leave in an inbox cannot pass it.
    let [timed, checked] = [(); 2].map(|()| Batch::<T>::random(&trip, &mut rng));
    let ranks = world.each_with(moes, |comm, moe| {
        let mut rank = Rank::new(comm, moe, &trip, args.has_windows())?;
        rank.write_tokens(&timed, comm.rank() as usize)?;
        // A quick rank's first kernel must not wait for a rank that is still copying.
        comm.host_barrier().map(|()| rank)
    });
    let mut ranks =
        ranks.with_context(|| format!("cannot set up the buffers of --tokens {tokens} and --hidden {hidden}"))?;

    let Traffic { all, remote } = trip.traffic(size_of::<T>());
    // SAFETY: a rank owns its `Moe` and its buffers, and all take the same steps.
    let mut time = |steps| unsafe { time_in_graph(world, &mut ranks, all, |rank| rank.call(steps)) };
    let (both, dispatch, combine) = (time(Steps::Both)?, time(Steps::Dispatch)?, time(Steps::Combine)?);
    let wrong: usize = world.each_with(&mut ranks, |comm, rank| rank.check(comm, &checked))?.into_iter().sum();
    let bandwidth = |bytes: usize| bytes as f64 / size as f64 / both / 1e3;
    Ok(json!({
        "tokens": tokens, "hidden": hidden, "experts": experts, "top_k": top_k,
        "time": both, "dispatch_time": dispatch, "combine_time": combine, "nwrong": wrong,
        "size": all / size, "alg_bw": bandwidth(all), "bus_bw": bandwidth(remote),
    }))
}
