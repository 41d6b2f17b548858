//! A mixture of experts' calls, for types that are chosen at run time. A half whose rows are `None` is left out.

use std::array;

use pyo3::FromPyObject;
use symfuse_host::{Result, require};
use symfuse_kernels::{Element, ElementType, F8E4M3};
use symfuse_moe::{Layout, Moe, MoeCalls, MoeOptions, Received, Results, Routes, Shape, Tokens};

use crate::calls::elements::for_each_element;
use crate::calls::spans::Use::{Read, Spared, Written};
use crate::calls::spans::{Span, Use};
use crate::error::renamed;
use crate::state::State;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct MoeSettings {
    max_tokens: usize,
    hidden: usize,
    experts: usize,
    top_k: usize,
    element: String,
    is_by_expert: bool,
    alignment: usize,
    max_blocks: Option<u32>,
}

impl MoeSettings {
    /// A set-up call.
    pub fn set_up(self, state: &State) -> Result<Moe> {
        let Self { max_tokens, hidden, experts, top_k, .. } = self;
        let element = ElementType::ALL.into_iter().find(|element| element.name() == self.element);
        require!(element.is_some(), "there is no element type {}", self.element);
        let layout = if self.is_by_expert { Layout::ByExpert } else { Layout::ByRank };
        let options = MoeOptions::new(Shape { max_tokens, hidden, experts, top_k }, layout).alignment(self.alignment);
        let options = element.into_iter().fold(options, MoeOptions::element);
        Moe::new(state.comm(), &state.max_blocks(self.max_blocks).into_iter().fold(options, MoeOptions::max_blocks))
    }
}

type Typed<Call, Spans> = unsafe fn(Call, MoeCalls, Spans) -> Result<()>;

/// The index of the rows' element, their width, and whether the ids are of `i64`.
#[derive(Clone, Copy, FromPyObject)]
pub struct Rows(usize, usize, bool);

impl Rows {
    unsafe fn routes<'a>(self, ids: Option<Span>, weights: Option<Span>) -> Routes<'a> {
        let (Self(_, _, has_wide_ids), ids) = (self, ids.unwrap_or_default());
        // SAFETY: see the crate's contract.
        unsafe {
            let routes = if has_wide_ids { Routes::new(ids.input::<i64>()) } else { Routes::new(ids.input::<i32>()) };
            weights.into_iter().fold(routes, |routes, weights| routes.weights(weights.input()))
        }
    }
}

/// Makes `call` on `spans`. An empty one is not one that is left out.
unsafe fn on_spans<const N: usize>(
    state: &State,
    calls: MoeCalls<'_>,
    spans: [Option<Span>; N],
    uses: [Use; N],
    call: impl FnOnce([Option<Span>; N]) -> Result<()>,
) -> Result<()> {
    let refuse = |cause| if spans[0].is_some() { calls.refuse(cause) } else { cause };
    let call = |found: [Span; N]| call(array::from_fn(|index| spans[index].and(Some(found[index]))));

    // SAFETY: see the crate's contract.
    unsafe { state.on_spans(spans.map(Option::unwrap_or_default), uses, refuse, call).map_err(renamed) }
}

/// The tokens, their scales, ids and weights; and the rows, their scales, weights and labels, the offsets and the counts.
pub type DispatchSpans = [Option<Span>; 10];

/// The tokens' kind, whether they are quantised on the way, and how many scales each brings.
#[derive(Clone, Copy, FromPyObject)]
pub struct Dispatch(Rows, bool, usize);

impl Dispatch {
    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn run(self, state: &State, moe: &Moe, spans: DispatchSpans, stream: usize) -> Result<()> {
        const TYPED: [Typed<Dispatch, DispatchSpans>; 14] = for_each_element!(Dispatch::typed);
        // SAFETY: the same contract.
        unsafe {
            let calls = moe.on_stream(state.stream(stream));
            let labels = if moe.layout() == Layout::ByRank { Written } else { Spared };
            let uses = [Read, Read, Read, Read, Spared, Spared, Spared, labels, Written, Written];
            on_spans(state, calls, spans, uses, |spans| TYPED[self.0.0](self, calls, spans))
        }
    }

    unsafe fn typed<T: Element>(self, calls: MoeCalls, spans: DispatchSpans) -> Result<()> {
        let (Self(kind @ Rows(_, width, _), quantises, per_token), [tokens, scales, ids, weights, outputs @ ..]) =
            (self, spans);
        // SAFETY: see the crate's contract.
        let (tokens, routes, received) = unsafe {
            let tokens = tokens.map(|tokens| match scales {
                Some(scales) => Tokens::with_scales(tokens.input::<T>(), scales.input(), per_token),
                None if quantises => Tokens::quantise(tokens.input::<T>()),
                None => Tokens::new(tokens.input::<T>()),
            });
            let received = if quantises { received::<F8E4M3>(outputs) } else { received::<T>(outputs) };
            (tokens.map(|tokens| tokens.width(width)), kind.routes(ids, weights), received)
        };
        match (tokens, received) {
            (Some(tokens), Some(received)) => calls.dispatch(tokens, routes, received),
            (Some(tokens), None) => calls.send_tokens(tokens, routes),
            (None, received) => received.map_or(Ok(()), |received| calls.receive_tokens(received)),
        }
    }
}

unsafe fn received<'a, T: Element>(outputs: [Option<Span>; 6]) -> Option<Received<'a>> {
    let [rows, scales, weights, labels, offsets, counts] = outputs;
    // SAFETY: see the crate's contract.
    unsafe {
        let (rows, labels) = (rows?.output::<T>(), labels.unwrap_or_default().output());
        let received = match offsets.zip(counts) {
            Some((offsets, counts)) => Received::by_expert(rows, counts.output(), offsets.output(), labels),
            None => Received::by_rank(rows, labels),
        };
        let received = scales.into_iter().fold(received, |received, scales| received.scales(scales.output()));
        Some(weights.into_iter().fold(received, |received, weights| received.weights(weights.output())))
    }
}

/// The results, their labels and offsets; the ids and the weights; and the output.
pub type CombineSpans = [Option<Span>; 6];

#[derive(Clone, Copy, FromPyObject)]
#[pyo3(transparent)]
pub struct Combine(Rows);

impl Combine {
    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn run(self, state: &State, moe: &Moe, spans: CombineSpans, stream: usize) -> Result<()> {
        const TYPED: [Typed<Combine, CombineSpans>; 14] = for_each_element!(Combine::typed);
        // SAFETY: the same contract.
        unsafe {
            let calls = moe.on_stream(state.stream(stream));
            on_spans(state, calls, spans, [Read, Read, Read, Read, Read, Written], |spans| {
                TYPED[self.0.0](self, calls, spans)
            })
        }
    }

    unsafe fn typed<T: Element>(self, calls: MoeCalls, spans: CombineSpans) -> Result<()> {
        let (Self(kind @ Rows(_, width, _)), [results, labels, offsets, ids, weights, output]) = (self, spans);
        // SAFETY: see the crate's contract.
        let (results, routes, output) = unsafe {
            let labels = labels.unwrap_or_default().input();
            let results = results.map(|results| match offsets {
                Some(offsets) => Results::by_expert(results.input::<T>(), offsets.input(), labels),
                None => Results::by_rank(results.input::<T>(), labels),
            });
            (results.map(|it| it.width(width)), kind.routes(ids, weights), output.map(|it| it.output::<T>()))
        };
        match (results, output) {
            (Some(results), Some(output)) => calls.combine(results, routes, output),
            (Some(results), None) => calls.send_results(results),
            (None, output) => output.map_or(Ok(()), |output| calls.receive_results(routes, output)),
        }
    }
}
