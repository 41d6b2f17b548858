//! symfuse's errors as Python's exceptions.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use symfuse_host::{Error as Cause, Result};

pyo3::create_exception!(symfuse, Error, PyRuntimeError, "A rank has failed, or cannot do what was asked.");

pub fn exception(cause: &Cause) -> PyErr {
    if let Cause::InvalidArgument(_) | Cause::TooFewBarriers { .. } | Cause::NotResident { .. } = cause {
        return PyValueError::new_err(cause.to_string());
    }
    let error = Error::new_err(cause.to_string());
    Python::attach(|py| error.value(py).setattr("_blames_a_peer", cause.blames_a_peer())).err().unwrap_or(error)
}

/// Runs `work` without the GIL: it may wait for a rank on another thread.
pub fn detached<R: Send>(py: Python<'_>, work: impl FnOnce() -> Result<R> + Send) -> PyResult<R> {
    py.detach(work).map_err(|cause| exception(&cause))
}

/// Gives calls and their buffers the names that they have in Python.
pub fn renamed(cause: Cause) -> Cause {
    const NAMES: [(&str, &str); 7] = [
        ("`send`", "`input`"),
        ("`data`", "`input`"),
        ("`recv`", "`out`"),
        ("`output`", "`out`"),
        ("`epsilon`", "`eps`"),
        ("`receive_tokens`", "`receive`"),
        ("`receive_results`", "`receive`"),
    ];
    match cause {
        Cause::InvalidArgument(message) => {
            Cause::InvalidArgument(NAMES.iter().fold(message, |message, (rust, python)| message.replace(rust, python)))
        }
        _ => cause,
    }
}
