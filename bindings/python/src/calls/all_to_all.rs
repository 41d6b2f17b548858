//! The all-to-all whose counts are in device memory. It moves bytes, so any dtype will do.

use pyo3::FromPyObject;
use symfuse_host::Result;
use symfuse_moe::{AllToAll, AllToAllOptions, Integer};

use crate::calls::spans::{Span, Use};
use crate::error::renamed;
use crate::state::State;

/// A set-up call.
pub fn set_up(state: &State, max_bytes: usize, max_blocks: Option<u32>) -> Result<AllToAll> {
    let options =
        state.max_blocks(max_blocks).into_iter().fold(AllToAllOptions::new(max_bytes), AllToAllOptions::max_blocks);
    AllToAll::new(state.comm(), &options)
}

/// The bytes of a row, and whether the counts that are sent are of `i64`.
#[derive(Clone, Copy, FromPyObject)]
pub struct Exchange(usize, bool);

impl Exchange {
    /// `spans` are the rows and the counts that are sent, and those that are received.
    ///
    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn run(self, state: &State, all_to_all: &AllToAll, spans: [Span; 4], stream: usize) -> Result<()> {
        let typed = if self.1 { Self::typed::<i64> } else { Self::typed::<i32> };
        // SAFETY: the same contract.
        unsafe {
            let refuse = |cause| all_to_all.refuse(state.stream(stream), cause);
            let call = |spans| typed(self, state, all_to_all, spans, stream);
            state.on_spans(spans, [Use::Read, Use::Read, Use::Spared, Use::Written], refuse, call).map_err(renamed)
        }
    }

    unsafe fn typed<I: Integer>(self, state: &State, on: &AllToAll, spans: [Span; 4], stream: usize) -> Result<()> {
        let [send, send_counts, recv, recv_counts] = spans;
        // SAFETY: see the crate's contract.
        unsafe {
            let (send, send_counts) = (send.input::<u8>(), send_counts.input::<I>());
            on.run_on(state.stream(stream), send, send_counts, recv.output(), recv_counts.output(), self.0)
        }
    }
}
