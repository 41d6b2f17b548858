//! The streams that a rank's work can go to.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUstream};
use cudarc::driver::{CudaStream, result};

use crate::Result;

/// A live CUDA stream, other than the communicator's own.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Stream<'a> {
    /// A call on it also waits for all the work that is queued on the communicator's stream.
    Cudarc(&'a CudaStream),
    /// One from [`from_raw`](Self::from_raw). A call on it waits only for the rank's earlier calls.
    #[non_exhaustive]
    Raw(usize),
}

impl Stream<'_> {
    /// A stream that another library has made. Null is the default stream, or on the CPU back end the only one.
    ///
    /// # Safety
    ///
    /// It is live for as long as the result is used.
    pub unsafe fn from_raw(handle: CUstream) -> Self {
        Self::Raw(handle as usize)
    }

    /// The driver's name for it.
    pub fn handle(self) -> CUstream {
        match self {
            Self::Cudarc(stream) => stream.cu_stream(),
            Self::Raw(handle) => handle as CUstream,
        }
    }
}

impl<'a> From<&'a Arc<CudaStream>> for Stream<'a> {
    fn from(stream: &'a Arc<CudaStream>) -> Self {
        Self::Cudarc(stream)
    }
}

/// Makes the caller's context current again when it is dropped.
#[derive(Default)]
pub(crate) struct Entered(pub Option<CUcontext>);

impl Entered {
    /// For code that may make any context current.
    pub fn anywhere() -> Result<Self> {
        Ok(Self(Some(result::ctx::get_current()?.unwrap_or(ptr::null_mut()))))
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: it was current a moment ago, and null means none.
        let _ = self.0.map(|context| unsafe { result::ctx::set_current(context) });
    }
}
