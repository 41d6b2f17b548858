//! A CUDA graph. cudarc's is tied to one thread and to the stream that it was captured on.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, result};

use crate::Result;

pub(crate) struct Graph {
    captured: sys::CUgraph,
    executable: sys::CUgraphExec,
    context: Arc<CudaContext>,
}

// SAFETY: a graph may be used from any thread, one at a time, and its owner launches through `&mut`.
unsafe impl Send for Graph {}

impl Graph {
    pub fn launch(&mut self, stream: &CudaStream) -> Result<()> {
        // SAFETY: the graph is live.
        Ok(unsafe { result::graph::launch(self.executable, stream.cu_stream()) }?)
    }

    pub fn capture(stream: &CudaStream, record: impl FnOnce() -> Result<()>) -> Result<Self> {
        // Other ranks' threads go on making calls that a global capture would forbid.
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let recorded = record();
        // SAFETY: the stream is capturing, and the handles are owned by `graph` from here on.
        unsafe {
            let captured = result::stream::end_capture(stream.cu_stream());
            let mut graph = Self {
                captured: captured.unwrap_or(ptr::null_mut()),
                executable: ptr::null_mut(),
                context: stream.context().clone(),
            };
            recorded?;
            sys::cuGraphInstantiateWithFlags(&raw mut graph.executable, captured?, 0).result()?;
            // A first launch would otherwise upload while the peers' kernels wait for it.
            result::graph::upload(graph.executable, stream.cu_stream())?;
            stream.synchronize()?;
            Ok(graph)
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: the driver keeps a graph until its launches have ended, and refuses null.
        let _ = unsafe { (result::graph::exec_destroy(self.executable), result::graph::destroy(self.captured)) };
    }
}
