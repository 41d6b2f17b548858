//! Measures symfuse against NCCL, with all ranks on GPU 0.
//!
//! NCCL reads its settings once per process, so each [job] is a child process.

mod blocks;
mod collectives;
mod first_call;
mod job;
#[path = "../../../src/bin/symfuse/operation.rs"]
#[allow(dead_code, reason = "the command uses the rest")]
mod operation;
mod pattern;
#[path = "../../../src/bin/symfuse/plot.rs"]
mod plot;
mod plots;
#[path = "../../../src/bin/symfuse/reference.rs"]
#[allow(dead_code, reason = "the command uses the rest")]
mod reference;
mod report;
mod results;
mod rivals;
mod setting;
mod shapes;
mod timing;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use symfuse::{Ptx, include_ptx};

use crate::job::{Job, Started};
use crate::results::Results;

/// How many jobs start together.
const BATCH: usize = 10;

static PTX: Ptx = include_ptx!("benchmarks");

/// Measures symfuse against NCCL's building blocks and collectives, and prints the tables.
#[derive(Parser)]
struct Cli {
    /// The folder for results.json and the plots
    #[arg(long, value_name = "FOLDER", default_value = "results")]
    out: PathBuf,

    /// Measure one part only
    #[arg(long)]
    only: Option<Part>,

    /// Measure nothing, and make the tables and plots of an earlier results.json
    #[arg(long, value_name = "FILE", conflicts_with = "only")]
    from: Option<PathBuf>,

    /// Run this one job, and print its results as JSON
    #[arg(long, hide = true)]
    job: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Blocks,
    Linked,
    Collectives,
}

impl Part {
    fn of(job: &Job) -> Self {
        match job {
            Job::Blocks => Self::Blocks,
            Job::Linked => Self::Linked,
            Job::FirstCall | Job::Collectives { .. } => Self::Collectives,
        }
    }
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    if let Some(job) = &cli.job {
        println!("{}", serde_json::to_string(&serde_json::from_str::<Job>(job)?.run_here()?)?);
        return Ok(());
    }
    let create_folder =
        || fs::create_dir_all(&cli.out).with_context(|| format!("--out: cannot create {}", cli.out.display()));
    let results = match &cli.from {
        Some(file) => {
            let read = || anyhow::Ok(serde_json::from_slice(&fs::read(file)?)?);
            read().with_context(|| format!("--from: cannot read results from {}", file.display()))?
        }
        None => {
            symfuse::gpus()?;
            create_folder()?;
            measure(cli.only, &cli.out.join("results.json"))?
        }
    };
    create_folder()?;
    print!("{}", report::tables(&results)?);
    plots::draw(&results, &cli.out)
}

/// `file` is written after each job, so a failure loses none before it.
fn measure(only: Option<Part>, file: &Path) -> Result<Results> {
    let wanted = |job: &Job| only.is_none_or(|part| part == Part::of(job));
    let (jobs, mut results) = (Job::all().filter(wanted).collect::<Vec<_>>(), Results::default());
    for (batch, first) in jobs.chunks(BATCH).zip((1..).step_by(BATCH)) {
        let mut batch = batch.iter().map(Job::start).collect::<Result<Vec<_>>>()?;
        batch.iter_mut().try_for_each(Started::await_ready)?;
        for (started, number) in batch.into_iter().zip(first..) {
            eprintln!("[{number}/{}] {}", jobs.len(), started.job);
            results.add(started.run()?);
            fs::write(file, serde_json::to_string_pretty(&results)?)?;
        }
    }
    Ok(results)
}
