//! `symfuse bench all-reduce-rmsnorm`.

mod args;
mod measure;
mod rivals;

use std::{fs, io};

use anyhow::{Context, Result, ensure};
pub use args::Args;
use args::DataType;
use measure::{Bench, Steps, Summed};
use serde_json::json;
use symfuse::{Backend, Launcher, Options, World, bf16, f16};

use super::args::{Algo, name};
use super::machine::open_world;
use super::{json::free_path, progress_bar, table};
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
    ensure!(args.algo != Algo::Multimem, "--algo multimem has no fused RMSNorm; choose another");
    let json_path = args.json.as_deref().map(free_path).transpose()?;
    let world = open_world([ranks, gpus], args.backend, args.vs.is_some(), &args.appetite(), options)?;
    let rows = match args.data_type {
        DataType::Half => sweep::<f16>(&world, args),
        DataType::Bfloat16 => sweep::<bf16>(&world, args),
    }?;
    if args.as_rival {
        return Ok(());
    }
    summarise(&rows, "unfused", |row| Some(row.unfused))?;
    summarise(&rows, "nccl", |row| row.nccl)?;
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
    describe(world, args)?;
    let nccl = args.vs.and(sharing).map(|sharing| rivals::best_times(&shapes, sharing)).transpose()?;
    let titles = ["hidden", "fused", "#wrong", "norm", "unfused", "ratio", "nccl", "ratio"];
    let titles = titles[..if nccl.is_some() { 8 } else { 6 }].iter().map(|title| format!("{title:>10}"));
    table::comment("")?;
    table::comment(format_args!("tokens{}", titles.collect::<String>()))?;

    let progress = progress_bar(shapes.len() as u64)?;
    let measure = |(index, &shape): (usize, &Shape)| {
        progress.set_message(format!("{} tokens of {}", shape.tokens, shape.hidden));
        let mut time = |steps| bench.time(steps, shape);
        let (fused, norm_alone) = (time(Steps::Fused)?, time(Steps::NormAlone)?);
        let unfused = time(Steps::Pair(Summed::Apart))?.min(time(Steps::Pair(Summed::InPlace))?);
        let nccl = nccl.as_ref().map(|times| times[index]);
        let row = Row { shape, fused, norm_alone, unfused, nccl, wrong: bench.check(shape)? };
        progress.suspend(|| print(&row))?;
        progress.inc(1);
        Ok(row)
    };
    shapes.iter().enumerate().map(measure).collect()
}

fn describe(world: &World, args: &Args) -> Result<()> {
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
    Ok(())
}

fn print(
    &Row { shape: Shape { tokens, hidden, .. }, fused, norm_alone, unfused, nccl, wrong }: &Row,
) -> io::Result<()> {
    let rivals = [Some(unfused), nccl].into_iter().flatten().map(|time| format!(" {time:9.2} {:9.2}", time / fused));
    let rivals: String = rivals.collect();
    table::print(format_args!("{tokens:8} {hidden:9} {fused:9.2} {wrong:9} {norm_alone:9.2}{rivals}"))
}

/// Prints nothing if the rival did not run.
fn summarise(rows: &[Row], rival: &str, time: fn(&Row) -> Option<f64>) -> io::Result<()> {
    let ratios = rows.iter().map(|row| Some(time(row)? / row.fused)).collect::<Option<Vec<_>>>();
    let Some(ratios) = ratios else { return Ok(()) };
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let worst = ratios.into_iter().fold(f64::INFINITY, f64::min);
    table::comment(format_args!("Over {rival}: geometric mean {mean:.3}, worst {worst:.3}"))
}
