//! The text output, in the columns of nccl-tests.

use std::fmt::Write as _;

use indicatif::HumanBytes;
use symfuse::{Backend, World};

use super::Args;
use super::results::{Results, Row};
use super::values::{Name, name};
use crate::console::comment;

pub fn header(operation: Name, args: &Args, world: &World) -> anyhow::Result<()> {
    let step = if args.step_factor > 1 {
        format!("{}(factor)", args.step_factor)
    } else {
        format!("{}(bytes)", args.step_bytes)
    };

    comment(format_args!("symfuse {} {}, algorithm {}", env!("CARGO_PKG_VERSION"), name(&operation), name(&args.algo)));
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
    ));
    comment(format_args!(
        "agg iters: {} cycles: {} blocking: {} average: {} buffers: {}",
        args.calls_per_iteration,
        args.cycles,
        name(&args.blocking),
        name(&args.average),
        if args.is_staged() { "plain" } else { "windows" },
    ));

    comment("");
    describe_devices(world)?;
    if args.vs.is_some() {
        let setting = |name| format!("{name}={}", std::env::var(name).unwrap_or_else(|_| "unset".to_owned()));
        let settings = ["NCCL_MAX_CTAS", "NCCL_SYM_CTAS", "NCCL_SYM_KERNEL"].map(setting).join(" ");
        comment(format_args!("nccl is NCCL's own call with {settings}, not tuned per size"));
        comment("ratio is its time over ours; the two may use different numbers of blocks");
        if args.is_staged() || args.calls_per_iteration > 1 {
            comment("NCCL gets windows and one call at a time, whatever -R and -m are");
        }
    }
    comment("");

    let (mut titles, mut units) = (String::new(), String::new());
    let time = if args.shows_cpu_time { "cputime" } else { "time" };
    write!(titles, "  {:>7}  {:>6}  {:>6}  {:>6}", time, "algbw", "busbw", "#wrong")?;
    write!(units, "  {:>7}  {:>6}  {:>6}  {:>6}", "(us)", "(GB/s)", "(GB/s)", "")?;
    let [mut first, mut second, mut third] = [
        format!("{:50}{:^33}{:^33}", "", "out-of-place", "in-place"),
        format!("{:>10}  {:>12}  {:>8}  {:>6}  {:>6}{titles}{titles}", "size", "count", "type", "redop", "root"),
        format!("{:>10}  {:>12}  {:24}{units}{units}", "(B)", "(elements)", ""),
    ];
    if args.shows_timestamps {
        for (line, title) in [(&mut first, ""), (&mut second, "timestamp"), (&mut third, "")] {
            write!(line, "  {title:>19}")?;
        }
    }
    if args.vs.is_some() {
        write!(first, "{:>17}{:>17}", "out-of-place", "in-place")?;
        second += &format!("  {:>7}  {:>6}", "nccl", "ratio").repeat(2);
        third += &format!("  {:>7}  {:>6}", "(us)", "").repeat(2);
    }
    write!(second, "  {:>9}  {:>6}  {:>7}", "algorithm", "blocks", "threads")?;
    [first, second, third].iter().for_each(comment);
    Ok(())
}

pub fn describe_devices(world: &World) -> anyhow::Result<()> {
    let Backend::Gpu { nccl, ranks_on_device, .. } = world.ranks()[0].properties().backend else {
        comment("Using the CPU back end: the times are a simulation's, and say nothing of a GPU's");
        return Ok(());
    };
    let gpus = symfuse::gpus()?;
    comment(format_args!("Using devices, with NCCL {nccl}"));
    for comm in world.ranks() {
        if let Backend::Gpu { device, .. } = comm.properties().backend {
            comment(format_args!(" Rank {:2} on device {device:2} {}", comm.rank(), gpus[device].name));
        }
    }
    if ranks_on_device > 1 {
        comment("Ranks share a GPU, so their traffic crosses its memory and no link");
    }
    Ok(())
}

/// Two decimals, or fewer if that does not fit.
fn number(value: f64, width: usize) -> String {
    let fitting = (1..=2).rev().map(|decimals| format!("{value:width$.decimals$}")).find(|text| text.len() == width);
    fitting.unwrap_or_else(|| format!("{value:width$.0}"))
}

/// NCCL's columns and the plan come last, so that scripts find nccl-tests' columns where they expect them.
pub fn row(results: &Results, row: &Row) -> String {
    let mut line = format!(
        "{:12}  {:12}  {:>8}  {:>6}  {:6}",
        row.bytes,
        row.count,
        name(&row.data_type),
        name(&row.op),
        row.root
    );
    for timing in &row.placements {
        let (algorithm, bus) = results.bandwidths(row, timing);
        let wrong = timing.wrong.map_or_else(|| "N/A".to_owned(), |wrong| wrong.to_string());
        let time = if results.args.shows_cpu_time { timing.cpu_micros } else { timing.micros };
        line += &format!("  {}  {}  {}  {wrong:>6}", number(time, 7), number(algorithm, 6), number(bus, 6));
    }
    // An operation that cannot work in place keeps its columns.
    let missing = 2 - row.placements.len();
    line += &format!("  {0:>7}  {0:>6}  {0:>6}  {0:>6}", "N/A").repeat(missing);
    line.extend(row.timestamp.iter().map(|timestamp| format!("  {timestamp}")));
    for timing in &row.placements {
        if let Some(nccl) = timing.nccl_micros {
            line += &format!("  {}  {}", number(nccl, 7), number(nccl / timing.micros, 6));
        }
    }
    if row.placements[0].nccl_micros.is_some() {
        line += &format!("  {0:>7}  {0:>6}", "N/A").repeat(missing);
    }
    let (algorithm, blocks, threads) = row.what_ran();
    format!("{line}  {algorithm:>9}  {blocks:6}  {threads:7}")
}

pub fn footer(results: &Results) {
    comment(format_args!("Avg bus bandwidth    : {:.4}", results.mean_bus_bandwidth()));
    if let Some((copy, last)) = results.copy_rate.zip(results.rows.last()) {
        // On one GPU, every rank's buffer is read once and written once.
        let moved = 2.0 * f64::from(results.args.ranks()) * results.bandwidths(last, &last.placements[0]).0;
        comment(format_args!(
            "Device-to-device copy: {copy:.0} GB/s read plus written; the last size moved {moved:.0} out of place ({:.1}%)",
            100.0 * moved / copy,
        ));
    }
    if let Some([buffers, scratch]) = results.memory.map(|memory| memory.map(|bytes| HumanBytes(bytes as u64))) {
        comment(format_args!("Memory per rank      : {buffers} of buffers, {scratch} of scratch, and NCCL's own"));
    }
    comment("");
}
