//! The collectives that compute as well.

mod methods;
mod norm_plan;
mod rms_norm;
mod scaled_sum;

pub use norm_plan::BOARD_SLOTS;
pub(super) use rms_norm::Operands;
pub use rms_norm::{NormElement, Normed};
pub use scaled_sum::ScaledElement;

use symfuse_kernels::abi::{Output, Signature};

use super::lsa::Lsa;
use super::operand::{Buffer, Place};
use super::tracking::Tracking;
use super::{Algorithm, Calls, in_order};
use crate::error::require;
use crate::gpu::Stream;
use crate::signature::{Description, Location};
use crate::sync::lock;
use crate::{Error, Result};

/// A buffer, under its argument's name.
struct Argument<'a> {
    name: &'static str,
    buffer: Buffer<'a>,
    item_bytes: usize,
    is_written: bool,
}

impl<'a> Argument<'a> {
    fn read<T>(name: &'static str, buffer: Buffer<'a>) -> Option<Self> {
        Some(Self { name, buffer, item_bytes: size_of::<T>(), is_written: false })
    }

    fn written<T>(name: &'static str, buffer: Buffer<'a>) -> Option<Self> {
        Some(Self { name, buffer, item_bytes: size_of::<T>(), is_written: true })
    }
}

impl<'a> Calls<'_, 'a> {
    /// What a fused call runs on. `mend` says what to call where there is none.
    fn lsa_for_fusing(&self, needs_peers: bool, mend: &str) -> Result<&'a Lsa> {
        let lack = match self.collectives.lsa.as_deref() {
            None => "need symfuse's own kernels, and these collectives are NCCL's",
            Some(lsa) if needs_peers && lsa.nodes() > 1 => "work within one node only",
            Some(lsa) if needs_peers && lsa.options.algorithm == Algorithm::Multimem => "do not use the switch",
            Some(lsa) => return Ok(lsa),
        };
        Err(Error::Unsupported(format!("fused calls {lack}; {mend}")))
    }

    /// Checks the buffers, and orders them and the stream around the launches. `prepare` does all else
    /// that can refuse the call, and returns what launches it.
    fn fuse<const N: usize, F: FnOnce() -> Result<()>>(
        &self,
        has_peers: bool,
        mut arguments: [Option<Argument<'_>>; N],
        prepare: impl FnOnce([Option<Place>; N], Option<Stream<'a>>) -> Result<F>,
    ) -> Result<()> {
        let (collectives, rank) = (self.collectives, &self.collectives.rank);
        if let Some(stream) = self.stream {
            rank.gpu("a CUDA stream")?.check_other_stream(stream)?;
        }
        arguments.iter().flatten().try_for_each(|argument| argument.buffer.belongs_to(rank, argument.name))?;
        rank.check_health()?;

        let (_turn, gpu) = (lock(&collectives.turn), rank.as_gpu());
        let _context = gpu.map(|gpu| gpu.enter()).transpose()?;
        let own_stream = gpu.map(|gpu| gpu.stream());
        let is_tracked = arguments.iter().flatten().any(|argument| argument.buffer.home().is_some());
        let tracking = Tracking::of(is_tracked, has_peers, self.stream, own_stream.as_deref())?;

        let (mut extents, mut _in_use) = ([None; N], [const { None }; N]);
        for (index, argument) in arguments.iter_mut().enumerate() {
            let Some(Argument { name, buffer, item_bytes, is_written }) = argument else { continue };
            let bytes = (buffer.len * *item_bytes) as u64;
            let (place, guard) = buffer.acquire(rank, tracking)?;
            let extent = Extent { name, place, bytes, is_written: *is_written };
            extents.iter().flatten().try_for_each(|other| extent.keep_apart(other))?;
            (extents[index], _in_use[index]) = (Some(extent), guard);
        }
        let launch = prepare(extents.map(|extent| extent.map(|extent| extent.place)), self.stream)?;
        if has_peers { collectives.with_peers(self.stream, launch) } else { in_order(rank, self.stream, launch) }
    }
}

/// Signs a call whose peers load from `input`, and whose result is the `bytes` at `output`.
fn sign(call: Description, input: Option<Place>, output: Option<Place>, bytes: u64) -> Signature {
    let input = input.map(|input| input.as_kernels_see_it().location(None)).unwrap_or_default();
    call.sign(
        [input, Location::default()],
        Output { address: output.map_or(0, Place::local), bytes, keeps_own_part: 0 },
    )
}

#[derive(Clone, Copy)]
struct Extent {
    name: &'static str,
    place: Place,
    bytes: u64,
    is_written: bool,
}

impl Extent {
    fn keep_apart(&self, other: &Self) -> Result<()> {
        for [own, others] in self.place.overlaps(self.bytes, other.place, other.bytes) {
            require!(
                !(self.is_written || other.is_written),
                "{} at {others:#x} and {} at {own:#x} overlap; keep them apart",
                other.name,
                self.name
            );
        }
        Ok(())
    }
}
