//! What all ranks must agree on in a call, as kernels carry it and as an error tells it.

use std::fmt::{self, Write};

use bytemuck::{Pod, Zeroable, must_cast};
use symfuse_kernels::abi::{Output, SIGNATURE_WORDS, Signature};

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
    /// Only its low bits count.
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

    fn without_number(self) -> Self {
        Self(self.0 % (1 << (Self::OFFSET_BITS + Self::FLAG_BITS)))
    }
}

/// A [`Spot`], and what tells its window from every other on all ranks alike. A C program numbers its
/// windows by itself, so the number is only for the message.
#[derive(Clone, Copy, Default)]
pub(crate) struct Location {
    pub spot: Spot,
    pub window_identity: u64,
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

    /// The hash is a standard one, as ranks may be different builds.
    pub fn sign(self, buffers: [Location; 2], output: Output) -> Signature {
        // An empty call touches no buffer.
        let buffers = if self.bytes == 0 { Default::default() } else { buffers };
        let with = |spots| must_cast::<_, [u64; SIGNATURE_WORDS]>(Self { buffers: spots, ..self });
        let [call, bytes, from, to] = with(buffers.map(|buffer| buffer.spot.without_number()));
        let compared = [call, bytes, from, to, buffers[0].window_identity, buffers[1].window_identity];
        let hash = crc32fast::hash(bytemuck::bytes_of(&compared)).max(1);
        Signature { words: with(buffers.map(|buffer| buffer.spot)), hash, output }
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
    let (difference, places) =
        (ours.first_difference(&theirs), |call: Description| call.buffers.map(Spot::without_number));
    let mend = if difference == "buffer" && places(ours) == places(theirs) {
        "all ranks must pass the same window, which starts as far into its allocation on each, and must register and \
         deregister their windows in the same order"
    } else {
        "all ranks must make the same calls in the same order, on the same parts of the same windows"
    };
    Error::RanksDisagree(format!(
        "the ranks disagree on the {difference}: rank {own} called {ours} and rank {peer} called {theirs}; {mend}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value is zlib's CRC-32 of the six words.
    #[test]
    fn the_hash_is_the_same_in_every_build() {
        let buffer = Location { spot: Spot::in_window(3, 16, false), window_identity: 9 };
        let signature = Description::of(0, ElementType::of::<f32>(), 1024).sign([buffer; 2], Output::default());
        assert_eq!(signature.hash, 0x6be5_3aa9);
    }
}
