//! The order between a rank's own stream and the others that its collectives run on.
//!
//! Calls on the rank's own stream cost no event. After one elsewhere, the own stream is made to
//! wait only when symfuse next uses it, so the caller's other work there overlaps with the call.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUcontext, CUevent_wait_flags, CUstream, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result};

use super::Device;
use crate::Result;
use crate::error::require;
use crate::sync::lock;

/// The handle of the per-thread stream. The lower ones are the default stream's.
const PER_THREAD: usize = 2;

/// Makes the caller's context current again when it is dropped.
pub(crate) struct Entered(Option<CUcontext>);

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

/// A live stream. Its methods need its context to be current.
#[derive(Clone, Copy)]
pub(crate) enum Stream<'a> {
    Cudarc(&'a CudaStream),
    /// A C program's handle. Such a program puts no work on the rank's own stream.
    Foreign(usize),
}

impl<'a> Stream<'a> {
    pub fn handle(self) -> CUstream {
        match self {
            Self::Cudarc(stream) => stream.cu_stream(),
            Self::Foreign(handle) => handle as CUstream,
        }
    }

    /// The stream, if cudarc can order its buffers with it. Its events cannot be waited for in a capture.
    pub fn for_tracking(self) -> Result<Option<&'a CudaStream>> {
        Ok(match self {
            Self::Cudarc(stream) if !self.is_capturing()? => Some(stream),
            _ => None,
        })
    }

    /// Has this stream wait for the work that is queued on `other`.
    pub fn join(self, other: Stream<'_>, context: &Arc<CudaContext>) -> Result<()> {
        let event = context.new_event(None)?;
        other.record(&event)?;
        self.wait(&event)
    }

    fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is live.
        let status = unsafe { result::stream::is_capturing(self.handle()) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    fn record(self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe { result::event::record(event.cu_event(), self.handle()) }?)
    }

    fn wait(self, event: &CudaEvent) -> Result<()> {
        let flags = CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both are live.
        Ok(unsafe { result::stream::wait_event(self.handle(), event.cu_event(), flags) }?)
    }
}

impl Device {
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.member().context
    }

    pub fn enter(&self) -> Result<Entered> {
        let mut entered = Entered::anywhere()?;
        entered.0.take_if(|callers| *callers == self.context().cu_ctx());
        entered.0.map_or(Ok(()), |_| self.context().bind_to_thread())?;
        Ok(entered)
    }

    pub fn stream(&self) -> Arc<CudaStream> {
        lock(&self.member().stream).clone()
    }

    /// The rank's own stream, once it waits for the calls made on others.
    pub fn settled_stream(&self) -> Result<Arc<CudaStream>> {
        self.member().settled_stream()
    }

    /// A stream that no work goes to. cudarc tells an address only to a stream, which it then orders.
    pub fn idle_stream(&self) -> &CudaStream {
        &self.member().idle_stream
    }

    /// Comes before a call on `stream`, or on the rank's own. Within a capture, order is the caller's affair.
    pub fn order_before(&self, stream: Option<Stream<'_>>) -> Result<()> {
        let Some(stream) = stream else { return self.settled_stream().map(drop) };
        if stream.is_capturing()? {
            return Ok(());
        }
        lock(&self.member().elsewhere).iter().try_for_each(|call| stream.wait(call))?;
        match stream {
            Stream::Cudarc(stream) => Ok(stream.join(&self.stream())?),
            Stream::Foreign(_) => Ok(()),
        }
    }

    pub fn order_after(&self, stream: Option<Stream<'_>>) -> Result<()> {
        if let Some(stream) = stream
            && !stream.is_capturing()?
        {
            let mut elsewhere = lock(&self.member().elsewhere);
            elsewhere.iter().try_for_each(|call| stream.wait(call))?;
            let event = elsewhere.take().map_or_else(|| self.context().new_event(None), Ok)?;
            stream.record(elsewhere.insert(event))?;
        }
        Ok(())
    }

    /// Waiting for the rank's own stream would draw another into its capture.
    pub fn check_other_stream(&self, stream: Stream<'_>) -> Result<()> {
        let _context = self.enter()?;
        let Stream::Cudarc(cudarc) = stream else {
            let mut context = ptr::null_mut();
            // SAFETY: the stream is live, and `context` is writable.
            unsafe { sys::cuStreamGetCtx(stream.handle(), &raw mut context) }.result()?;
            return self.check_handle(stream.handle(), context);
        };
        self.check_stream(cudarc)?;
        require!(
            !Stream::Cudarc(&self.stream()).is_capturing()? || stream.is_capturing()?,
            "the communicator's stream is being captured and this one is not; leave out `on`"
        );
        Ok(())
    }

    pub fn check_stream(&self, stream: &CudaStream) -> Result<()> {
        require!(
            stream.cu_stream() as usize != PER_THREAD,
            "the per-thread stream is a different one on each thread; use `new_stream`"
        );
        self.check_handle(stream.cu_stream(), stream.context().cu_ctx())
    }

    fn check_handle(&self, stream: CUstream, context: CUcontext) -> Result<()> {
        let member = self.member();
        require!(
            context == member.context.cu_ctx(),
            "the stream is not of the primary context of GPU {}, where this rank runs; create it there",
            member.context.ordinal(),
        );
        require!(
            member.ranks_on_device == 1 || stream as usize > PER_THREAD,
            "ranks that share a GPU would wait for each other on the default stream; give each a non-blocking one"
        );
        Ok(())
    }

    pub fn set_stream(&self, stream: Arc<CudaStream>) -> Result<()> {
        self.check_stream(&stream)?;
        self.settled_stream()?;
        let mut current = lock(&self.member().stream);
        stream.join(&current)?;
        *current = stream;
        Ok(())
    }
}
