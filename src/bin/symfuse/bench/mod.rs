//! `symfuse bench`.

mod args;
mod clock;
mod files;
mod inert;
mod journal;
mod json;
mod machine;
mod measure;
mod plot;
mod results;
mod rms_norm;
mod table;
mod values;
mod verdict;

use anyhow::{Context, Result, ensure};
use args::Fused;
pub use args::{Args, Command};
use chrono::Local;
use files::Files;
use journal::Journal;
pub use journal::NoReader;
use machine::{join_launcher, open_world};
use measure::{Bench, Case};
use results::{Results, Row};
use symfuse::{Backend, Error, F8E4M3, F8E5M2, Launcher, Options, World, bf16, f16};
use values::{DataType, Name, Op, name};

use crate::console;
use crate::operation::Operation;
use crate::reference::Scalar;

/// Below this, a copy measures the L2 cache.
const SMALLEST_CEILING_BYTES: usize = 128 << 20;

impl Command {
    pub fn run(self, options: Options) -> Result<()> {
        match self.fused {
            Some(Fused::AllReduceRmsnorm(args)) => rms_norm::run(&args, options),
            None => run(self.operation.unwrap_or_default(), self.args, options),
        }
    }
}

fn run(operation: Name, mut args: Args, options: Options) -> Result<()> {
    let launcher = Launcher::detect()?.filter(|launcher| launcher.size > 1);
    launcher.map(|launcher| args.adopt_launcher(launcher.size)).transpose()?;
    args.validate(operation)?;
    if launcher.is_some_and(|launcher| launcher.rank > 0) {
        (args.json, args.plot) = (None, None);
        console::silence();
    }
    let (args, kind) = (&args, operation.kind());
    let files = Files::new(args.json.clone(), args.plot.clone())?;
    let options = args.ranks_per_node.into_iter().fold(args.deadline.apply(options), Options::ranks_per_node);
    let appetite = args.appetite(kind);
    let world = match launcher {
        Some(launcher) => join_launcher(launcher, appetite, &options)?,
        None => open_world([args.ranks(), args.gpus()], args.backend, args.vs.is_some(), &appetite, &options)?,
    };
    let cases = args.data_types().count() * args.ops(kind).count() * args.roots(kind).len();
    let steps = args.size_count().map(|sizes| sizes.saturating_mul(cases as u64));
    journal::keep(Results::new(operation, args, &world)?, files, steps, |journal| {
        sweep_types(&world, operation, args, journal)
    })
}

fn sweep_types(world: &World, operation: Name, args: &Args, journal: &Journal<Results>) -> Result<()> {
    for data_type in args.data_types() {
        let sweep = match data_type {
            DataType::Int8 => sweep::<i8>,
            DataType::Uint8 => sweep::<u8>,
            DataType::Int16 => sweep::<i16>,
            DataType::Uint16 => sweep::<u16>,
            DataType::Int32 => sweep::<i32>,
            DataType::Uint32 => sweep::<u32>,
            DataType::Int64 => sweep::<i64>,
            DataType::Uint64 => sweep::<u64>,
            DataType::Half => sweep::<f16>,
            DataType::Float | DataType::All => sweep::<f32>,
            DataType::Double => sweep::<f64>,
            DataType::Bfloat16 => sweep::<bf16>,
            DataType::F8e4m3 => sweep::<F8E4M3>,
            DataType::F8e5m2 => sweep::<F8E5M2>,
        };
        sweep(world, operation, args, data_type, journal)?;
    }
    ensure!(journal.has_rows(), "none of the types and operators can run with these flags");
    Ok(())
}

fn sweep<T: Scalar>(
    world: &World,
    operation_name: Name,
    args: &Args,
    data_type: DataType,
    journal: &Journal<Results>,
) -> Result<()> {
    let (progress, kind) = (&journal.progress, operation_name.kind());
    progress.set_message("preparing");
    let mut bench = Bench::<T>::new(world, args)?;
    journal.with_report(|results| results.memory = args.shows_memory.then(|| bench.memory()));
    let blocks = kind.blocks(args.ranks() as usize).into_iter().max().unwrap_or(1);
    let mut last_bytes = 0;
    for (op, combine) in args.ops(kind) {
        let roots = args.roots(kind);
        match bench.prepare(Operation { kind, combine, root: roots.start }) {
            Err(Error::Unsupported(why)) if args.data_type == DataType::All || args.op == Op::All => {
                progress
                    .suspend(|| console::comment(format_args!("Skipped {} {}: {why}", name(&data_type), name(&op))));
                progress.inc(args.size_count().unwrap_or(0).saturating_mul(roots.len() as u64));
                continue;
            }
            Err(error @ Error::NotResident { .. }) => return Err(error).context("-V and --block-threads"),
            prepared => prepared?,
        }
        if !journal.has_rows() {
            progress.suspend(|| table::header(operation_name, args, world))?;
        }
        for (root, size) in roots.flat_map(|root| args.cycled_sizes().map(move |size| (root, size))) {
            // As in nccl-tests, the size is that of the larger buffer, and its blocks stay aligned.
            let count = if blocks > 1 { size / blocks / 16 * 16 } else { size } / size_of::<T>();
            progress.set_message(format!("{} {} {size} B", name(&data_type), name(&op)));
            let operation = Operation { kind, combine, root };
            let forms = [false, true].into_iter().filter(|&in_place| !in_place || kind.works_in_place());
            let placements =
                forms.map(|in_place| bench.measure(Case { operation, count, in_place })).collect::<Result<_, _>>()?;
            last_bytes = blocks * count * size_of::<T>();
            journal.add(Row {
                bytes: last_bytes,
                count,
                data_type,
                op,
                root: if kind.has_root() { root.into() } else { -1 },
                plan: bench.plan(kind, count),
                placements,
                timestamp: args.shows_timestamps.then(|| Local::now().format("%F %T").to_string()),
            })?;
        }
    }
    let backend = world.ranks()[0].properties().backend;
    let on_one_gpu = operation_name == Name::AllReduce
        && matches!(backend, Backend::Gpu { ranks_on_device, .. } if ranks_on_device == args.ranks());
    if on_one_gpu && last_bytes >= SMALLEST_CEILING_BYTES {
        let rate = bench.copy_rate(last_bytes / size_of::<T>())?;
        journal.with_report(|results| results.copy_rate = rate);
    }
    Ok(())
}
