//! The JSON output, in the shape of nccl-tests'. It leaves out the environment, which may hold secrets.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use symfuse::{Backend, World};

use super::args::name;
use super::{Args, Results, Row};

/// Like nccl-tests, never overwrites earlier results.
pub fn free_path(wanted: &Path) -> Result<PathBuf> {
    super::check_output("-J", wanted)?;
    let numbered = (1u32..).map(|number| wanted.with_added_extension(number.to_string()));
    let is_free = |path: &PathBuf| !fs::metadata(path).is_ok_and(|file| file.len() > 0);
    std::iter::once(wanted.to_owned()).chain(numbered).find(is_free).context("-J: no free file name")
}

pub fn write(path: &Path, args: &Args, world: &World, results: &Results) -> Result<()> {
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
    let failed = results.failed_checks();
    let document = json!({
        "version": 3,
        "symfuse_version": env!("CARGO_PKG_VERSION"),
        "args": std::env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect::<Vec<_>>(),
        "nccl_version": nccl,
        "config": {
            "backend": if nccl.is_some() { "gpu" } else { "cpu" },
            "operation": name(&results.operation),
            "algorithm": name(&args.algo),
            "ranks": args.ranks(),
            "minimum_bytes": args.min_bytes,
            "maximum_bytes": args.max_bytes,
            "warmup_iters": args.warm_ups,
            "iterations": args.iterations,
            "validation": args.checks,
            "graph": args.graph_replays,
            "devices": devices.collect::<Vec<_>>(),
        },
        "results": results.rows.iter().map(|row| result(results, row)).collect::<Vec<_>>(),
        "out_of_bounds": { "count": failed, "okay": failed == 0 },
        "average_bus_bandwidth": { "bandwidth": results.mean_bus_bandwidth() },
        "copy_bandwidth": results.copy_rate,
    });
    fs::write(path, format!("{document:#}\n")).with_context(|| format!("-J: cannot write {}", path.display()))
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
        placement
    });
    json!({
        "size": row.bytes,
        "count": row.count,
        "type": name(&row.data_type),
        "redop": name(&row.op),
        "root": results.root,
        "algorithm": algorithm,
        "blocks": blocks,
        "threads": threads,
        "out_of_place": placements.next(),
        "in_place": placements.next(),
    })
}
