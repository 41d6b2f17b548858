//! The flags of `symfuse bench`. The short ones and their long names are those of nccl-tests.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ArgAction::Set;
use clap::{ValueEnum, value_parser};
use symfuse::ReduceOp;

use super::inert::InertFlags;
use super::machine::{Appetite, Deadline};
use super::values::{
    Algo, Average, BackendChoice, Blocking, DataType, Name, Op, Rival, Root, is_window, name, root, size, switch,
};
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

#[derive(Clone, clap::Args)]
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

    /// Timed iterations per size
    #[arg(short = 'n', long = "iters", value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub iterations: u32,

    /// Calls per iteration
    #[arg(short = 'm', long = "agg_iters", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub calls_per_iteration: u32,

    /// How many times to go through the sizes; 0 for until interrupted
    #[arg(short = 'N', long = "run_cycles", value_name = "N", default_value_t = 1)]
    pub cycles: u32,

    /// Untimed calls before the timed ones; a first one always loads the kernels
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 1)]
    pub warm_ups: u32,

    /// The element type
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float")]
    pub data_type: DataType,

    /// The operator
    #[arg(short = 'o', long, default_value = "sum")]
    pub op: Op,

    /// The root rank, where there is one, or all
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0", value_parser = root, allow_negative_numbers = true)]
    pub root: Root,

    /// Checked calls per size; 0 for none
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1)]
    pub checks: u32,

    /// How many GPUs to use
    #[arg(short = 'g', long = "ngpus", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=128))]
    gpus: u32,

    /// Multiplies -g; each rank has a thread in any case
    #[arg(short = 't', long = "nthreads", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=128))]
    threads: u32,

    /// What a rank does after each iteration, or each replay of a graph
    #[arg(short = 'z', long, value_name = "MODE", default_value = "0")]
    pub blocking: Blocking,

    /// Whose time to report
    #[arg(short = 'a', long, value_name = "MODE", default_value = "3")]
    pub average: Average,

    /// 0 for plain buffers, which are staged, or 2 for windows
    #[arg(short = 'R', long = "local_register", value_name = "0|2", default_value = "2", value_parser = is_window, action = Set)]
    windows: bool,

    /// 1 shows the time to enqueue a call in place of the time to finish it
    #[arg(short = 'C', long = "report_cputime", value_name = "0|1", default_value = "0", value_parser = switch, action = Set)]
    pub shows_cpu_time: bool,

    /// 1 adds the time of day to each row
    #[arg(short = 'S', long = "report_timestamps", value_name = "0|1", default_value = "0", value_parser = switch, action = Set)]
    pub shows_timestamps: bool,

    /// 1 adds the memory of a rank's buffers and of symfuse's scratch to the footer
    #[arg(short = 'M', long = "memory", value_name = "0|1", default_value = "0", value_parser = switch, action = Set)]
    pub shows_memory: bool,

    /// Capture the timed calls in a graph and replay it this many times; 0 to launch them one by one
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value_t = 0)]
    pub graph_replays: u32,

    /// Blocks per rank [default: by size]
    #[arg(short = 'V', long = "device_cta_count", value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    pub blocks: Option<u32>,

    /// Shift both buffers by this many elements
    #[arg(short = 'u', long = "unalign", value_name = "N", default_value_t = 0)]
    pub unalign: u32,

    #[command(flatten)]
    pub deadline: Deadline,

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

    /// The same as -R 0
    #[arg(long, overrides_with = "windows")]
    staged: bool,

    /// Also time NCCL's own call on the same buffers
    #[arg(long)]
    pub vs: Option<Rival>,

    /// Also draw time against size; if the file has contents, a number is added to the name
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,

    #[command(flatten)]
    inert: InertFlags,
}

impl Args {
    /// Takes the ranks from a launcher that has started `size` processes.
    pub fn adopt_launcher(&mut self, size: u32) -> Result<()> {
        ensure!(
            self.ranks.is_none() && self.gpus() == 1 && self.backend != BackendChoice::Cpu,
            "each of the launcher's {size} processes is one rank on one GPU; leave out --ranks, -g, -t and --backend"
        );
        self.ranks = Some(size);
        Ok(())
    }

    /// Refuses flags that contradict each other.
    pub fn validate(&self, operation: Name) -> Result<()> {
        let (min, max, gpus) = (self.min_bytes, self.max_bytes, self.gpus());
        self.inert.validate()?;
        ensure!(gpus <= 128, "-t times -g is {gpus} GPUs; there can be up to 128");
        ensure!(min <= max, "-b is {min} bytes and -e is {max}; -b must not be above -e");
        ensure!(self.step_bytes > 0 || self.step_factor > 1, "-i is 0, so the size would never grow; raise -i or -f");
        if let Root::Rank(root) = self.root {
            ensure!(root < self.ranks(), "-r is {root} and there are {} ranks, numbered from 0", self.ranks());
        }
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

    pub fn appetite(&self, kind: Kind) -> Appetite {
        let (bytes, ranks) = (self.max_bytes as u128 + 8 * u128::from(self.unalign), self.ranks());
        let [sent, received] = kind.blocks(ranks as usize).map(|blocks| blocks as u128);
        let all_inputs = u128::from(ranks) * bytes * sent / sent.max(received);
        // A check has the result, what was there before, and what came.
        let (copies, per_process) = if self.checks > 0 { (3 * bytes, all_inputs) } else { (bytes, 0) };
        Appetite { flags: "-e, -u or --ranks", buffers: 2 * bytes, copies, per_process }
    }

    pub fn gpus(&self) -> u32 {
        self.gpus * self.threads
    }

    pub fn ranks(&self) -> u32 {
        self.ranks.unwrap_or(self.gpus())
    }

    pub fn is_staged(&self) -> bool {
        self.staged || !self.windows
    }

    pub fn roots(&self, kind: Kind) -> Range<u32> {
        match self.root {
            Root::Rank(root) => root..root + 1,
            Root::All => 0..if kind.has_root() { self.ranks() } else { 1 },
        }
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |&size: &usize| match self.step_factor {
            1 => size.checked_add(self.step_bytes),
            factor => size.checked_mul(factor as usize).map(|next| next.max(1)),
        };
        std::iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= self.max_bytes)
    }

    /// The sizes, once for each cycle.
    pub fn cycled_sizes(&self) -> impl Iterator<Item = usize> {
        let cycles = if self.cycles == 0 { u64::MAX } else { self.cycles.into() };
        (0..cycles).flat_map(|_| self.sizes())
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

    /// How many [`cycled_sizes`](Self::cycled_sizes) there are, without stepping through billions. `None` if they never end.
    pub fn size_count(&self) -> Option<u64> {
        let once = if self.step_factor > 1 {
            self.sizes().count() as u64
        } else {
            (((self.max_bytes - self.min_bytes) / self.step_bytes) as u64).saturating_add(1)
        };
        (self.cycles > 0).then(|| once.saturating_mul(self.cycles.into()))
    }
}
