//! The flags for a collective. The short ones and their long names are those of nccl-tests.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ArgAction::Set;
use clap::value_parser;
use symfuse::{Algorithm, ReduceOp};
use symfuse_harness::DataType;
use symfuse_harness::timing::Blocking;
use symfuse_support::operation::{Combine, Kind};

use crate::bench::machine::{Common, Footprint, Registration};
use crate::bench::values::{DATA_TYPES, Named, OPERATORS, Root, blocking, one_or_all, root, size, switch};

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
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "float", value_parser = one_or_all(DATA_TYPES))]
    pub data_types: &'static [Named<DataType>],

    /// The operator
    #[arg(short = 'o', long = "op", value_name = "OP", default_value = "sum", value_parser = one_or_all(OPERATORS))]
    pub operators: &'static [Named<Combine>],

    /// The root rank, where there is one, or all
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0", value_parser = root, allow_negative_numbers = true)]
    pub root: Root,

    /// Checked calls per size; 0 for none
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1)]
    pub checks: u32,

    #[command(flatten)]
    pub common: Common,

    /// Multiplies -g; each rank has a thread in any case
    #[arg(short = 't', long = "nthreads", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=128))]
    pub threads: u32,

    /// After each iteration or replay: 0 go on, 1 wait for the stream and then for all ranks, 2 only for the stream, 3 as 1
    /// with the wait for the ranks untimed
    #[arg(short = 'z', long, value_name = "MODE", default_value = "0", value_parser = blocking())]
    pub blocking: Blocking,

    /// Whose time to report: 0 rank 0's, 1 the mean, 2 the quickest rank's, 3 the slowest's
    #[arg(short = 'a', long, value_name = "MODE", default_value = "3", value_parser = value_parser!(u8).range(0..=3))]
    pub average: u8,

    #[command(flatten)]
    registration: Registration,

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

    /// Treat each run of this many ranks as a node [default: NCCL's LSA teams]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub ranks_per_node: Option<u32>,

    /// Threads per block [default: by size]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    pub block_threads: Option<u32>,

    /// Also draw time against size; if the file has contents, a number is added to the name
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

impl Args {
    /// Refuses flags that contradict each other.
    pub fn validate(&self, kind: Kind) -> Result<()> {
        let (min, max, gpus, ranks) = (self.min_bytes, self.max_bytes, self.common.placement.gpus, self.common.ranks());
        let (root, node) = (self.root.unwrap_or(0), self.ranks_per_node.unwrap_or(ranks));
        ensure!(gpus <= 128, "-t times -g is {gpus} GPUs; there can be up to 128");
        ensure!(min <= max, "-b is {min} bytes and -e is {max}; -b must not be above -e");
        ensure!(self.step_bytes > 0 || self.step_factor > 1, "-i is 0, so the size would never grow; raise -i or -f");
        ensure!(root < ranks, "-r is {root} and there are {ranks} ranks, numbered from 0");
        ensure!(ranks.is_multiple_of(node), "--ranks-per-node is {node}; it must divide the {ranks} ranks");
        let (algo, algorithm) = self.common.algo;
        ensure!(
            node == ranks || matches!(algorithm, Algorithm::Lsa | Algorithm::Pull),
            "--algo {algo} works within one node; leave out --ranks-per-node"
        );
        let sums = self.operators.iter().any(|(_, by)| matches!(by, Combine::Op(ReduceOp::Sum) | Combine::PreMulSum));
        ensure!(
            algorithm != Algorithm::Multimem || kind == Kind::AllReduce && sums,
            "--algo multimem does only an all-reduce that sums; change the operation or -o"
        );
        ensure!(
            kind != Kind::SendRecv || algorithm == Algorithm::Lsa && self.blocks.or(self.block_threads).is_none(),
            "NCCL does a send-recv; leave out --algo, -V and --block-threads"
        );
        Ok(())
    }

    pub fn footprint(&self, kind: Kind) -> Footprint {
        let (bytes, ranks) = (self.max_bytes as u128 + 8 * u128::from(self.unalign), self.common.ranks());
        let [sent, received] = kind.chunks(ranks as usize).map(|chunks| chunks as u128);
        let all_inputs = u128::from(ranks) * bytes * sent / sent.max(received);
        // A check has the result, what was there before, and what came.
        let (copies, per_process) = if self.checks > 0 { (3 * bytes, all_inputs) } else { (bytes, 0) };
        Footprint { flags: "-e, -u or --ranks", buffers: 2 * bytes, copies, per_process }
    }

    pub fn is_staged(&self) -> bool {
        self.registration.is_staged()
    }

    pub fn roots(&self, kind: Kind) -> Range<u32> {
        self.root.map_or(0..if kind.has_root() { self.common.ranks() } else { 1 }, |root| root..root + 1)
    }

    pub fn operators(&self, kind: Kind) -> &'static [Named<Combine>] {
        if kind.reduces() { self.operators } else { &[("none", Combine::Op(ReduceOp::Sum))] }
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
        (0..if self.cycles == 0 { u64::MAX } else { self.cycles.into() }).flat_map(|_| self.sizes())
    }

    /// The rows of one type and operator, without stepping through billions. `None` if they never end.
    pub fn row_count(&self, kind: Kind) -> Option<u64> {
        let sizes = match self.step_factor {
            1 => ((self.max_bytes - self.min_bytes) / self.step_bytes).saturating_add(1),
            _ => self.sizes().count(),
        };
        (self.cycles > 0).then(|| (sizes as u64).saturating_mul(u64::from(self.cycles) * self.roots(kind).len() as u64))
    }
}
