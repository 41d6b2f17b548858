//! The flags of `symfuse bench all-reduce-rmsnorm`.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};

use crate::bench::machine::{Appetite, Deadline};
use crate::bench::values::{Algo, BackendChoice, Rival};
use crate::norm::{Fp8, Shape};

#[derive(clap::Args)]
pub struct Args {
    /// The numbers of tokens [default: powers of two up to 4096, or up to 4 on the CPU]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    pub tokens: Vec<u32>,

    /// The hidden sizes
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "4096,8192", value_parser = value_parser!(u32).range(1..=32768))]
    pub hidden: Vec<u32>,

    /// The element type
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "bfloat16")]
    pub data_type: DataType,

    /// Quantise the output, with this kind of scale
    #[arg(long, value_name = "SCALE")]
    pub fp8: Option<Scale>,

    /// How many GPUs to use
    #[arg(short = 'g', long = "ngpus", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=128))]
    pub gpus: u32,

    /// How many ranks, dealt out to the GPUs in turn [default: one per GPU]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=128))]
    pub ranks: Option<u32>,

    /// Where to run; auto takes the CPU only if there is no GPU
    #[arg(long, default_value = "auto")]
    pub backend: BackendChoice,

    /// The algorithm; lsa picks one-shot, two-shot or pull by size
    #[arg(long, default_value = "lsa")]
    pub algo: Algo,

    /// Also time ncclAllReduce at its best setting, followed by the add-and-norm kernel
    #[arg(long)]
    pub vs: Option<Rival>,

    #[command(flatten)]
    pub deadline: Deadline,

    /// Also write the results as JSON; if the file has contents, a number is added to the name
    #[arg(short = 'J', long = "output_file", value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// Time only NCCL, with the environment's setting, when told to on standard input
    #[arg(long, hide = true)]
    pub as_rival: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DataType {
    Half,
    Bfloat16,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Scale {
    Static,
    PerToken,
}

impl Args {
    pub fn ranks(&self) -> u32 {
        self.ranks.unwrap_or(self.gpus)
    }

    /// The default numbers of tokens fit any machine.
    pub fn appetite(&self) -> Appetite {
        let most = |values: &[u32]| u128::from(values.iter().copied().max().unwrap_or(1));
        let bytes = 2 * most(&self.tokens) * most(&self.hidden);
        Appetite { flags: "--tokens, --hidden or --ranks", buffers: 6 * bytes, copies: 4 * bytes, per_process: 0 }
    }

    pub fn shapes(&self, on_gpu: bool) -> Vec<Shape> {
        let usual: Vec<_> = (0..=if on_gpu { 12 } else { 2 }).map(|power| 1 << power).collect();
        let tokens = if self.tokens.is_empty() { &usual } else { &self.tokens };
        let fp8 = self.fp8.map(|scale| match scale {
            Scale::Static => Fp8::Static,
            Scale::PerToken => Fp8::PerToken,
        });
        let of = |&hidden: &u32| {
            tokens.iter().map(move |&tokens| Shape { tokens: tokens as usize, hidden: hidden as usize, fp8 })
        };
        self.hidden.iter().flat_map(of).collect()
    }
}
