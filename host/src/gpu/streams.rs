//! The streams and contexts that a rank's work can go to.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUcontext, CUevent_wait_flags, CUstream, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result};

use super::Device;
use super::capture::Open;
use super::driver::by_name;
use crate::error::require;
use crate::{Error, Result};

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

    /// A stream that has joined a capture stays in it until its end.
    pub fn can_join(self, other: Stream<'_>) -> Result<bool> {
        let Some(own) = Open::on(self)? else { return Ok(true) };
        Ok(Open::on(other)?.is_some_and(|others| others.id == own.id))
    }

    pub fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is live.
        let status = unsafe { result::stream::is_capturing(self.handle()) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    pub(super) fn record(self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe { result::event::record(event.cu_event(), self.handle()) }?)
    }

    pub(super) fn wait(self, event: &CudaEvent) -> Result<()> {
        self.wait_with(event, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
    }

    /// Has each replay of the stream's capture wait for what `event` then stands for.
    pub(super) fn wait_at_replay(self, event: &CudaEvent) -> Result<()> {
        self.wait_with(event, CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL)
    }

    fn wait_with(self, event: &CudaEvent, flags: CUevent_wait_flags) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe { result::stream::wait_event(self.handle(), event.cu_event(), flags) }?)
    }

    fn context(self) -> Result<CUcontext> {
        let Self::Cudarc(stream) = self else {
            let mut context = ptr::null_mut();
            // SAFETY: the stream is live, and `context` is writable.
            unsafe { sys::cuStreamGetCtx(self.handle(), &raw mut context) }.result()?;
            return Ok(context);
        };
        Ok(stream.context().cu_ctx())
    }
}

/// The device and the number of multiprocessors of a green context. `None` for any other, as before CUDA 12.4.
fn green_part(context: CUcontext) -> Result<Option<(sys::CUdevice, u32)>> {
    const MULTIPROCESSORS: u32 = 1;
    /// Where a `CUdevResource` has their number.
    const COUNT: usize = 24;
    let _callers = Entered::anywhere()?;
    let (mut green, mut device, mut resource) = (ptr::null_mut::<u8>(), 0, [0u64; 32]);
    // SAFETY: the context is live, and the answers are writable. `resource` is larger than any version's struct.
    unsafe {
        result::ctx::set_current(context)?;
        let asked = by_name!(cuStreamGetGreenCtx(ptr::null_mut() => CUstream, &raw mut green => *mut *mut u8));
        if asked.is_err() || green.is_null() {
            return Ok(None);
        }
        sys::cuCtxGetDevice(&raw mut device).result()?;
        by_name!(cuGreenCtxGetDevResource(green => *mut u8, resource.as_mut_ptr() => *mut u64, MULTIPROCESSORS => u32))?;
    }
    Ok(Some((device, bytemuck::must_cast::<_, [u32; 64]>(resource)[COUNT])))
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

    /// A stream that no work goes to. cudarc tells an address only to a stream, which it then orders.
    pub fn idle_stream(&self) -> &CudaStream {
        &self.member().idle_stream
    }

    /// Waiting for the rank's own stream would draw another into its capture.
    pub fn check_other_stream(&self, stream: Stream<'_>) -> Result<()> {
        let _context = self.enter()?;
        let Stream::Cudarc(cudarc) = stream else { return self.check_handle(stream) };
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
        require!(
            !stream.cu_stream().is_null() || stream.context().cu_ctx() == self.context().cu_ctx(),
            "the default stream is not of the primary context of GPU {}; use `new_stream`",
            self.context().ordinal(),
        );
        self.check_handle(Stream::Cudarc(stream))
    }

    fn check_handle(&self, stream: Stream<'_>) -> Result<()> {
        self.partition(stream)?;
        require!(
            self.member().ranks_on_device == 1 || stream.handle() as usize > PER_THREAD,
            "ranks that share a GPU would wait for each other on the default stream; give each a non-blocking one"
        );
        Ok(())
    }

    /// How many multiprocessors the stream has, if it is a green context's. It fails unless that or
    /// the stream shares the memory and the modules of the rank's context.
    pub fn partition(&self, stream: Stream<'_>) -> Result<Option<u32>> {
        let (context, own) = (stream.context()?, self.context());
        if context == own.cu_ctx() {
            return Ok(None);
        }
        let part = green_part(context)?.filter(|&(device, _)| device == own.cu_device());
        part.map(|(_, multiprocessors)| Some(multiprocessors)).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "the stream is not of the primary context of GPU {}, where this rank runs, nor of a green context \
                 there; create it there",
                own.ordinal(),
            ))
        })
    }

    /// The default streams are those of the current context. So where that is a green one, this orders
    /// its stream with the rank's of the same handle, to which `call` goes.
    pub fn on_callers_stream(&self, stream: Stream<'_>, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let own = self.context();
        let callers = if stream.handle() as usize <= PER_THREAD { result::ctx::get_current()? } else { None };
        let part = callers.filter(|&callers| callers != own.cu_ctx()).map(green_part).transpose()?.flatten();
        if part.is_none_or(|(device, _)| device != own.cu_device()) {
            return call();
        }
        let event = self.enter().and_then(|_context| Ok(own.new_event(None)?))?;
        let called = stream.record(&event).and_then(|()| {
            let _context = self.enter()?;
            stream.wait(&event)?;
            call().and(stream.record(&event))
        });
        let outcome = called.and(stream.wait(&event));
        // Its drop makes its own context current.
        Entered::anywhere().map(|_context| drop(event)).and(outcome)
    }
}
