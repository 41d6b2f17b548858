//! Symmetric buffers.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};
use symfuse_kernels::SymPtr;

use super::tracking;
use crate::backend::rank::{Label, Rank, Registration};
use crate::{Communicator, Error, Plain, Result, SymView, SymViewMut};

/// A buffer of the same length on every rank, which kernels of the LSA team can reach in each other.
///
/// Dropping it waits for the GPU. Where a process has several ranks that could deadlock, so there
/// the memory is released by the next set-up call, or with the last rank.
pub struct SymBuffer<T> {
    /// A cudarc face for the memory, which must not free it. It costs each call events, so it is made when first asked for.
    pub(crate) cuda_slice: OnceLock<CudaSlice<T>>,
    pub(crate) registration: Registration,
    pub(crate) rank: Arc<Rank>,
    len: usize,
}

impl Communicator {
    /// Allocates `len` zeroed elements on every rank, as one window. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If there is no device API support, the ranks' sizes differ, or a rank is out of memory.
    #[doc(alias = "ncclMemAlloc", alias = "ncclCommWindowRegister")]
    #[track_caller]
    pub fn alloc<T: Plain>(&self, len: usize) -> Result<SymBuffer<T>> {
        self.alloc_as(len, Label::of::<T>("a window"))
    }

    pub(crate) fn alloc_as<T: Plain>(&self, len: usize, label: Label) -> Result<SymBuffer<T>> {
        let bytes = self.begin_window::<T>("alloc", len)?;
        Ok(SymBuffer::new(&self.rank, self.rank.device.alloc_window(&self.rank, bytes, label)?, len))
    }

    /// Makes a window of `len` elements of memory that the caller has allocated. A
    /// [set-up call](crate#set-up-calls).
    ///
    /// The memory comes from `ncclMemAlloc` or `cuMemCreate`, not from `cudaMalloc` or cudarc.
    /// `address` lies a multiple of 4096 bytes into its allocation, the same on all ranks.
    ///
    /// # Errors
    ///
    /// If the memory is not of that kind, on the CPU back end, and as for [`alloc`](Self::alloc).
    ///
    /// # Safety
    ///
    /// The memory is on this rank's GPU, is in no other window, and is used only through the buffer
    /// until that is dropped and its kernels have ended.
    #[doc(alias = "ncclCommWindowRegister")]
    pub unsafe fn register<T: Plain>(&self, address: u64, len: usize) -> Result<SymBuffer<T>> {
        let bytes = self.begin_window::<T>("register", len)?;
        // SAFETY: the same contract.
        let registration = unsafe { self.rank.device.register_window(&self.rank, address, bytes) }?;
        Ok(SymBuffer::new(&self.rank, registration, len))
    }

    fn begin_window<T>(&self, call: &'static str, len: usize) -> Result<u64> {
        let bytes = self.rank.require_device_api().and(bytes_in::<T>(len));
        self.rank.begin_set_up(call, "the size in bytes", bytes.clone()).and(bytes)
    }
}

pub(super) fn bytes_in<T>(len: usize) -> Result<u64> {
    const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 4096, "an element needs a size, and at most page alignment") };
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    let too_many = || Error::InvalidArgument(format!("{len} elements are more than any memory holds"));
    bytes.map(|bytes| bytes as u64).ok_or_else(too_many)
}

impl<T: Plain> SymBuffer<T> {
    pub(super) fn new(rank: &Arc<Rank>, registration: Registration, len: usize) -> Self {
        Self::unnumbered(
            rank,
            Registration { number: rank.windows.fetch_add(1, Ordering::Relaxed), ..registration },
            len,
        )
    }

    pub(super) fn unnumbered(rank: &Arc<Rank>, registration: Registration, len: usize) -> Self {
        Self { cuda_slice: OnceLock::new(), registration, rank: rank.clone(), len }
    }

    /// How many elements it has on each rank.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first element, for this rank's kernels.
    pub fn sym_ptr(&self) -> SymPtr<T> {
        SymView::from(self).sym_ptr()
    }

    /// The address of this rank's memory, for calls of your own to CUDA or NCCL.
    pub fn address(&self) -> u64 {
        self.registration.address
    }

    /// The `ncclWindow_t`, for kernels written in C++. The CPU back end has none.
    pub fn nccl_window(&self) -> Option<u64> {
        self.registration.nccl_window
    }

    /// This rank's memory for cudarc, which orders its use on any stream with checked calls. A bare
    /// launch is ordered with it on the communicator's stream only.
    ///
    /// # Errors
    ///
    /// On the CPU back end.
    pub fn cuda_view(&self) -> Result<CudaView<'_, T>> {
        // SAFETY: the memory holds `len` elements, and `drop` leaks the slice rather than freeing it.
        unsafe { tracking::lend(&self.rank, &self.cuda_slice, self.registration.address, self.len) }
    }

    /// Like [`cuda_view`](Self::cuda_view), for writing.
    ///
    /// # Errors
    ///
    /// On the CPU back end.
    pub fn cuda_view_mut(&mut self) -> Result<CudaViewMut<'_, T>> {
        self.cuda_view()?;
        self.cuda_slice
            .get_mut()
            .map(CudaSlice::as_view_mut)
            .ok_or_else(|| Error::Unsupported("no cudarc view was made".to_owned()))
    }

    /// A part of it.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<SymView<'_, T>> {
        SymView::from(self).slice(range)
    }

    /// A part of it, for writing.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SymViewMut<'_, T>> {
        SymViewMut::from(self).into_slice(range)
    }

    /// See [`SymView::read`].
    ///
    /// # Errors
    ///
    /// If a kernel of this rank has failed.
    #[track_caller]
    pub fn read(&self) -> Result<Vec<T>> {
        SymView::from(self).read()
    }

    /// See [`SymViewMut::write`].
    ///
    /// # Errors
    ///
    /// If the lengths differ, or a kernel of this rank has failed.
    #[track_caller]
    pub fn write(&mut self, data: &[T]) -> Result<()> {
        SymViewMut::from(self).write(data)
    }
}

impl<'a, T: Plain> From<&'a SymBuffer<T>> for SymView<'a, T> {
    fn from(buffer: &'a SymBuffer<T>) -> Self {
        let SymBuffer { registration, rank, cuda_slice, .. } = buffer;
        Self { registration, rank, cuda_slice: Some(cuda_slice), start: 0, len: buffer.len(), is_staged: false }
    }
}

impl<'a, T: Plain> From<&'a mut SymBuffer<T>> for SymViewMut<'a, T> {
    fn from(buffer: &'a mut SymBuffer<T>) -> Self {
        let (len, SymBuffer { registration, rank, cuda_slice, .. }) = (buffer.len(), buffer);
        let view = SymView { registration, rank, cuda_slice: None, start: 0, len, is_staged: false };
        Self { view, cuda_slice: Some(cuda_slice) }
    }
}

impl<T> Drop for SymBuffer<T> {
    fn drop(&mut self) {
        if let Some(slice) = self.cuda_slice.take() {
            slice.leak();
        }
    }
}

impl<T> fmt::Debug for SymBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymBuffer").field("rank", &self.rank.properties.rank).field("len", &self.len).finish()
    }
}
