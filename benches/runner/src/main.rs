//! Measures symfuse against NCCL, with all ranks on GPU 0.
//!
//! NCCL reads its settings once per process, so each [job](job) is a child process.

mod all_reduce;
mod blocks;
mod job;
mod pattern;
#[path = "../../../src/bin/symfuse/plot.rs"]
mod plot;
mod plots;
mod report;
mod results;
mod rivals;
mod timing;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use symfuse::{Ptx, include_ptx};

use crate::job::Job;
use crate::results::Results;

static PTX: Ptx = include_ptx!("benchmarks");

/// Measures symfuse against NCCL's building blocks and `ncclAllReduce`, and prints the tables.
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
    AllReduce,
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
            measure(cli.only)?
        }
    };
    create_folder()?;
    print!("{}", report::tables(&results)?);
    fs::write(cli.out.join("results.json"), serde_json::to_string_pretty(&results)?)?;
    plots::draw(&results, &cli.out)
}

fn measure(only: Option<Part>) -> Result<Results> {
    let wanted = |job: &Job| only.is_none_or(|part| (part == Part::Blocks) == matches!(job, Job::Blocks));
    let (jobs, mut results) = (Job::all().filter(wanted).collect::<Vec<_>>(), Results::default());
    for (job, number) in jobs.iter().zip(1..) {
        eprintln!("[{number}/{}] {job}", jobs.len());
        results.add(job.run_in_child()?);
    }
    Ok(results)
}
