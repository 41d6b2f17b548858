mod batches;
mod collective;
pub mod files;
mod inert;
mod journal;
pub mod machine;
mod moe;
mod rms_norm;
pub mod values;
mod verdict;

use anyhow::{Context, Result};
pub use journal::NoReader;
use symfuse::Options;
use symfuse_support::operation::Kind;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, disable_help_subcommand = true)]
#[command(after_help = "Flags follow the operation's name.", args = inert::flags())]
pub struct Command {
    /// What to time
    #[arg(required = true)]
    operation: Option<Kind>,

    #[command(subcommand)]
    layer: Option<Layer>,

    #[command(flatten)]
    args: collective::Args,
}

#[derive(clap::Subcommand)]
enum Layer {
    /// Time and check the fused all-reduce, residual add and RMSNorm
    AllReduceRmsnorm(rms_norm::Args),
    /// Time and check a mixture of experts' dispatch and combine
    Moe(moe::Args),
}

impl Command {
    /// `matches` are this subcommand's.
    pub fn run(self, matches: &clap::ArgMatches, options: Options) -> Result<()> {
        match self.layer {
            Some(Layer::AllReduceRmsnorm(args)) => rms_norm::run(&args, options),
            Some(Layer::Moe(args)) => moe::run(&args, options),
            None => {
                inert::validate(matches)?;
                collective::run(self.operation.context("name an operation")?, self.args, options)
            }
        }
    }
}
