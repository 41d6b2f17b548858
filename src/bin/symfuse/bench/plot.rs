//! The picture that `--plot` draws.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use symfuse::{Backend, World};

use super::args::name;
use super::{Results, Timing};
use crate::plot::{self, Series};

pub fn check_path(path: &Path) -> Result<()> {
    let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    ensure!(is_svg, "--plot writes SVG; end the name {} in .svg", path.display());
    super::check_output("--plot", path)
}

/// One line for each type and operator, and another for NCCL if it was timed.
pub fn write(path: &Path, world: &World, results: &Results) -> Result<()> {
    let mut lines = Vec::new();
    for rows in results.rows.chunk_by(|a, b| (a.data_type, a.op) == (b.data_type, b.op)) {
        let line = |who: &str, time: fn(&Timing) -> Option<f64>| Series {
            name: format!("{who}, {} {}", name(&rows[0].data_type), name(&rows[0].op)),
            points: rows.iter().filter_map(|row| Some((row.bytes as f64, time(&row.placements[0])?))).collect(),
        };
        lines.extend([line("symfuse", |timing| Some(timing.micros)), line("NCCL", |timing| timing.nccl_micros)]);
    }
    lines.retain(|line| !line.points.is_empty());
    let place = match world.ranks()[0].properties().backend {
        Backend::Gpu { device, ranks_on_device, .. } => {
            format!("{ranks_on_device} on each {}", symfuse::gpus()?[device].name)
        }
        _ => "simulated on the CPU".to_owned(),
    };
    let caption = format!("Ranks: {}, {place}", results.ranks);
    let picture = plot::svg(&format!("{}, out of place", name(&results.operation)), (800, 520), |area| {
        plot::times(area, &caption, &lines)
    })?;
    fs::write(path, picture).with_context(|| format!("--plot: cannot write {}", path.display()))
}
