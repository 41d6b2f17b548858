//! The table and the JSON, in the shapes of nccl-tests'. They leave out the environment, which may hold secrets.

use std::env;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Value, json};
use symfuse::{Backend, World};
use symfuse_harness::plot::Series;
use symfuse_harness::{Table, size_label};
use symfuse_support::operation::Kind;

use super::args::Args;
use crate::bench::journal::{Journal, Report};
use crate::bench::{VERSION, machine};
use crate::console::comment;

const PLACEMENTS: [&str; 2] = ["out_of_place", "in_place"];

pub struct Output<'a> {
    kind: Kind,
    args: &'a Args,
    pub journal: &'a Journal,
    table: Table,
    /// The sum of the bus bandwidths so far, and their number.
    bus: (f64, f64),
}

impl<'a> Output<'a> {
    /// Our own columns come last, so that scripts find nccl-tests' where they expect them.
    pub fn new(kind: Kind, args: &'a Args, journal: &'a Journal) -> Self {
        let mut table = Table::default();
        let plain = |table: &mut Table, columns: &[_]| {
            columns.iter().for_each(|&(key, unit, width)| table.column(key, unit, width, format!("/{key}")));
        };
        plain(&mut table, &[("size", "(B)", 12), ("count", "(elements)", 12)]);
        plain(&mut table, &[("type", "", 8), ("redop", "", 6), ("root", "", 6)]);
        for placement in PLACEMENTS {
            let (title, key) = if args.shows_cpu_time { ("cputime", "cpu_time") } else { ("time", "time") };
            table.column(title, "(us)", 7, format!("/{placement}/{key}"));
            table.column("algbw", "(GB/s)", 6, format!("/{placement}/alg_bw"));
            table.column("busbw", "(GB/s)", 6, format!("/{placement}/bus_bw"));
            table.column("#wrong", "", 6, format!("/{placement}/nwrong"));
        }
        plain(&mut table, if args.shows_timestamps { &[("timestamp", "", 19)] } else { &[] });
        for placement in PLACEMENTS.iter().filter(|_| args.common.vs.is_some()) {
            table.rival("nccl", [7, 6], ["nccl_time", "time"].map(|key| format!("/{placement}/{key}")));
        }
        plain(&mut table, &[("algorithm", "", 9), ("blocks", "", 6), ("threads", "", 7)]);
        Self { kind, args, journal, table, bus: (0.0, 0.0) }
    }

    /// Prints the header, and gives the report what is known before the first row.
    pub fn begin(&self, world: &World) -> Result<()> {
        let Args { min_bytes, max_bytes, warm_ups, iterations, checks, graph_replays, unalign, cycles, .. } = self.args;
        let (args, ranks, (algorithm, _)) = (self.args, self.args.common.ranks(), self.args.common.algo);
        let (each, blocking, average) = (args.calls_per_iteration, args.blocking as u8, args.average);
        let name = self.kind.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        let (step, unit) =
            if args.step_factor > 1 { (args.step_factor as usize, "factor") } else { (args.step_bytes, "bytes") };
        let (buffers, register) = if args.is_staged() { ("plain", 0) } else { ("windows", 2) };
        comment(format_args!(
            "symfuse {VERSION} {name}, algorithm {algorithm}\n\
             nRanks {ranks} minBytes {min_bytes} maxBytes {max_bytes} step: {step}({unit}) warmup iters: {warm_ups} \
             iters: {iterations} validation: {checks} graph: {graph_replays} unalign: {unalign}\n\
             agg iters: {each} cycles: {cycles} blocking: {blocking} average: {average} buffers: {buffers}\n"
        ));
        let devices = machine::describe(world)?;
        self.print_titles();

        let (backend, nccl, place) = match world.ranks()[0].properties().backend {
            Backend::Gpu { nccl, device, ranks_on_device, .. } => {
                ("gpu", Some(nccl.code()), format!("{ranks_on_device} on each {}", symfuse::gpus()?[device].name))
            }
            _ => ("cpu", None, "simulated on the CPU".to_owned()),
        };
        let mut report = self.journal.report();
        report.document = json!({
            "version": 3, "symfuse_version": VERSION, "nccl_version": nccl,
            "args": env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect::<Value>(),
            "config": {
                "backend": backend, "operation": name, "algorithm": algorithm, "ranks": ranks, "devices": devices,
                "minimum_bytes": min_bytes, "maximum_bytes": max_bytes, "run_cycles": cycles,
                "warmup_iters": warm_ups, "iterations": iterations, "aggregated_iterations": each,
                "blocking": blocking, "average": average, "local_register": register,
                "validation": checks, "graph": graph_replays,
            },
        });
        report.plot = (format!("{name}, out of place"), format!("Ranks: {ranks}, {place}"), Vec::new());
        Ok(())
    }

    fn print_titles(&self) {
        let mut placements = format!("\n{:50}{:^33}{:^33}", "", "out-of-place", "in-place");
        if self.args.common.vs.is_some() {
            let setting = |name| format!("{name}={}", env::var(name).unwrap_or_else(|_| "unset".to_owned()));
            let settings = ["NCCL_MAX_CTAS", "NCCL_SYM_CTAS", "NCCL_SYM_KERNEL"].map(setting).join(" ");
            comment(format_args!("nccl is NCCL's own call with {settings}, not tuned per size"));
            comment("ratio is its time over ours; the two may use different numbers of blocks");
            if self.args.is_staged() || self.args.calls_per_iteration > 1 {
                comment("NCCL gets windows and one call at a time, whatever -R and -m are");
            }
            let width = if self.args.shows_timestamps { 21 + 17 } else { 17 };
            placements += &format!("{:>width$}{:>17}", "out-of-place", "in-place");
        }
        comment(placements);
        self.table.head().iter().for_each(comment);
    }

    /// `memory` is the bytes of one rank's buffers and scratch.
    pub fn add(&mut self, mut row: Value, memory: [usize; 2]) -> Result<()> {
        if self.args.shows_timestamps {
            row["timestamp"] = chrono::Local::now().format("%F %T").to_string().into();
        }
        let results: Vec<_> = PLACEMENTS.iter().map(|key| &row[key]).filter(|result| !result.is_null()).collect();
        for bandwidth in results.iter().filter_map(|result| result["bus_bw"].as_f64()) {
            self.bus = (self.bus.0 + bandwidth, self.bus.1 + 1.0);
        }
        let wrong: Vec<_> = results.iter().map(|result| result["nwrong"].as_u64()).collect();
        self.journal.add(&self.table, &row, &wrong, |report| {
            self.write_footer(memory, report);
            self.plot(&row, &mut report.plot.2);
        })
    }

    fn write_footer(&self, memory: [usize; 2], Report { document, footer, .. }: &mut Report) {
        let mean = self.bus.0 / self.bus.1;
        document["average_bus_bandwidth"] = json!({ "bandwidth": mean });
        document["copy_bandwidth"] = Value::Null;
        *footer = vec![format!("Avg bus bandwidth    : {mean:.4}")];
        if self.args.shows_memory {
            document["memory"] = json!({ "buffers": memory[0], "scratch": memory[1] });
            let [buffers, scratch] = memory.map(|bytes| size_label(bytes as f64, Some(2)));
            footer.push(format!("Memory per rank      : {buffers} of buffers, {scratch} of scratch, and NCCL's own"));
        }
        footer.push(String::new());
    }

    /// There is a line for each type, operator and root, and another for NCCL.
    fn plot(&self, row: &Value, lines: &mut Vec<Series>) {
        let has_roots = self.args.root.is_none() && self.kind.has_root();
        let root = if has_roots { format!(", root {}", row["root"]) } else { String::new() };
        let [data_type, operator] = ["type", "redop"].map(|key| row[key].as_str().unwrap_or_default());
        for (who, key) in [("symfuse", "time"), ("NCCL", "nccl_time")] {
            let name = format!("{who}, {data_type} {operator}{root}");
            let point = row["size"].as_f64().zip(row["out_of_place"][key].as_f64());
            match lines.iter_mut().rfind(|(line, _)| *line == name) {
                Some((_, points)) => points.extend(point),
                None => lines.push((name, Vec::from_iter(point))),
            }
        }
    }

    /// Compares the last row's GB/s with those of a copy on the one GPU that has all ranks.
    pub fn compare_with_copy(&self, bandwidth: f64, copy: f64) {
        // On one GPU, every rank's buffer is read once and written once.
        let moved = 2.0 * f64::from(self.args.common.ranks()) * bandwidth;
        let line = format!(
            "Device-to-device copy: {copy:.0} GB/s read plus written; the last size moved {moved:.0} out of place ({:.1}%)",
            100.0 * moved / copy,
        );
        let mut report = self.journal.report();
        report.document["copy_bandwidth"] = copy.into();
        report.footer.insert(1, line);
    }
}
