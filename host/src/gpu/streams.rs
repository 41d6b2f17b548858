//! The order between a rank's own stream and the others that its collectives run on.
//!
//! Calls on the rank's own stream cost no event. After one elsewhere, the own stream is made to
//! wait only when symfuse next uses it, so the caller's other work there overlaps with the call.

use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::Device;
use crate::Result;
use crate::error::require;
use crate::rendezvous::lock;

/// Makes the caller's context current again when it is dropped.
pub(crate) struct Entered(Option<CUcontext>);

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: it was current a moment ago, and null means none.
        let _ = self.0.map(|context| unsafe { result::ctx::set_current(context) });
    }
}

fn is_capturing(stream: &CudaStream) -> Result<bool> {
    Ok(stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

pub(crate) fn unless_capturing(stream: &CudaStream) -> Result<Option<&CudaStream>> {
    Ok((!is_capturing(stream)?).then_some(stream))
}

impl Device {
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.member().context
    }

    pub fn enter(&self) -> Result<Entered> {
        let callers = result::ctx::get_current()?.unwrap_or(std::ptr::null_mut());
        let entered = Entered(Some(callers).filter(|&callers| callers != self.context().cu_ctx()));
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
    pub fn order_before(&self, stream: Option<&CudaStream>) -> Result<()> {
        match stream {
            None => self.settled_stream().map(drop),
            Some(stream) if is_capturing(stream)? => Ok(()),
            Some(stream) => {
                lock(&self.member().elsewhere).iter().try_for_each(|call| stream.wait(call))?;
                Ok(stream.join(&self.stream())?)
            }
        }
    }

    pub fn order_after(&self, stream: Option<&CudaStream>) -> Result<()> {
        if let Some(stream) = stream
            && !is_capturing(stream)?
        {
            let mut elsewhere = lock(&self.member().elsewhere);
            elsewhere.iter().try_for_each(|call| stream.wait(call))?;
            *elsewhere = Some(stream.record_event(None)?);
        }
        Ok(())
    }

    /// Waiting for the rank's own stream would draw another into its capture.
    pub fn check_other_stream(&self, stream: &CudaStream) -> Result<()> {
        self.check_stream(stream)?;
        let _context = self.enter()?;
        require!(
            !is_capturing(&self.stream())? || is_capturing(stream)?,
            "the communicator's stream is being captured and this one is not; leave out `on`"
        );
        Ok(())
    }

    pub fn check_stream(&self, stream: &CudaStream) -> Result<()> {
        const PER_THREAD: usize = 2;
        let (member, handle) = (self.member(), stream.cu_stream() as usize);
        require!(
            stream.context().cu_ctx() == member.context.cu_ctx(),
            "the stream is not of the primary context of GPU {}, where this rank runs; create it there",
            member.context.ordinal(),
        );
        require!(handle != PER_THREAD, "the per-thread stream is a different one on each thread; use `new_stream`");
        require!(
            member.ranks_on_device == 1 || handle > PER_THREAD,
            "ranks that share a GPU would wait for each other on the default stream; use `new_stream`"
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
