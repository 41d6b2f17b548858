//! The text output, in the columns of nccl-tests. Every line that is not a result starts with `#`.

use std::fmt::{Display, Write as _};
use std::io::{self, Write, stdout};
use std::sync::atomic::{AtomicBool, Ordering};

use symfuse::{Backend, World};

use super::args::{Name, name};
use super::{Args, Results, Row};

static IS_SILENT: AtomicBool = AtomicBool::new(false);

/// Of a launcher's processes, only the first prints.
pub fn silence() {
    IS_SILENT.store(true, Ordering::Relaxed);
}

pub fn print(line: impl Display) -> io::Result<()> {
    if IS_SILENT.load(Ordering::Relaxed) { Ok(()) } else { writeln!(stdout(), "{line}") }
}

pub fn comment(text: impl Display) -> io::Result<()> {
    print(format!("# {text}").trim_end())
}

pub fn header(operation: Name, args: &Args, world: &World) -> anyhow::Result<()> {
    let step = if args.step_factor > 1 {
        format!("{}(factor)", args.step_factor)
    } else {
        format!("{}(bytes)", args.step_bytes)
    };

    comment(format_args!(
        "symfuse {} {}, algorithm {}",
        env!("CARGO_PKG_VERSION"),
        name(&operation),
        name(&args.algo)
    ))?;
    comment(format_args!(
        "nRanks {} minBytes {} maxBytes {} step: {step} warmup iters: {} iters: {} validation: {} graph: {} unalign: {}",
        args.ranks(),
        args.min_bytes,
        args.max_bytes,
        args.warm_ups,
        args.iterations,
        args.checks,
        args.graph_replays,
        args.unalign,
    ))?;

    comment("")?;
    describe_devices(world)?;
    if args.vs.is_some() {
        let setting = |name| format!("{name}={}", std::env::var(name).unwrap_or_else(|_| "unset".to_owned()));
        let settings = ["NCCL_MAX_CTAS", "NCCL_SYM_CTAS", "NCCL_SYM_KERNEL"].map(setting).join(" ");
        comment(format_args!("nccl is NCCL's own call with {settings}, not tuned per size"))?;
        comment("ratio is its time over ours; the two may use different numbers of blocks")?;
    }
    comment("")?;

    let (mut titles, mut units) = (String::new(), String::new());
    write!(titles, "  {:>7}  {:>6}  {:>6}  {:>6}", "time", "algbw", "busbw", "#wrong")?;
    write!(units, "  {:>7}  {:>6}  {:>6}  {:>6}", "(us)", "(GB/s)", "(GB/s)", "")?;
    let [mut first, mut second, mut third] = [
        format!("{:50}{:^33}{:^33}", "", "out-of-place", "in-place"),
        format!("{:>10}  {:>12}  {:>8}  {:>6}  {:>6}{titles}{titles}", "size", "count", "type", "redop", "root"),
        format!("{:>10}  {:>12}  {:24}{units}{units}", "(B)", "(elements)", ""),
    ];
    if args.vs.is_some() {
        write!(first, "{:>17}{:>17}", "out-of-place", "in-place")?;
        second += &format!("  {:>7}  {:>6}", "nccl", "ratio").repeat(2);
        third += &format!("  {:>7}  {:>6}", "(us)", "").repeat(2);
    }
    write!(second, "  {:>9}  {:>6}  {:>7}", "algorithm", "blocks", "threads")?;
    Ok([first, second, third].iter().try_for_each(comment)?)
}

pub fn describe_devices(world: &World) -> anyhow::Result<()> {
    let Backend::Gpu { nccl, ranks_on_device, .. } = world.ranks()[0].properties().backend else {
        return Ok(comment("Using the CPU back end: the times are a simulation's, and say nothing of a GPU's")?);
    };
    let gpus = symfuse::gpus()?;
    comment(format_args!("Using devices, with NCCL {nccl}"))?;
    for comm in world.ranks() {
        if let Backend::Gpu { device, .. } = comm.properties().backend {
            comment(format_args!(" Rank {:2} on device {device:2} {}", comm.rank(), gpus[device].name))?;
        }
    }
    if ranks_on_device > 1 {
        comment("Ranks share a GPU, so their traffic crosses its memory and no link")?;
    }
    Ok(())
}

/// Two decimals, or fewer if that does not fit.
fn number(value: f64, width: usize) -> String {
    let fitting = (1..=2).rev().map(|decimals| format!("{value:width$.decimals$}")).find(|text| text.len() == width);
    fitting.unwrap_or_else(|| format!("{value:width$.0}"))
}

/// NCCL's columns and the plan come last, so that scripts find nccl-tests' columns where they expect them.
pub fn row(results: &Results, row: &Row) -> anyhow::Result<()> {
    let mut line = format!(
        "{:12}  {:12}  {:>8}  {:>6}  {:6}",
        row.bytes,
        row.count,
        name(&row.data_type),
        name(&row.op),
        results.root
    );
    for timing in &row.placements {
        let (algorithm, bus) = results.bandwidths(row, timing);
        let wrong = timing.wrong.map_or_else(|| "N/A".to_owned(), |wrong| wrong.to_string());
        write!(line, "  {}  {}  {}  {wrong:>6}", number(timing.micros, 7), number(algorithm, 6), number(bus, 6))?;
    }
    // An operation that cannot work in place keeps its columns.
    let missing = 2 - row.placements.len();
    line += &format!("  {0:>7}  {0:>6}  {0:>6}  {0:>6}", "N/A").repeat(missing);
    for timing in &row.placements {
        if let Some(nccl) = timing.nccl_micros {
            write!(line, "  {}  {}", number(nccl, 7), number(nccl / timing.micros, 6))?;
        }
    }
    if row.placements[0].nccl_micros.is_some() {
        line += &format!("  {0:>7}  {0:>6}", "N/A").repeat(missing);
    }
    let (algorithm, blocks, threads) = row.what_ran();
    Ok(print(format_args!("{line}  {algorithm:>9}  {blocks:6}  {threads:7}"))?)
}

pub fn footer(results: &Results) -> io::Result<()> {
    let failed = results.failed_checks();
    comment(format_args!("Out of bounds values : {failed} {}", if failed == 0 { "OK" } else { "FAILED" }))?;
    comment(format_args!("Avg bus bandwidth    : {:.4}", results.mean_bus_bandwidth()))?;
    if let Some((copy, last)) = results.copy_rate.zip(results.rows.last()) {
        // On one GPU, every rank's buffer is read once and written once.
        let moved = 2.0 * f64::from(results.ranks) * results.bandwidths(last, &last.placements[0]).0;
        comment(format_args!(
            "Device-to-device copy: {copy:.0} GB/s read plus written; the last size moved {moved:.0} out of place ({:.1}%)",
            100.0 * moved / copy,
        ))?;
    }
    comment("")
}
