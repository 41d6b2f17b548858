//! Parts of symmetric buffers.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaSlice, DevicePtrMut};
use symfuse_kernels::{SymPtr, Window};

use crate::buffer::Registration;
use crate::error::require;
use crate::rank::{Device, Rank};
use crate::{Error, Plain, Result, SymBuffer, gpu};

/// A part of a [`SymBuffer`].
#[derive(Clone, Copy)]
pub struct SymView<'a, T> {
    registration: &'a Registration,
    rank: &'a Arc<Rank>,
    cuda_slice: Option<&'a OnceLock<CudaSlice<T>>>,
    start: usize,
    len: usize,
    is_staged: bool,
}

impl<'a, T: Plain> SymView<'a, T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first element, for this rank's kernels.
    pub fn sym_ptr(&self) -> SymPtr<T> {
        bytemuck::must_cast::<_, Window>(self.registration.window).at_byte(self.byte_offset())
    }

    /// The same part, for collectives to treat as a plain buffer. The ranks may then pass different
    /// parts, except to [`Algorithm::Nccl`](crate::Algorithm::Nccl): NCCL knows the window.
    #[must_use]
    pub fn staged(self) -> Self {
        Self { is_staged: true, ..self }
    }

    /// Waits for the communicator's stream, then copies this rank's elements to the host.
    ///
    /// # Errors
    ///
    /// If a kernel of this rank has failed, or has left bits that are no `T`.
    pub fn read(&self) -> Result<Vec<T>> {
        let (own_stream, len) = (self.rank.as_gpu().map(|gpu| gpu.stream()), self.len);
        // It waits for the last write. The read ends before the borrow does, so nothing need wait for it.
        let slice = self.cuda_slice.and_then(OnceLock::get).zip(own_stream.as_deref());
        slice.into_iter().for_each(|(slice, stream)| std::mem::forget(slice.as_view().view_ptr(stream)));
        self.rank.synchronize()?;
        let mut data = Vec::<T>::new();
        data.try_reserve_exact(len)
            .map_err(|_| Error::Unsupported(format!("the host has no memory for {len} elements; read a slice")))?;
        // SAFETY: the view is inside live memory, this rank's kernels have ended, and the bytes
        // become elements only once they are known to be valid.
        unsafe {
            data.as_mut_ptr().write_bytes(0, len);
            let bytes = std::slice::from_raw_parts_mut(data.as_mut_ptr().cast::<u8>(), len * size_of::<T>());
            match &self.rank.device {
                Device::Gpu(gpu) => gpu.read(self.address(), bytes)?,
                Device::Cpu(_) => (self.address() as *const u8).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()),
            }
            let name = std::any::type_name::<T>();
            require!(
                bytemuck::checked::try_cast_slice::<u8, T>(bytes).is_ok(),
                "the buffer holds bits that are no `{name}`; check what wrote to it"
            );
            data.set_len(len);
        }
        Ok(data)
    }

    /// A part of it.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve(&range, self.len)?;
        Ok(Self { start: self.start + start, len: end - start, ..self })
    }

    pub(crate) fn address(&self) -> u64 {
        self.registration.address + self.byte_offset()
    }

    pub(crate) fn registration(&self) -> &'a Registration {
        self.registration
    }

    pub(crate) fn rank(&self) -> &'a Arc<Rank> {
        self.rank
    }

    pub(crate) fn cuda_slice(&self) -> Option<&'a OnceLock<CudaSlice<T>>> {
        self.cuda_slice
    }

    pub(crate) fn is_staged(&self) -> bool {
        self.is_staged
    }

    fn byte_offset(&self) -> u64 {
        (self.start * size_of::<T>()) as u64
    }
}

fn resolve(range: &impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    require!(start <= end && end <= len, "the range {start}..{end} is not inside the buffer's {len} elements");
    Ok(start..end)
}

impl<'a, T: Plain> From<&'a SymBuffer<T>> for SymView<'a, T> {
    fn from(buffer: &'a SymBuffer<T>) -> Self {
        let SymBuffer { registration, rank, cuda_slice, .. } = buffer;
        Self { registration, rank, cuda_slice: Some(cuda_slice), start: 0, len: buffer.len(), is_staged: false }
    }
}

impl<T> fmt::Debug for SymView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymView").field("start", &self.start).field("len", &self.len).finish_non_exhaustive()
    }
}

/// A part of a [`SymBuffer`] that may be written.
#[derive(Debug)]
pub struct SymViewMut<'a, T> {
    view: SymView<'a, T>,
    cuda_slice: Option<&'a mut OnceLock<CudaSlice<T>>>,
}

impl<'a, T: Plain> SymViewMut<'a, T> {
    /// The same part, for reading.
    pub fn as_view(&self) -> SymView<'_, T> {
        SymView { cuda_slice: self.cuda_slice.as_deref(), ..self.view }
    }

    /// A part of it, or with `..` all of it for one call.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SymViewMut<'_, T>> {
        SymViewMut { view: self.view, cuda_slice: self.cuda_slice.as_deref_mut() }.into_slice(range)
    }

    /// The elements before `middle`, and the rest.
    ///
    /// # Errors
    ///
    /// If `middle` is beyond its end.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        let Self { view, cuda_slice } = self;
        let parts = [view.slice(..middle)?, view.slice(middle..)?];
        // Two parts cannot share cudarc's record. The communicator's stream takes it over, and every call follows that.
        if let Some((face, gpu)) = cuda_slice.zip(view.rank.as_gpu())
            && let Some(stream) = gpu::Stream::Cudarc(&gpu.stream()).for_tracking()?
            && let Some(mut slice) = face.take()
        {
            drop(slice.device_ptr_mut(stream));
            slice.leak();
        }
        Ok(parts.map(|view| Self { view, cuda_slice: None }).into())
    }

    /// See [`SymView::staged`].
    #[must_use]
    pub fn staged(self) -> Self {
        Self { view: self.view.staged(), ..self }
    }

    /// Waits for the communicator's stream, then copies `data` to this rank's elements.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or a kernel of this rank has failed.
    pub fn write(&mut self, data: &[T]) -> Result<()> {
        let (SymView { rank, len, .. }, address) = (self.view, self.view.address());
        require!(data.len() == len, "cannot write {} elements to {len}; slice the buffer to match", data.len());
        let own_stream = rank.as_gpu().map(|gpu| gpu.stream());
        let _in_use = self
            .cuda_slice
            .as_deref_mut()
            .and_then(OnceLock::get_mut)
            .zip(own_stream.as_deref())
            .map(|(slice, stream)| slice.device_ptr_mut(stream));
        rank.synchronize()?;
        // SAFETY: the view is inside live memory, and this rank's kernels have ended.
        unsafe {
            match &rank.device {
                Device::Gpu(gpu) => gpu.write(address, bytemuck::cast_slice::<T, u8>(data))?,
                Device::Cpu(_) => (address as *mut T).copy_from_nonoverlapping(data.as_ptr(), len),
            }
        }
        Ok(())
    }

    pub(crate) fn into_slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { view: self.view.slice(range)?, ..self })
    }

    pub(crate) fn into_parts(self) -> (SymView<'a, T>, Option<&'a mut OnceLock<CudaSlice<T>>>) {
        (self.view, self.cuda_slice)
    }
}

impl<'a, T: Plain> From<&'a mut SymBuffer<T>> for SymViewMut<'a, T> {
    fn from(buffer: &'a mut SymBuffer<T>) -> Self {
        let (len, SymBuffer { registration, rank, cuda_slice, .. }) = (buffer.len(), buffer);
        let view = SymView { registration, rank, cuda_slice: None, start: 0, len, is_staged: false };
        Self { view, cuda_slice: Some(cuda_slice) }
    }
}
