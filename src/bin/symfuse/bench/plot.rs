//! The picture that `--plot` draws.

use anyhow::Result;
use symfuse::{Backend, World};

use super::measure::Timing;
use super::results::Results;
use super::values::{Root, name};
use crate::plot::{self, Series};

pub fn caption(world: &World) -> Result<String> {
    let first = &world.ranks()[0];
    let place = match first.properties().backend {
        Backend::Gpu { device, ranks_on_device, .. } => {
            format!("{ranks_on_device} on each {}", symfuse::gpus()?[device].name)
        }
        _ => "simulated on the CPU".to_owned(),
    };
    Ok(format!("Ranks: {}, {place}", first.size()))
}

/// One line for each type, operator and root, and another for NCCL if it was timed.
pub fn draw(results: &Results, is_complete: bool) -> Result<String> {
    let mut lines = Vec::new();
    for rows in results.rows.chunk_by(|a, b| (a.data_type, a.op, a.root) == (b.data_type, b.op, b.root)) {
        let first = &rows[0];
        let has_roots = results.args.root == Root::All && first.root >= 0;
        let root = if has_roots { format!(", root {}", first.root) } else { String::new() };
        // Otherwise each cycle would draw a line back to the first size.
        let mut rows: Vec<_> = rows.iter().collect();
        rows.sort_by_key(|row| row.bytes);
        let line = |who: &str, time: fn(&Timing) -> Option<f64>| Series {
            name: format!("{who}, {} {}{root}", name(&first.data_type), name(&first.op)),
            points: rows.iter().filter_map(|row| Some((row.bytes as f64, time(&row.placements[0])?))).collect(),
        };
        lines.extend([line("symfuse", |timing| Some(timing.micros)), line("NCCL", |timing| timing.nccl_micros)]);
    }
    lines.retain(|line| !line.points.is_empty());
    let title = format!("{}, out of place{}", name(&results.operation), if is_complete { "" } else { " (incomplete)" });
    plot::svg(&title, (800, 520), |area| plot::times(area, &results.caption, &lines))
}
