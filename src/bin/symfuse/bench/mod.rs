//! `symfuse bench`.

mod args;
mod json;
mod machine;
mod measure;
mod plot;
mod rms_norm;
mod table;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use args::{Algo, DataType, Fused, Name, Op};
pub use args::{Args, Command};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use machine::open_world;
use measure::{Bench, Case, Timing};
use symfuse::{Backend, Communicator, Error, F8E4M3, F8E5M2, Launcher, Options, Plan, World, bf16, f16};

use crate::operation::Operation;
use crate::reference::Scalar;

/// Below this, a copy measures the L2 cache.
const SMALLEST_CEILING_BYTES: usize = 128 << 20;

/// One line of results.
struct Row {
    bytes: usize,
    count: usize,
    data_type: DataType,
    op: Op,
    /// `None` where NCCL does the work.
    plan: Option<Plan>,
    /// Out of place, then in place if the operation can be.
    placements: Vec<Timing>,
}

impl Row {
    /// The algorithm, the blocks and the threads. NCCL's calls have no grid of ours.
    fn what_ran(&self) -> (String, u32, u32) {
        self.plan.map_or_else(
            || ("nccl".to_owned(), 0, 0),
            |plan| (Algo::name_of(plan.algorithm), plan.blocks, plan.block_threads),
        )
    }
}

/// All the results of a run.
#[derive(Default)]
struct Results {
    operation: Name,
    /// As nccl-tests prints it: -1 where there is none.
    root: i64,
    ranks: u32,
    rows: Vec<Row>,
    /// The GB/s, read plus written, of a device-to-device copy on the one GPU that has all ranks.
    copy_rate: Option<f64>,
}

impl Results {
    /// The algorithm and bus bandwidths in GB/s.
    fn bandwidths(&self, row: &Row, timing: &Timing) -> (f64, f64) {
        let (algorithm, ranks) = (row.bytes as f64 / timing.micros / 1e3, f64::from(self.ranks));
        let factor = match self.operation {
            Name::AllReduce => 2.0 * (ranks - 1.0) / ranks,
            Name::Broadcast | Name::Reduce | Name::SendRecv => 1.0,
            _ => (ranks - 1.0) / ranks,
        };
        (algorithm, algorithm * factor)
    }

    fn mean_bus_bandwidth(&self) -> f64 {
        let all = self.rows.iter().flat_map(|row| row.placements.iter().map(|timing| self.bandwidths(row, timing).1));
        all.sum::<f64>() / self.rows.iter().map(|row| row.placements.len()).sum::<usize>().max(1) as f64
    }

    fn failed_checks(&self) -> usize {
        self.rows
            .iter()
            .flat_map(|row| &row.placements)
            .filter(|timing| timing.wrong.is_some_and(|wrong| wrong > 0))
            .count()
    }
}

impl Command {
    pub fn run(self, options: Options) -> Result<()> {
        match self.fused {
            Some(Fused::AllReduceRmsnorm(args)) => rms_norm::run(&args, &options),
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
        table::silence();
    }
    let args = &args;
    let json_path = args.json.as_deref().map(json::free_path).transpose()?;
    args.plot.as_deref().map(plot::check_path).transpose()?;
    let options = args.ranks_per_node.into_iter().fold(options, Options::ranks_per_node);
    let options = if args.timeout == 0 { options } else { options.timeout(Duration::from_secs(args.timeout.into())) };
    let world = if launcher.is_some() {
        args.appetite().fits_the_host(1, false)?;
        Communicator::from_launcher(&options)?.into()
    } else {
        open_world([args.ranks(), args.gpus], args.backend, args.vs.is_some(), &args.appetite(), &options)?
    };

    let root = if operation.kind().has_root() { args.root.into() } else { -1 };
    let mut results = Results { operation, root, ranks: args.ranks(), ..Results::default() };
    let cases = args.data_types().count() * args.ops(operation.kind()).count();
    let progress = progress_bar(args.size_count().saturating_mul(cases as u64))?;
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
        sweep(&world, args, data_type, &mut results, &progress)?;
    }
    drop(progress);
    ensure!(!results.rows.is_empty(), "none of the types and operators can run with these flags");
    table::footer(&results)?;
    if let Some(path) = json_path {
        json::write(&path, args, &world, &results)?;
        table::comment(format_args!("Results written to {}", path.display()))?;
    }
    if let Some(path) = &args.plot {
        plot::write(path, &world, &results)?;
        table::comment(format_args!("Plot written to {}", path.display()))?;
    }
    ensure!(results.failed_checks() == 0, "{} of the checks found wrong elements", results.failed_checks());
    Ok(())
}

/// Refuses a file that could not be written, before any time is spent.
fn check_output(flag: &str, file: &Path) -> Result<()> {
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "{flag}: there is no folder {}; create it first", folder.display());
    let is_folder = file.is_dir() || file.to_string_lossy().ends_with('/');
    ensure!(!is_folder, "{flag}: {} is a folder; name a file", file.display());
    tempfile::tempfile_in(folder).map(drop).with_context(|| format!("{flag}: cannot write to {}", folder.display()))
}

/// It shows only if standard error is a terminal, and is drawn only between measurements.
fn progress_bar(steps: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg:24}")?;
    Ok(ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear))
}

fn sweep<T: Scalar>(
    world: &World,
    args: &Args,
    data_type: DataType,
    results: &mut Results,
    progress: &ProgressBar,
) -> Result<()> {
    progress.set_message("preparing");
    let mut bench = Bench::<T>::new(world, args)?;
    let kind = results.operation.kind();
    let blocks = kind.blocks(results.ranks as usize).into_iter().max().unwrap_or(1);
    for (op, combine) in args.ops(kind) {
        let operation = Operation { kind, combine, root: args.root };
        match bench.prepare(operation) {
            Err(Error::Unsupported(why)) if args.data_type == DataType::All || args.op == Op::All => {
                progress.suspend(|| {
                    table::comment(format_args!("Skipped {} {}: {why}", args::name(&data_type), args::name(&op)))
                })?;
                progress.inc(args.size_count());
                continue;
            }
            Err(error @ Error::NotResident { .. }) => return Err(error).context("-V and --block-threads"),
            prepared => prepared?,
        }
        if results.rows.is_empty() {
            progress.suspend(|| table::header(results.operation, args, world))?;
        }
        for size in args.sizes() {
            // As in nccl-tests, the size is that of the larger buffer, and its blocks stay aligned.
            let count = if blocks > 1 { size / blocks / 16 * 16 } else { size } / size_of::<T>();
            progress.set_message(format!("{} {} {size} B", args::name(&data_type), args::name(&op)));
            let forms = [false, true].into_iter().filter(|&in_place| !in_place || kind.works_in_place());
            let placements =
                forms.map(|in_place| bench.measure(Case { operation, count, in_place })).collect::<Result<_, _>>()?;
            let plan = bench.plan(kind, count);
            let row = Row { bytes: blocks * count * size_of::<T>(), count, data_type, op, plan, placements };
            progress.suspend(|| table::row(results, &row))?;
            progress.inc(1);
            results.rows.push(row);
        }
    }
    let backend = world.ranks()[0].properties().backend;
    let on_one_gpu = results.operation == Name::AllReduce
        && matches!(backend, Backend::Gpu { ranks_on_device, .. } if ranks_on_device == results.ranks);
    if let Some(last) = results.rows.last().filter(|row| on_one_gpu && row.bytes >= SMALLEST_CEILING_BYTES) {
        results.copy_rate = bench.copy_rate(last.bytes / size_of::<T>())?;
    }
    Ok(())
}
