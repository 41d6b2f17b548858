//! What is measured, and by whom, under the names that `results.json` has for it.

use serde::{Deserialize, Serialize};
use symfuse::{F8E4M3, bf16};
use symfuse_harness::{Case, DataType};
use symfuse_support::operation::Kind;

pub const RANKS: [u32; 3] = [2, 4, 8];
pub const SMALLEST: usize = 1 << 10;
pub const LARGEST: usize = 256 << 20;
/// A primitive's numbers of sources and of destinations.
pub const SHAPES: [(u32, u32); 6] = [(1, 1), (2, 1), (6, 1), (8, 1), (1, 8), (8, 8)];
/// In these a buffer is more than twice the L2 cache.
pub const LAYOUTS: [Layout; 3] = [Layout::Aligned, Layout::FullGrid, Layout::Skewed];
/// In these a linked call is compared with an inlined one.
pub const LINKED_LAYOUTS: [Layout; 2] = [Layout::Medium, Layout::MediumWideGrid];
pub const ELEMENTS: [Element; 4] = [Element::F32, Element::Bf16, Element::E4m3, Element::I8];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Element {
    F32,
    Bf16,
    E4m3,
    I8,
}

impl Element {
    pub fn data_type(self) -> DataType {
        [DataType::of::<f32>, DataType::of::<bf16>, DataType::of::<F8E4M3>, DataType::of::<i8>][self as usize]()
    }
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

/// One call of a primitive.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    pub layout: Layout,
    pub element: Element,
    pub sources: u32,
    pub destinations: u32,
}

/// The cells of one element in one layout.
pub fn row(layout: Layout, element: Element) -> [Cell; 6] {
    SHAPES.map(|(sources, destinations)| Cell { layout, element, sources, destinations })
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Primitive {
    Symfuse,
    SymfuseHalfUnroll,
    SymfuseBulk,
    /// Called from C++, through `symfuse_device.ptx`.
    SymfuseLinked,
    NcclHalfUnroll,
    NcclDefaultUnroll,
    NcclDoubleUnroll,
}

/// One call of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub op: Kind,
    pub ranks: u32,
    pub element: Element,
    pub bytes: usize,
}

impl Message {
    pub fn case(self) -> Case {
        Case::new(self.op.summing(), self.ranks, self.bytes, self.element.data_type().bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Contender {
    /// With its default options, on windows.
    Symfuse,
    #[serde(rename = "symfuse_staged")]
    SymfusePlain,
    /// With one algorithm for all sizes, to check the tuning table.
    SymfuseForced,
    /// The all-reduce made of NCCL's C++ primitives.
    #[serde(rename = "nccl_blocks")]
    NcclPrimitives,
    /// NCCL's own call, on any buffers.
    Nccl,
    NcclPlain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerOp {
    AllReduce,
    /// The all-reduce, the residual and the RMSNorm.
    Norm,
}

/// The call that ends a tensor-parallel layer, on `bf16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Layer {
    pub op: LayerOp,
    pub ranks: u32,
    pub hidden: usize,
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerContender {
    /// symfuse's C API, on each kind of buffer.
    Windows,
    Plain,
    FlashinferOneShot,
    /// It lets the next kernel start early.
    FlashinferOneShotEarly,
    FlashinferTwoShot,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoeContender {
    /// symfuse's C API, with the rows in each kind of buffer.
    Windows,
    Plain,
    Flashinfer,
    /// Each of its kernels may start early.
    FlashinferEarly,
    /// The ceiling: a copy of memory that is far larger than the cache.
    Copy,
}
