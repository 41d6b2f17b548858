//! One rank, as Python holds it.

use std::mem;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use symfuse_host::{Error, Result};

use crate::collectives::Request;
use crate::error::detached;
use crate::kernel::{Arguments, Kernel, LoadOptions, Shape};
use crate::library::Library;
use crate::lock::lock;
use crate::norm::{Norm, Spans};
use crate::spans::Span;
use crate::state::State;
use crate::windows::Window;

/// Its state is `None` once it is closed. A call that another thread is in keeps that until it returns.
#[pyclass(frozen, module = "symfuse._native")]
pub struct Rank(Mutex<Option<Arc<Open>>>);

struct Open {
    /// Releasing one waits for the GPU, and a graph may still launch it, so they last until the close.
    kernels: Mutex<Vec<Arc<Kernel>>>,
    state: State,
}

impl Rank {
    pub fn new(state: State) -> Self {
        Self(Mutex::new(Some(Arc::new(Open { kernels: Mutex::default(), state }))))
    }

    fn with<R: Send>(&self, py: Python<'_>, work: impl FnOnce(&Open) -> Result<R> + Send) -> PyResult<R> {
        let closed = || Error::Unsupported("the communicator is closed; create another".to_owned());
        detached(py, || {
            let open = lock(&self.0).clone().ok_or_else(closed)?;
            work(&open)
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
        self.with(py, |Open { state, kernels }| {
            let (kernel, mut kernels) = (Kernel::load(state, library.0, index, options)?, lock(kernels));
            kernels.push(Arc::new(kernel));
            Ok(kernels.len() - 1)
        })
    }

    fn launch(&self, py: Python<'_>, number: usize, arguments: Arguments, shape: Shape, stream: usize) -> PyResult<()> {
        self.with(py, |Open { state, kernels }| {
            let kernel = lock(kernels)[number].clone();
            // SAFETY: see the crate's contract. Whoever loads a kernel vouches for its own.
            unsafe { kernel.launch(state, arguments, shape, stream) }
        })
    }

    /// Takes the place of a collective, or of a launch of `kernel`, whose peers wait in an executor of its own.
    fn refuse(&self, py: Python<'_>, kernel: Option<usize>, stream: usize) -> PyResult<()> {
        self.with(py, |Open { state, kernels }| {
            // SAFETY: see the crate's contract.
            let stream = unsafe { state.stream(stream) };
            match kernel.map(|number| lock(kernels)[number].clone()) {
                Some(kernel) => kernel.executor.refuse(stream),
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
