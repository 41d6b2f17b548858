//! The values that the flags of `symfuse bench` take.

use clap::ValueEnum;
use symfuse::{Algorithm, Collective};

use crate::operation::Kind;

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Name {
    #[default]
    #[value(alias = "all_reduce")]
    AllReduce,
    Broadcast,
    Reduce,
    #[value(alias = "all_gather")]
    AllGather,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
    #[value(alias = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
    #[value(alias = "sendrecv")]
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

pub fn size(text: &str) -> Result<usize, String> {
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

#[derive(Clone, Copy, PartialEq)]
pub enum Root {
    Rank(u32),
    All,
}

pub fn root(text: &str) -> Result<Root, &'static str> {
    match text {
        "all" | "-1" => Ok(Root::All),
        rank => rank.parse().map(Root::Rank).map_err(|_| "write a rank's number, or all"),
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Average {
    /// Rank 0's
    #[value(name = "0")]
    First,
    /// The mean
    #[value(name = "1")]
    Mean,
    /// The quickest rank's
    #[value(name = "2")]
    Min,
    /// The slowest rank's
    #[value(name = "3")]
    Max,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Blocking {
    /// Go on
    #[value(name = "0")]
    Never,
    /// Wait for the stream, and then for all ranks
    #[value(name = "1")]
    Barrier,
    /// Wait for the stream
    #[value(name = "2")]
    Wait,
    /// As 1, with the clock stopped while waiting for the ranks
    #[value(name = "3")]
    UntimedBarrier,
}

/// Whether the value of `-R` asks for windows.
pub fn is_window(text: &str) -> Result<bool, &'static str> {
    match text {
        "0" => Ok(false),
        "2" => Ok(true),
        _ => Err(
            "symfuse's kernels have no use for other registrations; give -R 0 for plain buffers or -R 2 for windows",
        ),
    }
}

pub fn switch(text: &str) -> Result<bool, &'static str> {
    ["0", "1"].iter().position(|&value| value == text).map(|at| at == 1).ok_or("write 0 or 1")
}

/// A value as it is written on the command line.
pub fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_else(|| "none".to_owned())
}
