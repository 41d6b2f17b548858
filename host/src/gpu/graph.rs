//! A CUDA graph. cudarc's is tied to one thread and to the stream that it was captured on.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{iter, ptr};

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::Device;
use super::capture::Open;
use crate::Result;
use crate::sync::lock;

pub(crate) struct Graph {
    captured: sys::CUgraph,
    executable: sys::CUgraphExec,
    context: Arc<CudaContext>,
}

// SAFETY: a graph may be used from any thread, one at a time, and its owner launches through `&mut`.
unsafe impl Send for Graph {}

impl Device {
    pub fn capture(&self, record: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (stream, order) = (self.stream(), || lock(&self.member().order));
        let graph = Graph::capture(&stream, || {
            order().own_capture = Open::on(super::Stream::Cudarc(&stream))?.map(|open| open.id);
            record()
        });
        order().own_capture = None;
        graph
    }

    pub fn launch_graph(&self, graph: &Graph) -> Result<()> {
        let (member, _context) = (self.member(), self.enter()?);
        member.overlap.has_room_for_any();
        member.has_unwatched_nccl.fetch_or(member.has_had_unwatched_nccl.load(Ordering::Relaxed), Ordering::Relaxed);
        self.in_order(iter::once(None), || {
            // SAFETY: the graph is live.
            Ok(unsafe { result::graph::launch(graph.executable, self.stream().cu_stream()) }?)
        })
    }
}

impl Graph {
    fn capture(stream: &CudaStream, record: impl FnOnce() -> Result<()>) -> Result<Self> {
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
