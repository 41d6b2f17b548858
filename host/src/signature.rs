//! What all ranks must agree on in a call, as kernels carry it and as an error tells it.

use std::fmt::{self, Write};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bytemuck::{Pod, Zeroable, must_cast};
use symfuse_kernels::abi::{SIGNATURE_WORDS, Signature};

use crate::Error;
use crate::element::{ELEMENTS, ElementType};

/// The first eight are in the order of [`Collective`](crate::Collective).
const OPERATIONS: [&str; 10] = [
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "all_reduce_rms_norm",
    "reduce_scatter_scaled",
];
pub(crate) const RMS_NORM: u8 = 8;
pub(crate) const SCALED_SUM: u8 = 9;

/// In the order of [`ReduceOp`](crate::ReduceOp).
const OPERATORS: [&str; 6] = ["Sum", "Product", "Min", "Max", "Average", "PreMulSum"];
pub(crate) const PRE_MUL_SUM: u8 = 5;

/// In the order of [`Algorithm`](crate::Algorithm).
pub(crate) const ALGORITHMS: [&str; 6] = ["Lsa", "OneShot", "TwoShot", "Pull", "Multimem", "Nccl"];

/// In place of an index: the call has no such thing.
pub(crate) const NONE: u8 = u8::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Description {
    pub operation: u8,
    pub element: u8,
    pub operator: u8,
    pub algorithm: u8,
    /// A root is of this node, so it is small.
    pub root: u16,
    /// The length of an RMSNorm's rows, or the [index](index_of) of the type that a scaled sum is cast to.
    pub fused: u16,
    /// Those in a block.
    pub bytes: u64,
    /// The buffer that peers may load from, and the one that they may store to.
    pub buffers: [Spot; 2],
}

/// Where a buffer is. Zero is no buffer that matters.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub(crate) struct Spot(u64);

impl Spot {
    pub const PLAIN: Self = Self(1);
    const IN_WINDOW: u64 = 2;
    /// The place is a block further on with each rank, as one side of a gather or a scatter in place is.
    const DRIFTS: u64 = 4;
    const FLAG_BITS: u32 = 3;
    const OFFSET_BITS: u32 = 40;

    /// Only the low bits of the window's number count.
    pub fn in_window(number: u32, offset: u64, drifts: bool) -> Self {
        let place = (u64::from(number) << Self::OFFSET_BITS) | (offset % (1 << Self::OFFSET_BITS));
        Self(place << Self::FLAG_BITS | Self::IN_WINDOW | if drifts { Self::DRIFTS } else { 0 })
    }
}

impl fmt::Display for Spot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::PLAIN {
            return f.write_str("a plain buffer");
        }
        let (place, in_place) = (self.0 >> Self::FLAG_BITS, if self.0 & Self::DRIFTS != 0 { " in place" } else { "" });
        write!(f, "byte {} of window {}{in_place}", place % (1 << Self::OFFSET_BITS), place >> Self::OFFSET_BITS)
    }
}

pub(crate) fn index_of(element: ElementType) -> u8 {
    ELEMENTS.iter().position(|known| *known == element).map_or(NONE, |index| index as u8)
}

impl Description {
    /// A call that has no operator, root or buffer yet.
    pub fn of(operation: u8, element: ElementType, bytes: u64) -> Self {
        let element = index_of(element);
        Self { operation, element, operator: NONE, algorithm: NONE, root: u16::MAX, bytes, ..Self::zeroed() }
    }

    pub fn sign(self) -> Signature {
        // An empty call touches no buffer.
        let words = must_cast(if self.bytes == 0 { Self { buffers: Default::default(), ..self } } else { self });
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(words) as u32;
        Signature { words, hash: hash.max(1), reserved: 0 }
    }

    fn first_difference(&self, other: &Self) -> &'static str {
        let differences = [
            (self.operation != other.operation, "operation"),
            (self.element != other.element, "type"),
            (self.fused != other.fused, if self.operation == RMS_NORM { "hidden size" } else { "type" }),
            (self.bytes != other.bytes, "count"),
            (self.operator != other.operator, "operator"),
            (self.root != other.root, "root"),
            (self.algorithm != other.algorithm, "algorithm"),
        ];
        differences.into_iter().find(|&(differs, _)| differs).map_or("buffer", |(_, what)| what)
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |names: &[&'static str], index: u8| names.get(usize::from(index)).copied();
        let (unit, bytes) = ELEMENTS.get(usize::from(self.element)).map_or(("bytes", 1), |of| (of.name, of.bytes));
        let mut details = String::new();
        match (self.operation, ELEMENTS.get(usize::from(self.fused))) {
            (RMS_NORM, _) => write!(details, ", rows of {}", self.fused)?,
            (SCALED_SUM, Some(cast)) => write!(details, " as {}", cast.name)?,
            _ => {}
        }
        named(&OPERATORS, self.operator).map_or(Ok(()), |operator| write!(details, ", {operator}"))?;
        if self.root != u16::MAX {
            write!(details, ", root {}", self.root)?;
        }
        for (spot, side) in self.buffers.iter().zip(["from", "to"]).filter(|(spot, _)| spot.0 != 0) {
            write!(details, ", {side} {spot}")?;
        }
        named(&ALGORITHMS, self.algorithm).map_or(Ok(()), |algorithm| write!(details, ", by {algorithm}"))?;
        write!(
            f,
            "{}({} {unit}{details})",
            named(&OPERATIONS, self.operation).unwrap_or("?"),
            self.bytes / bytes as u64
        )
    }
}

/// Each of `words` has the first rank's beside the second's.
pub(crate) fn explain_mismatch([own, peer]: [u32; 2], words: [[u64; 2]; SIGNATURE_WORDS]) -> Error {
    let [ours, theirs]: [Description; 2] = [0, 1].map(|side| must_cast(words.map(|pair| pair[side])));
    Error::RanksDisagree(format!(
        "the ranks disagree on the {}: rank {own} called {ours} and rank {peer} called {theirs}; all ranks must make \
         the same calls in the same order, on the same parts of the same windows",
        ours.first_difference(&theirs),
    ))
}
