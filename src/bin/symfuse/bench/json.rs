//! The JSON output, in the shape of nccl-tests'. It leaves out the environment, which may hold secrets.

use anyhow::Result;
use serde_json::{Value, json};
use symfuse::{Backend, World};

use super::Args;
use super::results::{Results, Row};
use super::values::{Name, name};

/// What is known before the first row.
pub fn preamble(operation: Name, args: &Args, world: &World) -> Result<Value> {
    let nccl = match world.ranks()[0].properties().backend {
        Backend::Gpu { nccl, .. } => Some(nccl.code()),
        _ => None,
    };
    let gpus = if nccl.is_some() { symfuse::gpus()? } else { Vec::new() };
    let devices = world.ranks().iter().map(|comm| match comm.properties().backend {
        Backend::Gpu { device, .. } => {
            json!({ "rank": comm.rank(), "device": device, "device_info": gpus[device].name })
        }
        _ => json!({ "rank": comm.rank(), "device_info": "CPU simulation" }),
    });
    Ok(json!({
        "version": 3,
        "symfuse_version": env!("CARGO_PKG_VERSION"),
        "args": std::env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect::<Vec<_>>(),
        "nccl_version": nccl,
        "config": {
            "backend": if nccl.is_some() { "gpu" } else { "cpu" },
            "operation": name(&operation),
            "algorithm": name(&args.algo),
            "ranks": args.ranks(),
            "minimum_bytes": args.min_bytes,
            "maximum_bytes": args.max_bytes,
            "warmup_iters": args.warm_ups,
            "iterations": args.iterations,
            "aggregated_iterations": args.calls_per_iteration,
            "run_cycles": args.cycles,
            "blocking": args.blocking as u8,
            "average": args.average as u8,
            "local_register": if args.is_staged() { 0 } else { 2 },
            "validation": args.checks,
            "graph": args.graph_replays,
            "devices": devices.collect::<Vec<_>>(),
        },
    }))
}

pub fn document(results: &Results) -> Value {
    let mut document = results.preamble.clone();
    document["results"] = results.rows.iter().map(|row| result(results, row)).collect();
    document["average_bus_bandwidth"] = json!({ "bandwidth": results.mean_bus_bandwidth() });
    document["copy_bandwidth"] = results.copy_rate.into();
    if let Some([buffers, scratch]) = results.memory {
        document["memory"] = json!({ "buffers": buffers, "scratch": scratch });
    }
    document
}

fn result(results: &Results, row: &Row) -> Value {
    let (algorithm, blocks, threads) = row.what_ran();
    let mut placements = row.placements.iter().map(|timing| {
        let (algorithm, bus) = results.bandwidths(row, timing);
        let mut placement =
            json!({ "time": timing.micros, "alg_bw": algorithm, "bus_bw": bus, "nwrong": timing.wrong });
        if let Some(nccl) = timing.nccl_micros {
            placement["nccl_time"] = nccl.into();
        }
        if results.args.shows_cpu_time {
            placement["cpu_time"] = timing.cpu_micros.into();
        }
        placement
    });
    let mut result = json!({
        "size": row.bytes,
        "count": row.count,
        "type": name(&row.data_type),
        "redop": name(&row.op),
        "root": row.root,
        "algorithm": algorithm,
        "blocks": blocks,
        "threads": threads,
        "out_of_place": placements.next(),
        "in_place": placements.next(),
    });
    if let Some(timestamp) = &row.timestamp {
        result["timestamp"] = timestamp.as_str().into();
    }
    result
}
