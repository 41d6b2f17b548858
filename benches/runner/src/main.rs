//! Measures symfuse against NCCL and FlashInfer, with all ranks on GPU 0.

mod cases;
mod job;
mod measure;
mod report;
mod results;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;

use crate::job::{Job, Part};
use crate::results::Results;

/// Measures symfuse against NCCL's primitives and collectives and against FlashInfer, and prints the tables.
#[derive(Parser)]
struct Cli {
    /// The folder for results.json and the plots
    #[arg(long, value_name = "FOLDER", default_value = "results")]
    out: PathBuf,

    /// Measure one part only
    #[arg(long)]
    only: Option<Part>,

    /// Of the collectives, inference and moe, time only symfuse's, for a quick comparison between builds
    #[arg(long)]
    symfuse_only: bool,

    /// Measure nothing, and make the tables and plots of an earlier results.json
    #[arg(long, value_name = "FILE", conflicts_with_all = ["only", "symfuse_only"])]
    from: Option<PathBuf>,

    /// Run this one job when told to on standard input, and print its results as JSON
    #[arg(long, hide = true)]
    job: Option<usize>,
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    let jobs = Job::all(cli.only, !cli.symfuse_only);
    if let Some(job) = cli.job {
        return jobs.get(job).context("--job: there is no such job")?.serve();
    }
    let out = &cli.out;
    let create_folder = || fs::create_dir_all(out).with_context(|| format!("--out: cannot create {}", out.display()));
    let results = match &cli.from {
        Some(file) => {
            let read = || Results::from_json(&fs::read_to_string(file)?);
            read().with_context(|| format!("--from: cannot read results from {}", file.display()))?
        }
        None => {
            symfuse::gpus()?;
            create_folder()?;
            job::run(&jobs, &out.join("results.json"))?
        }
    };
    create_folder()?;
    print!("{}", report::tables(&results));
    report::draw(&results, out)
}
