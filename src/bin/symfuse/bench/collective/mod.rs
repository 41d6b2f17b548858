//! `symfuse bench` of a collective.

mod args;
mod measure;
mod output;

use anyhow::{Context, Result, ensure};
pub use args::Args;
use measure::Bench;
use output::Output;
use serde_json::json;
use symfuse::{Error, Launcher, Options, World};
use symfuse_harness::{Case, DataType};
use symfuse_support::operation::{Kind, Operation};

use super::files::Files;
use super::values::Named;
use super::{journal, machine};
use crate::console;

/// Below this, a copy measures the L2 cache.
const SMALLEST_CEILING_BYTES: usize = 128 << 20;

pub fn run(kind: Kind, mut args: Args, options: Options) -> Result<()> {
    let launcher = Launcher::detect()?.filter(|launcher| launcher.size > 1);
    args.common.placement.gpus *= args.threads;
    launcher.map(|launcher| args.common.placement.adopt_launcher(launcher.size)).transpose()?;
    args.validate(kind)?;
    if launcher.is_some_and(|launcher| launcher.rank > 0) {
        (args.common.json.file, args.plot) = (None, None);
        console::silence();
    }
    let files = Files::new(args.common.json.file.clone(), args.plot.clone())?;
    let options = args.ranks_per_node.into_iter().fold(options, Options::ranks_per_node);
    let world = args.common.open(launcher, args.footprint(kind), options)?;
    let sweeps = (args.data_types.len() * args.operators(kind).len()) as u64;
    journal::keep(files, args.row_count(kind).map(|rows| rows.saturating_mul(sweeps)), &mut |journal| {
        let mut output = Output::new(kind, &args, journal);
        args.data_types.iter().try_for_each(|&data_type| sweep(&world, kind, &args, data_type, &mut output))?;
        ensure!(journal.has_rows(), "none of the types and operators can run with these flags");
        Ok(())
    })
}

fn sweep(world: &World, kind: Kind, args: &Args, data_type: Named<DataType>, output: &mut Output<'_>) -> Result<()> {
    let ((type_name, data_type), journal) = (data_type, output.journal);
    journal.progress(0, "preparing");
    let (ranks, mut bench) = (args.common.ranks(), Bench::new(world, args, data_type)?);
    let mut last = (0, 0.0);
    for &(operator, combine) in args.operators(kind) {
        let case = |root, size| Case::new(Operation { kind, combine, root }, ranks, size, data_type.bytes);
        let case = |root, size| Case { is_staged: args.is_staged(), ..case(root, size) };
        match bench.load(case(args.roots(kind).start, 0)) {
            Err(Error::Unsupported(why)) if args.data_types.len() > 1 || args.operators.len() > 1 => {
                console::comment(format_args!("Skipped {type_name} {operator}: {why}"));
                journal.progress(args.row_count(kind).unwrap_or(0), "preparing");
                continue;
            }
            Err(error @ Error::NotResident { .. }) => return Err(error).context("-V and --block-threads"),
            loaded => loaded?,
        }
        if !journal.has_rows() {
            output.begin(world)?;
        }
        for case in args.roots(kind).flat_map(|root| args.cycled_sizes().map(move |size| case(root, size))) {
            journal.progress(0, &format!("{type_name} {operator} {} B", case.bytes()));
            let (algorithm, blocks, threads) = bench.what_runs(case);
            let apart = bench.measure(case)?;
            let in_place = kind.works_in_place().then(|| bench.measure(Case { in_place: true, ..case })).transpose()?;
            last = (case.bytes(), apart["alg_bw"].as_f64().unwrap_or(f64::NAN));
            let row = json!({
                "size": case.bytes(), "count": case.chunk_bytes / data_type.bytes, "type": type_name, "redop": operator,
                "root": if kind.has_root() { case.operation.root.into() } else { -1i64 },
                "algorithm": algorithm, "blocks": blocks, "threads": threads, "out_of_place": apart, "in_place": in_place,
            });
            output.add(row, bench.memory())?;
        }
    }
    let (bytes, bandwidth) = last;
    if kind == Kind::AllReduce && machine::sharing(world) == Some(ranks) && bytes >= SMALLEST_CEILING_BYTES {
        output.compare_with_copy(bandwidth, bench.copy_rate(bytes)?);
    }
    Ok(())
}
