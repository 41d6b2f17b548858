//! `symfuse bench all-reduce-rmsnorm`.

mod measure;
mod rivals;

use anyhow::{Context, Result, ensure};
use measure::{Bench, Steps};
use serde_json::json;
use symfuse::{Algorithm, Options, World, bf16, f16};
use symfuse_harness::{Table, geometric_mean, least};
use symfuse_support::norm::{Fp8, Half, Shape};

use super::batches::{largest, refuse_launcher, token_counts};
use super::files::Files;
use super::machine::{self, Common, Footprint};
use super::values::{Named, count, one_of};
use super::{VERSION, journal};
use crate::console::comment;

const SCALES: &[Named<Fp8>] = &[("static", Fp8::Static), ("per-token", Fp8::PerToken)];

#[derive(clap::Args)]
pub struct Args {
    /// The numbers of tokens [default: powers of two up to 4096, or up to 4 on the CPU]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = count(u32::MAX))]
    tokens: Vec<u32>,

    /// The hidden sizes
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "4096,8192", value_parser = count(32768))]
    hidden: Vec<u32>,

    /// The element type
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "bfloat16", value_parser = ["half", "bfloat16"])]
    data_type: String,

    /// Quantise the output, with this kind of scale
    #[arg(long, value_name = "SCALE", value_parser = one_of(SCALES))]
    fp8: Option<Named<Fp8>>,

    #[command(flatten)]
    common: Common,

    /// Time only NCCL, at this one of its settings, when told to on standard input
    #[arg(long, hide = true)]
    job: Option<usize>,
}

pub fn run(args: &Args, options: Options) -> Result<()> {
    refuse_launcher("all-reduce-rmsnorm")?;
    ensure!(args.common.algo.1 != Algorithm::Multimem, "--algo multimem has no fused RMSNorm; choose another");
    let files = Files::new(args.common.json.file.clone(), None)?;
    let (bytes, flags) = (2 * largest(&args.tokens) * largest(&args.hidden), "--tokens, --hidden or --ranks");
    let footprint = Footprint { flags, buffers: 6 * bytes, copies: 4 * bytes, per_process: 0 };
    let world = args.common.open(None, footprint, options)?;
    if args.data_type == "half" { sweep::<f16>(args, &world, files) } else { sweep::<bf16>(args, &world, files) }
}

fn sweep<T: Half>(args: &Args, world: &World, files: Files) -> Result<()> {
    let (type_name, (algo, algorithm)) = (&args.data_type, args.common.algo);
    let (shapes, sharing) = (shapes(args, world), machine::sharing(world).unwrap_or(1));
    if let Some(job) = args.job {
        return rivals::serve(Bench::<T>::new(world, &shapes, Algorithm::Lsa, true)?, &shapes, sharing, job);
    }
    let mut bench = Bench::<T>::new(world, &shapes, algorithm, false)
        .context("cannot set up, with buffers for the most --tokens and the largest --hidden")?;

    let output = args.fp8.map_or_else(String::new, |(scale, _)| format!(" to fp8 with a {scale} scale"));
    comment(format_args!("symfuse {VERSION} all-reduce-rmsnorm, {type_name}{output}, algorithm {algo}"));
    machine::describe(world)?;
    comment(
        "Times are us per call in a graph. norm is the add-and-norm kernel alone; unfused is our all-reduce and then that",
    );
    let nccl = args.common.vs.as_ref().map(|_| rivals::best_times(&shapes, sharing)).transpose()?;
    let table = table(nccl.is_some());
    comment(format_args!("\n{}", table.head()[0]));
    let document = json!({ "ranks": args.common.ranks(), "type": type_name, "fp8": args.fp8.map(|(scale, _)| scale) });
    journal::keep(files, Some(shapes.len() as u64), &mut |journal| {
        journal.report().document = document.clone();
        let mut ratios = [("unfused", Vec::new()), ("nccl", Vec::new())];
        for (index, &shape @ Shape { tokens, hidden, .. }) in shapes.iter().enumerate() {
            journal.progress(0, &format!("{tokens} tokens of {hidden}"));
            let mut time = |steps| bench.time(steps, shape);
            let (fused, norm) = (time(Steps::Fused)?, time(Steps::NormAlone)?);
            let unfused = time(Steps::Apart)?.min(time(Steps::InPlace)?);
            let (nccl, wrong) = (nccl.as_ref().map(|times| times[index]), bench.check(shape)?);
            let mut footer = Vec::new();
            for (time, (rival, ratios)) in [unfused].into_iter().chain(nccl).zip(&mut ratios) {
                ratios.push(time / fused);
                let (mean, worst) = (geometric_mean(ratios.iter().copied()), least(ratios.iter().copied()));
                footer.push(format!("Over {rival}: geometric mean {mean:.3}, worst {worst:.3}"));
            }
            let row = json!({
                "tokens": tokens, "hidden": hidden, "time": fused, "norm_time": norm,
                "unfused_time": unfused, "nccl_time": nccl, "nwrong": wrong,
            });
            journal.add(&table, &row, &[Some(wrong as u64)], |report| report.footer.clone_from(&footer))?;
        }
        Ok(())
    })
}

fn shapes(args: &Args, world: &World) -> Vec<Shape> {
    let (tokens, fp8) = (&token_counts(&args.tokens, 4096, world), args.fp8.map(|(_, fp8)| fp8));
    let shape = |tokens: u32, hidden: u32| Shape { tokens: tokens as usize, hidden: hidden as usize, fp8 };
    args.hidden.iter().flat_map(|&hidden| tokens.iter().map(move |&tokens| shape(tokens, hidden))).collect()
}

fn table(with_nccl: bool) -> Table {
    let mut table = Table::default();
    let own =
        [("tokens", "tokens"), ("hidden", "hidden"), ("fused", "time"), ("#wrong", "nwrong"), ("norm", "norm_time")];
    own.into_iter().for_each(|(title, key)| table.column(title, "", 8, format!("/{key}")));
    for rival in ["unfused"].into_iter().chain(with_nccl.then_some("nccl")) {
        table.rival(rival, [8, 8], [format!("/{rival}_time"), "/time".to_owned()]);
    }
    table
}
