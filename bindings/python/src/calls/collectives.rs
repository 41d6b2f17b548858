//! The eight collectives, for types and operators that are chosen at run time.

use pyo3::FromPyObject;
use symfuse_collectives::{Calls, Collective, ReduceOp};
use symfuse_host::Result;
use symfuse_kernels::Element;

use crate::calls::elements::for_each_element;
use crate::calls::spans::{Span, Use};
use crate::error::renamed;
use crate::state::State;

// Python numbers the collectives and the operators in the same orders.
const COLLECTIVES: [Collective; 8] = {
    use Collective::*;
    [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, AllToAll, Gather, Scatter]
};
const OPERATORS: [ReduceOp; 5] = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max, ReduceOp::Average];

type Typed = unsafe fn(Request, Calls, Option<Span>, Span) -> Result<()>;
const ELEMENTS: [Typed; 14] = for_each_element!(Request::typed);

/// The indices of the collective, the element and the operator, and the root.
#[derive(Clone, Copy, FromPyObject)]
pub struct Request(usize, usize, usize, u32);

impl Request {
    /// With no `send` it is in place.
    ///
    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn run(self, state: &State, send: Option<Span>, recv: Span, stream: usize) -> Result<()> {
        // SAFETY: the same contract.
        unsafe {
            let (calls, spans) = (state.collectives.on_stream(state.stream(stream)), [send.unwrap_or_default(), recv]);
            let call = |[from, to]: [Span; 2]| ELEMENTS[self.1](self, calls, send.map(|_| from), to);
            state.on_spans(spans, [Use::Read, Use::Written], |cause| calls.refuse(cause), call).map_err(renamed)
        }
    }

    unsafe fn typed<T: Element>(self, calls: Calls, send: Option<Span>, recv: Span) -> Result<()> {
        let (collective, op, root) = (COLLECTIVES[self.0], OPERATORS[self.2], self.3);
        // SAFETY: see the crate's contract.
        let (send, recv) = unsafe { (send.map(|send| send.input::<T>()), recv.output::<T>()) };
        match (collective, send) {
            (Collective::AllReduce, Some(send)) => calls.all_reduce(send, recv, op),
            (Collective::AllReduce, None) => calls.all_reduce_in_place(recv, op),
            (Collective::Broadcast, send @ Some(_)) => calls.broadcast(send, recv, root),
            (Collective::Broadcast, None) => calls.broadcast_in_place(recv, root),
            (Collective::Reduce, Some(send)) => calls.reduce(send, Some(recv), op, root),
            (Collective::Reduce, None) => calls.reduce_in_place(recv, op, root),
            (Collective::AllGather, Some(send)) => calls.all_gather(send, recv),
            (Collective::AllGather, None) => calls.all_gather_in_place(recv),
            (Collective::ReduceScatter, Some(send)) => calls.reduce_scatter(send, recv, op),
            (Collective::ReduceScatter, None) => calls.reduce_scatter_in_place(recv, op),
            (Collective::Gather, Some(send)) => calls.gather(send, Some(recv), root),
            (Collective::Gather, None) => calls.gather_in_place(recv, root),
            (Collective::Scatter, send @ Some(_)) => calls.scatter(send, recv, root),
            (Collective::Scatter, None) => calls.scatter_in_place(recv, root),
            // SAFETY: it is empty.
            (_, send) => calls.all_to_all(send.unwrap_or(unsafe { Span::default().input() }), recv),
        }
    }
}
