//! `symfuse bench all-reduce-rmsnorm`.

mod args;
mod measure;
mod rivals;

use std::fs;

use anyhow::{Context, Result, ensure};
pub use args::Args;
use args::DataType;
use measure::{Bench, Steps, Summed};
use serde_json::json;
use symfuse::{Backend, Launcher, Options, World, bf16, f16};

use super::args::name;
use super::{json::free_path, open_world, table};
use crate::norm::{Half, Shape};

/// The times are microseconds.
struct Row {
    shape: Shape,
    fused: f64,
    norm_alone: f64,
    unfused: f64,
    nccl: Option<f64>,
    wrong: usize,
}

pub fn run(args: &Args, options: &Options) -> Result<()> {
    let (ranks, gpus) = (args.ranks(), args.gpus);
    ensure!(ranks >= gpus, "--ranks {ranks} leaves some of the {gpus} GPUs of -g idle; lower -g");
    ensure!(
        Launcher::detect()?.is_none_or(|launcher| launcher.size == 1),
        "all-reduce-rmsnorm runs in one process; start it without a launcher, and with -g"
    );
    let json_path = args.json.as_deref().map(free_path).transpose()?;
    let world = open_world([ranks, gpus], args.backend, args.vs.is_some(), options)?;
    let rows = match args.data_type {
        DataType::Half => sweep::<f16>(&world, args),
        DataType::Bfloat16 => sweep::<bf16>(&world, args),
    }?;
    if args.as_rival {
        return Ok(());
    }
    print(&world, args, &rows)?;
    if let Some(path) = json_path {
        let results = rows.iter().map(|&Row { shape, fused, norm_alone, unfused, nccl, wrong }| {
            json!({
                "tokens": shape.tokens, "hidden": shape.hidden, "time": fused, "norm_time": norm_alone,
                "unfused_time": unfused, "nccl_time": nccl, "nwrong": wrong,
            })
        });
        let (data_type, fp8) = (name(&args.data_type), args.fp8.as_ref().map(name));
        let document = json!({ "ranks": ranks, "type": data_type, "fp8": fp8, "results": results.collect::<Vec<_>>() });
        fs::write(&path, format!("{document:#}\n")).with_context(|| format!("-J: cannot write {}", path.display()))?;
        table::comment(format_args!("Results written to {}", path.display()))?;
    }
    let failed = rows.iter().filter(|row| row.wrong > 0).count();
    ensure!(failed == 0, "{failed} of the checks found wrong elements");
    Ok(())
}

fn sweep<T: Half>(world: &World, args: &Args) -> Result<Vec<Row>> {
    let sharing = match world.ranks()[0].properties().backend {
        Backend::Gpu { ranks_on_device, .. } => Some(ranks_on_device),
        _ => None,
    };
    let shapes = args.shapes(sharing.is_some());
    if args.as_rival {
        return rivals::serve::<T>(world, &shapes).map(|()| Vec::new());
    }
    let mut bench = Bench::<T>::new(world, &shapes, args.algo.algorithm(), false)
        .context("cannot set up, with buffers for the most --tokens and the largest --hidden")?;
    let measure = |&shape: &Shape| {
        let mut time = |steps| bench.time(steps, shape);
        let (fused, norm_alone) = (time(Steps::Fused)?, time(Steps::NormAlone)?);
        let unfused = time(Steps::Pair(Summed::Apart))?.min(time(Steps::Pair(Summed::InPlace))?);
        Ok(Row { shape, fused, norm_alone, unfused, nccl: None, wrong: bench.check(shape)? })
    };
    let mut rows = shapes.iter().map(measure).collect::<Result<Vec<_>>>()?;
    if let Some(sharing) = args.vs.and(sharing) {
        rows.iter_mut().zip(rivals::best_times(&shapes, sharing)?).for_each(|(row, best)| row.nccl = Some(best));
    }
    Ok(rows)
}

fn print(world: &World, args: &Args, rows: &[Row]) -> Result<()> {
    let output = args.fp8.as_ref().map_or_else(String::new, |scale| format!(" to fp8 with a {} scale", name(scale)));
    let (version, data_type, algorithm) = (env!("CARGO_PKG_VERSION"), name(&args.data_type), name(&args.algo));
    table::comment(format_args!("symfuse {version} all-reduce-rmsnorm, {data_type}{output}, algorithm {algorithm}"))?;
    table::describe_devices(world)?;
    table::comment(
        "Times are us per call in a graph. norm is the add-and-norm kernel alone; unfused is our all-reduce and then that",
    )?;
    if args.vs.is_some() {
        table::comment("nccl is ncclAllReduce at its best setting and then that kernel")?;
    }
    table::comment("")?;
    let titles = ["hidden", "fused", "#wrong", "norm", "unfused", "ratio", "nccl", "ratio"];
    let titles = titles[..if args.vs.is_some() { 8 } else { 6 }].iter().map(|title| format!("{title:>10}"));
    table::comment(format_args!("tokens{}", titles.collect::<String>()))?;
    for &Row { shape: Shape { tokens, hidden, .. }, fused, norm_alone, unfused, nccl, wrong } in rows {
        let rivals =
            [Some(unfused), nccl].into_iter().flatten().map(|time| format!(" {time:9.2} {:9.2}", time / fused));
        let rivals: String = rivals.collect();
        table::print(format_args!("{tokens:8} {hidden:9} {fused:9.2} {wrong:9} {norm_alone:9.2}{rivals}"))?;
    }
    let summarise = |rival: &str, time: fn(&Row) -> Option<f64>| {
        let ratios = rows.iter().map(|row| Some(time(row)? / row.fused)).collect::<Option<Vec<_>>>();
        let Some(ratios) = ratios else { return Ok(()) };
        let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let worst = ratios.into_iter().fold(f64::INFINITY, f64::min);
        table::comment(format_args!("Over {rival}: geometric mean {mean:.3}, worst {worst:.3}"))
    };
    summarise("unfused", |row| Some(row.unfused))?;
    Ok(summarise("nccl", |row| row.nccl)?)
}
