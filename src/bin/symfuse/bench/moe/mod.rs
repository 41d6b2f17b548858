//! `symfuse bench moe`.

mod args;
mod measure;
mod memory;
mod rank;

use anyhow::Result;
pub use args::Args;
use clap::ValueEnum;
use measure::measure;
use serde_json::{Value, json};
use symfuse::{ElementType, Options, World, bf16, f16};
use symfuse_harness::Table;

use super::batches::refuse_launcher;
use super::files::Files;
use super::{VERSION, journal, machine};
use crate::console::comment;

const COLUMNS: [(&str, &str, usize, &str); 11] = [
    ("tokens", "", 8, "tokens"),
    ("hidden", "", 8, "hidden"),
    ("experts", "", 7, "experts"),
    ("top-k", "", 5, "top_k"),
    ("size", "(B)", 11, "size"),
    ("time", "(us)", 8, "time"),
    ("algbw", "(GB/s)", 7, "alg_bw"),
    ("busbw", "(GB/s)", 7, "bus_bw"),
    ("#wrong", "", 6, "nwrong"),
    ("dispatch", "(us)", 8, "dispatch_time"),
    ("combine", "(us)", 8, "combine_time"),
];

pub fn run(args: &Args, options: Options) -> Result<()> {
    refuse_launcher("moe")?;
    args.validate()?;
    let files = Files::new(args.json.file.clone(), None)?;
    let world = args.placement.open(None, args.footprint(), options, false)?;
    let measure = match args.element.1 {
        ElementType::F16 => measure::<f16>,
        ElementType::Bf16 => measure::<bf16>,
        _ => measure::<f32>,
    };
    let (shapes, mut table) = (args.shapes(&world), Table::default());
    COLUMNS.into_iter().for_each(|(title, unit, width, key)| table.column(title, unit, width, format!("/{key}")));
    journal::keep(files, Some(shapes.len() as u64), &mut |journal| {
        for &shape in &shapes {
            journal.progress(0, &format!("{} tokens of {}", shape.max_tokens, shape.hidden));
            let row = measure(&world, args, shape)?;
            // Only now is it known that the flags can run.
            if !journal.has_rows() {
                let document = begin(args, &world, &table)?;
                journal.report().document = document;
            }
            journal.add(&table, &row, &[row["nwrong"].as_u64()], |_| ())?;
        }
        Ok(())
    })
}

/// Prints the header, and gives the same as JSON.
fn begin(args: &Args, world: &World, table: &Table) -> Result<Value> {
    let (type_name, layout, ranks) = (args.element.0, args.layout.0, args.placement.ranks());
    let routing = args.routing.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
    let buffers = if args.has_windows() { "windows" } else { "plain" };
    let sent_as = if args.fp8 { " sent as fp8" } else { "" };
    comment(format_args!(
        "symfuse {VERSION} moe, {type_name}{sent_as}\n\
         nRanks {ranks} layout: {layout} routing: {routing} buffers: {buffers}"
    ));
    machine::describe(world)?;
    comment(
        "time is for a dispatch and then a combine in a graph, with no work between; the last two are each alone\n\
         size is what a rank's tokens move, there and back; busbw leaves out the rows that stay on their rank\n",
    );
    table.head().iter().for_each(comment);
    Ok(json!({
        "ranks": ranks, "type": type_name, "fp8": args.fp8.then_some("per-group"), "layout": layout,
        "routing": routing, "buffers": buffers, "blocks": args.blocks, "threads": args.block_threads,
    }))
}
