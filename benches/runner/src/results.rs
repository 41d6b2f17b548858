//! What was measured, as `results.json` holds it.

use serde::{Deserialize, Serialize};

use crate::pattern::Element;
use crate::shapes::Op;

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub card: String,
    pub nccl: String,
    pub blocks: Vec<BlockCall>,
    pub collectives: Vec<CollectiveCall>,
    /// The host's time to enqueue one call.
    pub enqueues: Vec<CollectiveCall>,
    pub ceilings: Vec<Ceiling>,
    pub first_call_seconds: Option<f64>,
}

/// Microseconds per call, over the samples.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Micros {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// Aligned, on 16 blocks.
    Aligned,
    /// Aligned, on four blocks per multiprocessor.
    FullGrid,
    /// The destinations are off by one element, on 16 blocks.
    Skewed,
    /// Aligned buffers of 16 MiB, on 16 blocks.
    Medium,
    /// The same on 256 blocks.
    MediumWideGrid,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockKernel {
    Symfuse,
    SymfuseHalfUnroll,
    SymfuseBulk,
    /// Called from C++, through `symfuse_device.ptx`.
    SymfuseLinked,
    NcclHalfUnroll,
    NcclDefaultUnroll,
    NcclDoubleUnroll,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    pub layout: Layout,
    pub element: Element,
    pub sources: u32,
    pub destinations: u32,
}

#[derive(Serialize, Deserialize)]
pub struct BlockCall {
    pub cell: Cell,
    pub kernel: BlockKernel,
    /// Read plus written.
    pub bytes: u64,
    pub micros: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contender {
    /// With its default options.
    Symfuse,
    SymfuseStaged,
    /// With one algorithm for all sizes, to check the tuning table.
    SymfuseForced,
    /// The all-reduce made of NCCL's C++ blocks.
    NcclBlocks,
    /// NCCL's own call, on any buffers.
    Nccl,
    NcclPlain,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub op: Op,
    pub ranks: u32,
    pub element: Element,
    pub bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub struct CollectiveCall {
    pub message: Message,
    pub contender: Contender,
    /// The algorithm, grid or environment.
    pub setting: String,
    pub micros: Micros,
}

/// The limits of the card, with this many ranks.
#[derive(Serialize, Deserialize)]
pub struct Ceiling {
    pub ranks: u32,
    /// The driver's copy of the largest message, for one rank.
    pub copy: Micros,
    /// An empty kernel on every rank.
    pub launch: Micros,
}

impl BlockCall {
    pub fn gigabytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.micros.median / 1e3
    }
}

impl Results {
    pub fn add(&mut self, other: Self) {
        (self.card, self.nccl) = (other.card, other.nccl);
        self.blocks.extend(other.blocks);
        self.collectives.extend(other.collectives);
        self.enqueues.extend(other.enqueues);
        self.ceilings.extend(other.ceilings);
        self.first_call_seconds = self.first_call_seconds.or(other.first_call_seconds);
    }

    pub fn has(&self, layout: Layout) -> bool {
        self.blocks.iter().any(|call| call.cell.layout == layout)
    }

    /// The best GB/s of any of `kernels`, or NaN if none was measured.
    pub fn rate(&self, cell: Cell, kernels: &[BlockKernel]) -> f64 {
        let calls = self.blocks.iter().filter(|call| call.cell == cell && kernels.contains(&call.kernel));
        calls.map(BlockCall::gigabytes_per_second).fold(f64::NAN, f64::max)
    }

    /// The time at the contender's best setting, or NaN if it was not measured.
    pub fn time(&self, message: Message, contender: Contender) -> f64 {
        best_time(&self.collectives, message, contender)
    }

    /// The messages that symfuse was timed on.
    pub fn messages(&self, op: Op) -> impl Iterator<Item = Message> {
        self.collectives
            .iter()
            .filter(move |call| (call.contender, call.message.op) == (Contender::Symfuse, op))
            .map(|call| call.message)
    }
}

pub fn best_time(calls: &[CollectiveCall], message: Message, contender: Contender) -> f64 {
    let counts = |timed| timed == contender || (timed, contender) == (Contender::NcclPlain, Contender::Nccl);
    let calls = calls.iter().filter(|call| call.message == message && counts(call.contender));
    calls.map(|call| call.micros.median).fold(f64::NAN, f64::min)
}
