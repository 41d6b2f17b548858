//! The flags of `symfuse bench`. The short ones and their long names are those of nccl-tests.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use symfuse::{Algorithm, Collective, ReduceOp};

use super::machine::Appetite;
use crate::operation::{Combine, Kind};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, disable_help_subcommand = true)]
#[command(after_help = "Flags follow the operation's name.")]
pub struct Command {
    /// What to time
    #[arg(required = true)]
    pub operation: Option<Name>,

    #[command(subcommand)]
    pub fused: Option<Fused>,

    #[command(flatten)]
    pub args: Args,
}

#[derive(clap::Subcommand)]
pub enum Fused {
    /// Time and check the fused all-reduce, residual add and RMSNorm
    AllReduceRmsnorm(super::rms_norm::Args),
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Name {
    #[default]
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    SendRecv,
}

impl Name {
    pub fn kind(self) -> Kind {
        Kind::Collective(match self {
            Self::AllReduce => Collective::AllReduce,
            Self::Broadcast => Collective::Broadcast,
            Self::Reduce => Collective::Reduce,
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::AllToAll => Collective::AllToAll,
            Self::Gather => Collective::Gather,
            Self::Scatter => Collective::Scatter,
            Self::SendRecv => return Kind::SendRecv,
        })
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// The first size in bytes; K, M and G are binary
    #[arg(short = 'b', long = "minbytes", value_name = "SIZE", default_value = "32M", value_parser = size)]
    pub min_bytes: usize,

    /// The largest size in bytes
    #[arg(short = 'e', long = "maxbytes", value_name = "SIZE", default_value = "32M", value_parser = size)]
    pub max_bytes: usize,

    /// What is added to the size at each step
    #[arg(short = 'i', long = "stepbytes", value_name = "SIZE", default_value = "1M", value_parser = size)]
    pub step_bytes: usize,

    /// What the size is multiplied by at each step, if above 1
    #[arg(short = 'f', long = "stepfactor", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub step_factor: u32,

    /// Timed calls per size
    #[arg(short = 'n', long = "iters", value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub iterations: u32,

    /// Untimed calls before them; a first one always loads the kernels
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 1)]
    pub warm_ups: u32,

    /// The element type
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float")]
    pub data_type: DataType,

    /// The operator
    #[arg(short = 'o', long, default_value = "sum")]
    pub op: Op,

    /// The root rank, where there is one
    #[arg(short = 'r', long, value_name = "RANK", default_value_t = 0)]
    pub root: u32,

    /// Checked calls per size; 0 for none
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1)]
    pub checks: u32,

    /// How many GPUs to use
    #[arg(short = 'g', long = "ngpus", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=128))]
    pub gpus: u32,

    /// Capture the timed calls in a graph and replay it this many times; 0 to launch them one by one
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value_t = 0)]
    pub graph_replays: u32,

    /// Blocks per rank [default: by size]
    #[arg(short = 'V', long = "device_cta_count", value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    pub blocks: Option<u32>,

    /// Shift both buffers by this many elements
    #[arg(short = 'u', long = "unalign", value_name = "N", default_value_t = 0)]
    pub unalign: u32,

    /// Give up after waiting this long for a rank; 0 for the default of two minutes
    #[arg(short = 'T', long, value_name = "SECONDS", default_value_t = 0)]
    pub timeout: u32,

    /// Also write the results as JSON; if the file has contents, a number is added to the name
    #[arg(short = 'J', long = "output_file", value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// How many ranks, dealt out to the GPUs in turn [default: one per GPU]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=128))]
    pub ranks: Option<u32>,

    /// Treat each run of this many ranks as a node [default: NCCL's LSA teams]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub ranks_per_node: Option<u32>,

    /// Where to run; auto takes the CPU only if there is no GPU
    #[arg(long, default_value = "auto")]
    pub backend: BackendChoice,

    /// Threads per block [default: by size]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    pub block_threads: Option<u32>,

    /// The algorithm; lsa picks one-shot, two-shot or pull by size
    #[arg(long, default_value = "lsa")]
    pub algo: Algo,

    /// Treat the buffers as plain ones, which are staged
    #[arg(long)]
    pub staged: bool,

    /// Also time NCCL's own call on the same buffers
    #[arg(long)]
    pub vs: Option<Rival>,

    /// Also draw time against size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

fn size(text: &str) -> Result<usize, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    bytes.map(|bytes| bytes as usize).map_err(|_| "write a size such as 4096, 64K, 0.5M or 1GiB".to_owned())
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DataType {
    Int8,
    Uint8,
    Int16,
    Uint16,
    Int32,
    Uint32,
    Int64,
    Uint64,
    Half,
    Float,
    Double,
    Bfloat16,
    F8e4m3,
    F8e5m2,
    All,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Op {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    Mulsum,
    All,
    /// For an operation that only copies
    #[value(skip)]
    None,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum BackendChoice {
    Auto,
    Gpu,
    Cpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Algo {
    Lsa,
    OneShot,
    TwoShot,
    Pull,
    Multimem,
}

impl Algo {
    pub fn algorithm(self) -> Algorithm {
        match self {
            Self::Lsa => Algorithm::Lsa,
            Self::OneShot => Algorithm::OneShot,
            Self::TwoShot => Algorithm::TwoShot,
            Self::Pull => Algorithm::Pull,
            Self::Multimem => Algorithm::Multimem,
        }
    }

    /// What `--algo` calls `algorithm`.
    pub fn name_of(algorithm: Algorithm) -> String {
        Self::value_variants().iter().find(|algo| algo.algorithm() == algorithm).map(name).unwrap_or_default()
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Rival {
    Nccl,
}

/// A value as it is written on the command line.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_else(|| "none".to_owned())
}

impl Args {
    /// Takes the ranks from a launcher that has started `size` processes.
    pub fn adopt_launcher(&mut self, size: u32) -> Result<()> {
        ensure!(
            self.ranks.is_none() && self.gpus == 1 && self.backend != BackendChoice::Cpu,
            "each of the launcher's {size} processes is one rank on one GPU; leave out --ranks, -g and --backend"
        );
        self.ranks = Some(size);
        Ok(())
    }

    /// Refuses flags that contradict each other.
    pub fn validate(&self, operation: Name) -> Result<()> {
        let (min, max, gpus) = (self.min_bytes, self.max_bytes, self.gpus);
        ensure!(min <= max, "-b is {min} bytes and -e is {max}; -b must not be above -e");
        ensure!(self.step_bytes > 0 || self.step_factor > 1, "-i is 0, so the size would never grow; raise -i or -f");
        ensure!(self.plot.is_none() || self.plot != self.json, "-J and --plot name the same file; give each its own");
        ensure!(self.root < self.ranks(), "-r is {} and there are {} ranks, numbered from 0", self.root, self.ranks());
        ensure!(self.ranks() >= gpus, "--ranks {} leaves some of the {gpus} GPUs of -g idle; lower -g", self.ranks());
        let (ranks, node) = (self.ranks(), self.ranks_per_node.unwrap_or(self.ranks()));
        ensure!(ranks.is_multiple_of(node), "--ranks-per-node is {node}; it must divide the {ranks} ranks");
        let (algo, by_default) = (name(&self.algo), self.algo == Algo::Lsa);
        ensure!(
            node == ranks || by_default || self.algo == Algo::Pull,
            "--algo {algo} works within one node; leave out --ranks-per-node"
        );
        ensure!(
            self.algo != Algo::Multimem
                || operation == Name::AllReduce && matches!(self.op, Op::Sum | Op::Mulsum | Op::All),
            "--algo multimem does only an all-reduce that sums; change the operation or -o"
        );
        ensure!(
            operation != Name::SendRecv || by_default && self.blocks.is_none() && self.block_threads.is_none(),
            "NCCL does a send-recv; leave out --algo, -V and --block-threads"
        );
        Ok(())
    }

    pub fn appetite(&self) -> Appetite {
        let bytes = self.max_bytes as u128 + 8 * u128::from(self.unalign);
        // A check has the input, the result, what was there before, and what came.
        Appetite {
            flags: "-e, -u or --ranks",
            buffers: 2 * bytes,
            copies: if self.checks > 0 { 4 * bytes } else { bytes },
        }
    }

    pub fn ranks(&self) -> u32 {
        self.ranks.unwrap_or(self.gpus)
    }

    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |&size: &usize| match self.step_factor {
            1 => size.checked_add(self.step_bytes),
            factor => size.checked_mul(factor as usize).map(|next| next.max(1)),
        };
        std::iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= self.max_bytes)
    }

    pub fn data_types(&self) -> impl Iterator<Item = DataType> {
        let wanted =
            |data_type: &DataType| *data_type != DataType::All && [*data_type, DataType::All].contains(&self.data_type);
        DataType::value_variants().iter().copied().filter(wanted)
    }

    pub fn ops(&self, kind: Kind) -> impl Iterator<Item = (Op, Combine)> {
        let plain = [
            (Op::Sum, ReduceOp::Sum),
            (Op::Prod, ReduceOp::Product),
            (Op::Max, ReduceOp::Max),
            (Op::Min, ReduceOp::Min),
            (Op::Avg, ReduceOp::Average),
            (Op::None, ReduceOp::Sum),
        ];
        let all = plain.map(|(op, by)| (op, Combine::Op(by))).into_iter().chain([(Op::Mulsum, Combine::PreMulSum)]);
        all.filter(
            move |&(op, _)| {
                if kind.reduces() { op != Op::None && [op, Op::All].contains(&self.op) } else { op == Op::None }
            },
        )
    }

    /// How many sizes there are, without stepping through billions.
    pub fn size_count(&self) -> u64 {
        if self.step_factor > 1 {
            self.sizes().count() as u64
        } else {
            (((self.max_bytes - self.min_bytes) / self.step_bytes) as u64).saturating_add(1)
        }
    }
}
