//! Ordering a call with the other users of cudarc's memory.

use std::mem;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtrMut, DeviceSlice, SyncOnDrop};

use crate::backend::gpu::Gpu;
use crate::backend::rank::Rank;
use crate::{Result, Stream, require};

/// How a call's buffers are ordered.
pub(crate) struct Tracking<'a> {
    own: Arc<CudaStream>,
    other: Option<&'a CudaStream>,
    has_peers: bool,
}

impl<'a> Tracking<'a> {
    /// For a call that has a tracked buffer. `None` in a capture, where the caller orders them.
    pub fn of(rank: &Rank, stream: Option<Stream<'a>>, has_peers: bool) -> Result<Option<Self>> {
        require!(
            !matches!(stream, Some(Stream::Raw(_))),
            "cudarc cannot order its buffers with a raw stream; pass a `CudaStream`, or raw buffers"
        );
        let other = if let Some(Stream::Cudarc(other)) = stream { Some(other) } else { None };
        let tracking = Self { own: Gpu::of(rank, "a cudarc buffer")?.stream(), other, has_peers };
        Ok((!Stream::Cudarc(tracking.stream()).is_capturing()?).then_some(tracking))
    }

    fn stream(&self) -> &CudaStream {
        self.other.unwrap_or(&self.own)
    }
}

/// Gives a window's memory a cudarc `face`, unless it has one.
///
/// # Safety
///
/// `address` holds `len` elements, and the face is leaked rather than dropped.
pub(super) unsafe fn lend<'a, T>(
    rank: &Rank,
    face: &'a OnceLock<CudaSlice<T>>,
    address: u64,
    len: usize,
) -> Result<CudaView<'a, T>> {
    let stream = Gpu::of(rank, "a cudarc view")?.settled_stream()?;
    let is_capturing = Stream::from(&stream).is_capturing()?;
    let first_face = || {
        // SAFETY: the same contract.
        let mut slice = unsafe { stream.upgrade_device_ptr(address, len) };
        // Other streams then wait for the calls so far.
        drop((!is_capturing).then(|| slice.device_ptr_mut(&stream)));
        slice
    };
    Ok(face.get_or_init(first_face).as_view())
}

/// Has the rank's stream take the face's record over. Every later call follows that.
pub(super) fn hand_over<T>(rank: &Rank, face: &mut OnceLock<CudaSlice<T>>) -> Result<()> {
    if face.get().is_some()
        && let Some(tracking) = Tracking::of(rank, None, false)?
        && let Some(mut slice) = face.take()
    {
        drop(slice.device_ptr_mut(tracking.stream()));
        slice.leak();
        rank.device.precede_calls(None)?;
    }
    Ok(())
}

/// Has the rank's stream wait for the last write. The host's read ends before its borrow, so nothing need wait for it.
pub(super) fn follow_writes<T>(rank: &Rank, face: Option<&CudaSlice<T>>) {
    face.zip(Gpu::if_any(rank)).inspect(|(slice, gpu)| mem::forget(slice.as_view().view_ptr(&gpu.stream())));
}

/// Orders a `write` on the rank's stream with the face's other users.
pub(super) fn while_writing<T, R>(rank: &Rank, face: Option<&mut CudaSlice<T>>, write: impl FnOnce() -> R) -> R {
    let stream = Gpu::if_any(rank).map(Gpu::stream);
    let _in_use = face.zip(stream.as_deref()).map(|(slice, stream)| slice.device_ptr_mut(stream));
    write()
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
    fn acquire<'a>(&'a self, gpu: &'a Gpu, tracking: Option<&'a Tracking<'a>>) -> Acquired<'a>;
}

pub(super) trait Writable: Readable {
    fn acquire_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Option<(u64, SyncOnDrop<'a>)>;
}

/// Has the memory's later users wait for the call, once it is dropped.
pub(crate) struct InUse<'a> {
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
        rank: &'b Rank,
        name: &str,
        tracking: Option<&'b Tracking<'b>>,
    ) -> Result<(u64, Option<InUse<'b>>)> {
        let Some(home) = self.home() else { return Ok((0, None)) };
        let (gpu, stream) = (Gpu::of(rank, "a cudarc buffer")?, tracking.map(Tracking::stream));
        require!(
            gpu.partition(Stream::from(home)).is_ok(),
            "`{name}` is on GPU {} and this rank is on GPU {}; allocate it in that GPU's primary context",
            home.context().ordinal(),
            gpu.context().ordinal(),
        );
        // cudarc keeps no record until a `CudaContext` has made a stream.
        let is_ordered = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
        let streams = stream.filter(|call| !is_ordered(home) || !is_ordered(call)).map(|call| (home.clone(), call));
        if let Some((home, call)) = &streams {
            gpu.check_cudarc_stream(home)?;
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

            fn acquire<'a>(&'a self, gpu: &'a Gpu, tracking: Option<&'a Tracking<'a>>) -> Acquired<'a> {
                Some(match tracking {
                    Some(tracking) => gpu.track_read(self.slice(..), tracking.stream(), tracking.has_peers),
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

    fn acquire<'a>(&'a self, gpu: &'a Gpu, tracking: Option<&'a Tracking<'a>>) -> Acquired<'a> {
        self.get()?.acquire(gpu, tracking)
    }
}

impl<T> Writable for OnceLock<CudaSlice<T>> {
    fn acquire_mut<'a>(&'a mut self, stream: &'a CudaStream) -> Option<(u64, SyncOnDrop<'a>)> {
        self.get_mut()?.acquire_mut(stream)
    }
}
