//! Tensors' memory, and the copies of it on which simulated ranks work.

use std::ops::Range;
use std::slice;

use pyo3::FromPyObject;
use symfuse_host::{Error, Input, LocalBuffer, Output, Plain, Result};

use crate::state::State;

/// A contiguous tensor's address and bytes. The default stands for none.
#[derive(Clone, Copy, Default, FromPyObject)]
pub struct Span(pub u64, pub usize);

impl Span {
    pub fn addresses(self) -> Range<u64> {
        self.0..self.0 + self.1 as u64
    }

    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn input<'a, T: Plain>(self) -> Input<'a, T> {
        // SAFETY: the same contract.
        unsafe { Input::from_raw(self.0, self.1 / size_of::<T>()) }
    }

    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn output<'a, T: Plain>(self) -> Output<'a, T> {
        // SAFETY: the same contract.
        unsafe { Output::from_raw(self.0, self.1 / size_of::<T>()) }
    }
}

/// Simulated memory with the contents of `addresses`. Tensors that overlap share one, so that the call finds them as they are.
struct StandIn {
    addresses: Range<u64>,
    buffer: LocalBuffer<u8>,
}

impl StandIn {
    /// It keeps its place in a pack, on which a kernel's path may depend.
    fn padding(addresses: &Range<u64>) -> usize {
        addresses.start as usize % 16
    }

    unsafe fn new(state: &State, addresses: Range<u64>) -> Result<Self> {
        // SAFETY: see the crate's contract.
        let contents = unsafe { slice::from_raw_parts(addresses.start as *const u8, addresses.clone().count()) };
        let padded = [&[0; 16][..Self::padding(&addresses)], contents].concat();
        let mut buffer = state.comm().alloc_simulated(padded.len())?;
        buffer.write(&padded).map(|()| Self { addresses, buffer })
    }

    fn offset_of(&self, Span(address, _): Span) -> Option<usize> {
        let Self { addresses, .. } = self;
        addresses.contains(&address).then(|| (address - addresses.start) as usize + Self::padding(addresses))
    }
}

/// What a call does to a span.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Written,
    /// It is written, but keeps its contents if the call fails.
    Spared,
}

impl Use {
    pub fn written_if(is_written: bool) -> Self {
        if is_written { Self::Written } else { Self::Read }
    }
}

impl State {
    /// Makes `call` on `spans`. On a GPU that only enqueues. A simulated rank's call is on
    /// copies, and has ended when this returns. `refuse` takes its place if they cannot be made.
    ///
    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn on_spans<const N: usize>(
        &self,
        spans: [Span; N],
        uses: [Use; N],
        refuse: impl FnOnce(Error) -> Error,
        call: impl FnOnce([Span; N]) -> Result<()>,
    ) -> Result<()> {
        if !self.is_simulated() {
            return call(spans);
        }
        let mut outside = Vec::from_iter(
            spans.map(Span::addresses).into_iter().filter(|it| !it.is_empty() && !self.windows.hold(it)),
        );
        outside.sort_by_key(|addresses| addresses.start);
        outside.dedup_by(|later, earlier| {
            (later.start < earlier.end).then(|| earlier.end = earlier.end.max(later.end)).is_some()
        });
        // SAFETY: the same contract.
        let stand_ins = outside.into_iter().map(|addresses| unsafe { StandIn::new(self, addresses) });
        let stand_ins = stand_ins.collect::<Result<Vec<_>>>().map_err(refuse)?;
        let find = |span| stand_ins.iter().find_map(|stand_in| Some((&stand_in.buffer, stand_in.offset_of(span)?)));

        call(
            spans
                .map(|span| find(span).map_or(span, |(buffer, offset)| Span(buffer.address() + offset as u64, span.1))),
        )?;
        let outcome = self.comm().synchronize();
        for (span, used) in spans.into_iter().zip(uses).filter(|&(span, used)| used != Use::Read && span.1 > 0) {
            // SAFETY: the same contract, and the rank's kernels have ended.
            let tensor = unsafe { slice::from_raw_parts_mut(span.0 as *mut u8, span.1) };
            match find(span).map(|(buffer, offset)| (buffer.read(), offset)) {
                Some((Ok(contents), offset)) => tensor.copy_from_slice(&contents[offset..][..span.1]),
                None if outcome.is_ok() => {}
                _ if used == Use::Spared => {}
                _ => tensor.fill(0xff),
            }
        }
        // A race may have been found only by the copies.
        outcome.and(self.comm().check())
    }
}
