//! The `symfuse` command.

mod bench;
mod info;
mod norm;
mod operation;
mod plot;
#[cfg(feature = "cli-ptx")]
mod ptx;
mod reference;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use symfuse::Options;

/// Fused GPU communication kernels in Rust, over NCCL's symmetric memory.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The NCCL library to load [default: $SYMFUSE_NCCL, or libnccl.so.2 on the search path]
    #[arg(long, global = true, value_name = "FILE")]
    nccl: Option<PathBuf>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time and check a collective, with the flags and columns of nccl-tests
    Bench(Box<bench::Command>),
    /// Say what this machine supports, and why not
    Info,
    /// Write the PTX and the headers for CUDA programs
    #[cfg(feature = "cli-ptx")]
    Ptx(ptx::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let options = cli.nccl.into_iter().fold(Options::new(), Options::nccl_library);
    let outcome = match cli.command {
        Command::Bench(command) => command.run(options),
        Command::Info => info::run(&options),
        #[cfg(feature = "cli-ptx")]
        Command::Ptx(args) => ptx::run(&args),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen all it wants.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
