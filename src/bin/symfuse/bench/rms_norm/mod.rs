//! `symfuse bench all-reduce-rmsnorm`.

mod args;
mod measure;
mod results;
mod rivals;

use anyhow::{Context, Result, ensure};
pub use args::Args;
use args::DataType;
use measure::{Bench, Steps, Summed};
use results::{Results, Row};
use symfuse::{Backend, Launcher, Options, World, bf16, f16};

use super::files::Files;
use super::journal::{self, Journal};
use super::machine::open_world;
use super::table;
use super::values::{Algo, name};
use crate::console::comment;
use crate::norm::{Half, Shape};

pub fn run(args: &Args, options: Options) -> Result<()> {
    let (ranks, gpus) = (args.ranks(), args.gpus);
    ensure!(ranks >= gpus, "--ranks {ranks} leaves some of the {gpus} GPUs of -g idle; lower -g");
    ensure!(
        Launcher::detect()?.is_none_or(|launcher| launcher.size == 1),
        "all-reduce-rmsnorm runs in one process; start it without a launcher, and with -g"
    );
    ensure!(args.algo != Algo::Multimem, "--algo multimem has no fused RMSNorm; choose another");
    let files = Files::new(args.json.clone(), None)?;
    let options = args.deadline.apply(options);
    let world = open_world([ranks, gpus], args.backend, args.vs.is_some(), &args.appetite(), &options)?;
    match args.data_type {
        DataType::Half => run_with::<f16>(&world, args, files),
        DataType::Bfloat16 => run_with::<bf16>(&world, args, files),
    }
}

fn run_with<T: Half>(world: &World, args: &Args, files: Files) -> Result<()> {
    let sharing = match world.ranks()[0].properties().backend {
        Backend::Gpu { ranks_on_device, .. } => Some(ranks_on_device),
        _ => None,
    };
    let shapes = args.shapes(sharing.is_some());
    if args.as_rival {
        return rivals::serve::<T>(world, &shapes);
    }
    let mut bench = Bench::<T>::new(world, &shapes, args.algo.algorithm(), false)
        .context("cannot set up, with buffers for the most --tokens and the largest --hidden")?;
    describe(world, args)?;
    let nccl = args.vs.and(sharing).map(|sharing| rivals::best_times(&shapes, sharing)).transpose()?;
    let titles = ["hidden", "fused", "#wrong", "norm", "unfused", "ratio", "nccl", "ratio"];
    let titles = titles[..if nccl.is_some() { 8 } else { 6 }].iter().map(|title| format!("{title:>10}"));
    comment("");
    comment(format_args!("tokens{}", titles.collect::<String>()));
    journal::keep(Results::new(args), files, Some(shapes.len() as u64), |journal| {
        sweep(&mut bench, &shapes, nccl.as_deref(), journal)
    })
}

fn sweep<T: Half>(
    bench: &mut Bench<'_, T>,
    shapes: &[Shape],
    nccl: Option<&[f64]>,
    journal: &Journal<Results>,
) -> Result<()> {
    for (index, &shape) in shapes.iter().enumerate() {
        journal.progress.set_message(format!("{} tokens of {}", shape.tokens, shape.hidden));
        let mut time = |steps| bench.time(steps, shape);
        let (fused, norm_alone) = (time(Steps::Fused)?, time(Steps::NormAlone)?);
        let unfused = time(Steps::Pair(Summed::Apart))?.min(time(Steps::Pair(Summed::InPlace))?);
        let nccl = nccl.map(|times| times[index]);
        journal.add(Row { shape, fused, norm_alone, unfused, nccl, wrong: bench.check(shape)? })?;
    }
    Ok(())
}

fn describe(world: &World, args: &Args) -> Result<()> {
    let output = args.fp8.as_ref().map_or_else(String::new, |scale| format!(" to fp8 with a {} scale", name(scale)));
    let (version, data_type, algorithm) = (env!("CARGO_PKG_VERSION"), name(&args.data_type), name(&args.algo));
    comment(format_args!("symfuse {version} all-reduce-rmsnorm, {data_type}{output}, algorithm {algorithm}"));
    table::describe_devices(world)?;
    comment(
        "Times are us per call in a graph. norm is the add-and-norm kernel alone; unfused is our all-reduce and then that",
    );
    if args.vs.is_some() {
        comment("nccl is ncclAllReduce at its best setting and then that kernel");
    }
    Ok(())
}
