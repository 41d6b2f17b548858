//! Ordering a call with the other users of cudarc's memory.

use std::mem;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtrMut, DeviceSlice, SyncOnDrop};

use crate::Result;
use crate::gpu::{self, Stream};

/// How a call's buffers are ordered.
#[derive(Clone, Copy)]
pub(super) struct Tracking<'a> {
    stream: &'a CudaStream,
    is_collective: bool,
}

impl<'a> Tracking<'a> {
    /// `None` if no buffer is tracked, and in a capture, where the caller orders them.
    pub fn of(
        is_tracked: bool,
        is_collective: bool,
        other: Option<Stream<'a>>,
        own: Option<&'a CudaStream>,
    ) -> Result<Option<Self>> {
        let stream = other.or(own.map(Stream::Cudarc)).filter(|_| is_tracked).map_or(Ok(None), Stream::for_tracking)?;
        Ok(stream.map(|stream| Self { stream, is_collective }))
    }
}

/// The address, and what records the use.
type Acquired<'a> = Option<Result<(u64, SyncOnDrop<'a>)>>;

/// cudarc's record of the streams that use some memory.
pub(super) enum Tracker<'a> {
    Read(&'a (dyn Readable + Sync)),
    Write(&'a mut (dyn Writable + Send)),
}

pub(super) trait Readable {
    /// `None` for a symmetric buffer that has lent no cudarc view, and so has no record.
    fn home(&self) -> Option<&Arc<CudaStream>>;
    fn acquire<'a>(&'a self, gpu: &'a gpu::Device, tracking: Option<Tracking<'a>>) -> Acquired<'a>;
}

pub(super) trait Writable: Readable {
    fn acquire_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Option<(u64, SyncOnDrop<'a>)>;
}

/// Has the memory's later users wait for the call, once it is dropped.
pub(super) struct InUse<'a> {
    _record: SyncOnDrop<'a>,
    /// The memory's stream and the call's, where cudarc does not order them.
    streams: Option<(Arc<CudaStream>, &'a CudaStream)>,
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        self.streams.iter().for_each(|(home, call)| home.context().record_err(home.join(call)));
    }
}

impl Tracker<'_> {
    /// The stream that the memory was made on, and is freed on.
    pub fn home(&self) -> Option<&Arc<CudaStream>> {
        match self {
            Self::Read(memory) => memory.home(),
            Self::Write(memory) => memory.home(),
        }
    }

    /// Tells the address, and has the call's stream wait for the memory's other users. With no `tracking` it orders nothing.
    pub fn acquire<'b>(
        &'b mut self,
        gpu: &'b gpu::Device,
        tracking: Option<Tracking<'b>>,
    ) -> Result<(u64, Option<InUse<'b>>)> {
        let stream = tracking.map(|tracking| tracking.stream);
        // cudarc keeps no record until a `CudaContext` has made a stream.
        let is_ordered = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
        let home = self.home().filter(|home| stream.is_some_and(|call| !is_ordered(home) || !is_ordered(call)));
        let streams = home.cloned().zip(stream);
        if let Some((home, call)) = &streams {
            gpu.check_stream(home)?;
            call.join(home)?;
        }
        let acquired = match self {
            Self::Read(memory) => memory.acquire(gpu, tracking).transpose()?,
            Self::Write(memory) => memory.acquire_mut(stream.unwrap_or(gpu.idle_stream())),
        };
        let Some((address, record)) = acquired else { return Ok((0, None)) };
        if stream.is_none() {
            // It would replace the record of a real use.
            mem::forget(record);
            return Ok((address, None));
        }
        Ok((address, Some(InUse { _record: record, streams })))
    }
}

macro_rules! cudarc_memory {
    ($($type:ty $(, $writable:ident)?;)*) => {$(
        impl<T> Readable for $type {
            fn home(&self) -> Option<&Arc<CudaStream>> {
                Some(self.stream())
            }

            fn acquire<'a>(&'a self, gpu: &'a gpu::Device, tracking: Option<Tracking<'a>>) -> Acquired<'a> {
                Some(match tracking {
                    Some(Tracking { stream, is_collective }) => gpu.track_read(self.slice(..), stream, is_collective),
                    None => Ok(self.slice(..).view_ptr(gpu.idle_stream())),
                })
            }
        }

        $(impl<T> $writable for $type {
            fn acquire_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Option<(u64, SyncOnDrop<'a>)> {
                Some(self.device_ptr_mut(stream))
            }
        })?
    )*};
}

cudarc_memory! {
    CudaSlice<T>, Writable;
    CudaViewMut<'_, T>, Writable;
    CudaView<'_, T>;
}

impl<T> Readable for OnceLock<CudaSlice<T>> {
    fn home(&self) -> Option<&Arc<CudaStream>> {
        self.get()?.home()
    }

    fn acquire<'a>(&'a self, gpu: &'a gpu::Device, tracking: Option<Tracking<'a>>) -> Acquired<'a> {
        self.get()?.acquire(gpu, tracking)
    }
}

impl<T> Writable for OnceLock<CudaSlice<T>> {
    fn acquire_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Option<(u64, SyncOnDrop<'a>)> {
        self.get_mut()?.acquire_mut(stream)
    }
}
