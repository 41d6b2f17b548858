//! One rank, as Python holds it.

use std::mem;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use symfuse_host::{Error, Result};
use symfuse_moe::Moe;

use crate::calls::all_to_all::{self, Exchange};
use crate::calls::collectives::Request;
use crate::calls::kernel::{Arguments, Kernel, LoadOptions, Shape};
use crate::calls::moe::{Combine, CombineSpans, Dispatch, DispatchSpans, MoeSettings};
use crate::calls::norm::{Norm, Spans};
use crate::calls::spans::Span;
use crate::error::detached;
use crate::library::Library;
use crate::lock::lock;
use crate::memory::windows::Window;
use crate::parts::{Part, Parts, missing};
use crate::state::State;

/// Its state is `None` once it is closed. A call that another thread is in keeps that until it returns.
#[pyclass(frozen, module = "symfuse._native")]
pub struct Rank(Mutex<Option<Arc<Open>>>);

struct Open {
    parts: Parts,
    state: State,
}

impl Rank {
    pub fn new(state: State) -> Self {
        Self(Mutex::new(Some(Arc::new(Open { parts: Parts::default(), state }))))
    }

    fn with<R: Send>(&self, py: Python<'_>, work: impl FnOnce(&Open) -> Result<R> + Send) -> PyResult<R> {
        let closed = || Error::Unsupported("the communicator is closed; create another".to_owned());
        detached(py, || {
            let open = lock(&self.0).clone().ok_or_else(closed)?;
            work(&open)
        })
    }

    fn with_moe(
        &self,
        py: Python<'_>,
        number: usize,
        call: impl FnOnce(&State, &Moe) -> Result<()> + Send,
    ) -> PyResult<()> {
        self.with(py, |Open { state, parts }| match parts.get(number) {
            Some(Part::Moe(moe)) => call(state, &moe),
            _ => missing("mixture of experts", number),
        })
    }
}

#[pymethods]
impl Rank {
    fn collective(
        &self,
        py: Python<'_>,
        request: Request,
        send: Option<Span>,
        recv: Span,
        stream: usize,
    ) -> PyResult<()> {
        // SAFETY: see the crate's contract.
        self.with(py, |Open { state, .. }| unsafe { request.run(state, send, recv, stream) })
    }

    fn norm(&self, py: Python<'_>, norm: Norm, spans: Spans, stream: usize) -> PyResult<()> {
        // SAFETY: see the crate's contract.
        self.with(py, |Open { state, .. }| unsafe { norm.run(state, spans, stream) })
    }

    /// Returns the number by which `launch` knows it.
    fn load(&self, py: Python<'_>, library: &Library, index: usize, options: LoadOptions) -> PyResult<usize> {
        self.with(py, |Open { state, parts }| {
            Ok(parts.add(Part::Kernel(Kernel::load(state, library.0, index, options)?.into())))
        })
    }

    fn launch(&self, py: Python<'_>, number: usize, arguments: Arguments, shape: Shape, stream: usize) -> PyResult<()> {
        self.with(py, |Open { state, parts }| match parts.get(number) {
            // SAFETY: see the crate's contract. Whoever loads a kernel vouches for its own.
            Some(Part::Kernel(kernel)) => unsafe { kernel.launch(state, arguments, shape, stream) },
            _ => missing("kernel", number),
        })
    }

    /// Returns its number, the range of its local experts, and its most rows.
    fn new_moe(&self, py: Python<'_>, settings: MoeSettings) -> PyResult<(usize, (usize, usize), usize)> {
        self.with(py, |Open { state, parts }| {
            let moe = settings.set_up(state)?;
            let (experts, max_rows) = (moe.local_experts(), moe.max_rows());
            Ok((parts.add(Part::Moe(moe.into())), (experts.start, experts.end), max_rows))
        })
    }

    fn dispatch(
        &self,
        py: Python<'_>,
        number: usize,
        call: Dispatch,
        spans: DispatchSpans,
        stream: usize,
    ) -> PyResult<()> {
        // SAFETY: see the crate's contract.
        self.with_moe(py, number, |state, moe| unsafe { call.run(state, moe, spans, stream) })
    }

    fn combine(
        &self,
        py: Python<'_>,
        number: usize,
        call: Combine,
        spans: CombineSpans,
        stream: usize,
    ) -> PyResult<()> {
        // SAFETY: see the crate's contract.
        self.with_moe(py, number, |state, moe| unsafe { call.run(state, moe, spans, stream) })
    }

    /// Returns its number.
    fn new_all_to_all(&self, py: Python<'_>, max_bytes: usize, max_blocks: Option<u32>) -> PyResult<usize> {
        self.with(py, |Open { state, parts }| {
            Ok(parts.add(Part::AllToAll(all_to_all::set_up(state, max_bytes, max_blocks)?.into())))
        })
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        number: usize,
        call: Exchange,
        spans: [Span; 4],
        stream: usize,
    ) -> PyResult<()> {
        self.with(py, |Open { state, parts }| match parts.get(number) {
            // SAFETY: see the crate's contract.
            Some(Part::AllToAll(all_to_all)) => unsafe { call.run(state, &all_to_all, spans, stream) },
            _ => missing("all-to-all", number),
        })
    }

    /// Takes the place of a collective, or of a call of the part with this number.
    fn refuse(&self, py: Python<'_>, part: Option<usize>, stream: usize) -> PyResult<()> {
        self.with(py, |Open { state, parts }| {
            // SAFETY: see the crate's contract.
            let stream = unsafe { state.stream(stream) };
            match part.and_then(|number| parts.get(number)) {
                Some(part) => part.refuse(stream),
                None => drop(state.collectives.on_stream(stream).refuse(Error::InvalidArgument(String::new()))),
            }
            Ok(())
        })
    }

    fn alloc(&self, py: Python<'_>, bytes: usize) -> PyResult<Window> {
        self.with(py, |Open { state, .. }| state.windows.alloc(state.comm(), bytes))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |Open { state, .. }| state.comm().check())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |Open { state, .. }| state.comm().synchronize())
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |Open { state, .. }| state.comm().host_barrier())
    }

    fn abort(&self) {
        lock(&self.0).iter().for_each(|open| open.state.comm().abort());
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |Open { state, .. }| {
            // Until its kernels have ended, another thread can abort it.
            let outcome = state.comm().synchronize();
            lock(&self.0).take();
            (!state.is_simulated()).then(|| state.windows.bequeath());
            outcome
        })
    }
}

impl Drop for Rank {
    /// Only an interpreter that is ending drops an open one, and by then CUDA may have ended.
    fn drop(&mut self) {
        mem::forget(lock(&self.0).take());
    }
}
