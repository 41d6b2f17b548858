//! Calls on streams. Each needs the stream's context to be current.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUcontext, CUevent_wait_flags, CUstream, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaEvent, result};

use super::driver::by_name;
use crate::backend::stream::Entered;
use crate::{Result, Stream};

/// The handle of the per-thread stream. The lower ones are the default stream's.
pub(crate) const PER_THREAD: usize = 2;

impl Stream<'_> {
    /// Whether it is the per-thread stream, which is a different one on each thread.
    pub fn is_per_thread(self) -> bool {
        self.handle() as usize == PER_THREAD
    }

    /// Has this stream wait for the work that is queued on `other`.
    pub(crate) fn join(self, other: Stream<'_>, context: &Arc<CudaContext>) -> Result<()> {
        let event = context.new_event(None)?;
        other.record(&event)?;
        self.wait(&event)
    }

    pub(crate) fn is_capturing(self) -> Result<bool> {
        // SAFETY: the stream is live.
        let status = unsafe { result::stream::is_capturing(self.handle()) }?;
        Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    pub(crate) fn record(self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe { result::event::record(event.cu_event(), self.handle()) }?)
    }

    pub(crate) fn wait(self, event: &CudaEvent) -> Result<()> {
        self.wait_with(event, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
    }

    /// Has each replay of the stream's capture wait for what `event` then stands for.
    pub(crate) fn wait_at_replay(self, event: &CudaEvent) -> Result<()> {
        self.wait_with(event, CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL)
    }

    fn wait_with(self, event: &CudaEvent, flags: CUevent_wait_flags) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe { result::stream::wait_event(self.handle(), event.cu_event(), flags) }?)
    }

    pub(crate) fn context(self) -> Result<CUcontext> {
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
pub(crate) fn green_part(context: CUcontext) -> Result<Option<(sys::CUdevice, u32)>> {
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
