//! Symmetric buffers and views of them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};
use symfuse_kernels::{MulticastPtr, SymPtr, Window, abi};

use crate::error::require;
use crate::rank::{Device, Lease, Rank};
use crate::{Communicator, DeviceCommunicator, Error, Result};

/// A registered window, whatever its element type.
pub(crate) struct Registration {
    pub window: abi::Window,
    /// The allocation's own address, which is not the one that kernels use.
    pub address: u64,
    /// The `ncclWindow_t`.
    pub nccl_window: Option<u64>,
    pub _lease: Lease,
}

/// A buffer of the same length on every rank, which kernels of the LSA team can reach in each other.
///
/// Dropping it waits for the GPU. Where ranks share a GPU that could deadlock, so there the memory
/// is released by the next set-up call, or with the last rank.
pub struct SymBuffer<T> {
    /// A cudarc face for the memory, which must not free it.
    cuda_slice: Option<CudaSlice<T>>,
    registration: Registration,
    rank: Arc<Rank>,
    len: usize,
    element: PhantomData<T>,
}

impl Communicator {
    /// Allocates `len` zeroed elements on every rank, as one window. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If there is no device API support, the ranks' sizes differ, or a rank is out of memory.
    #[doc(alias = "ncclMemAlloc", alias = "ncclCommWindowRegister")]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SymBuffer<T>> {
        let bytes = self.begin_window::<T>("alloc", len)?;
        let registration = match &self.rank.device {
            Device::Gpu(gpu) => gpu.alloc_window(&self.rank, bytes),
            Device::Cpu(cpu) => cpu.alloc_window(&self.rank, bytes),
        };
        Ok(SymBuffer::new(&self.rank, registration?, len))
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
    pub unsafe fn register<T: Pod>(&self, address: u64, len: usize) -> Result<SymBuffer<T>> {
        let gpu = self.rank.gpu("registering device memory")?;
        let bytes = self.begin_window::<T>("register", len)?;
        // SAFETY: the same contract.
        let registration = unsafe { gpu.register_window(&self.rank, address, bytes) }?;
        Ok(SymBuffer::new(&self.rank, registration, len))
    }

    fn begin_window<T>(&self, call: &'static str, len: usize) -> Result<u64> {
        const {
            assert!(
                size_of::<T>() > 0 && align_of::<T>() <= 4096,
                "an element needs a size, and at most page alignment"
            )
        };
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
        let bytes =
            bytes.ok_or_else(|| Error::InvalidArgument(format!("{len} elements are more than any memory holds")));
        self.rank.begin_set_up(
            call,
            "the size in bytes",
            self.rank.require_device_api().and(bytes.map(|bytes| bytes as u64)),
        )
    }
}

impl<T: Pod> SymBuffer<T> {
    fn new(rank: &Arc<Rank>, registration: Registration, len: usize) -> Self {
        // SAFETY: the memory holds `len` elements, and `drop` leaks the slice rather than freeing it.
        let slice = |gpu: &crate::gpu::Device| unsafe { gpu.stream().upgrade_device_ptr(registration.address, len) };
        let cuda_slice = rank.as_gpu().map(slice);
        Self { cuda_slice, registration, rank: rank.clone(), len, element: PhantomData }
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

    /// Its first element through the switch, for this rank's kernels.
    ///
    /// # Errors
    ///
    /// If `dev_comm` is another rank's, or was created without [`multimem`](crate::Requirements::multimem).
    #[doc(alias = "ncclGetLsaMultimemDevicePointer")]
    pub fn multicast_ptr(&self, dev_comm: &DeviceCommunicator) -> Result<MulticastPtr<T>> {
        SymView::from(self).belongs_to(&dev_comm.rank, "the buffer")?;
        let message = "the device communicator has no multicast group; create it with `multimem(true)`";
        let handle = dev_comm.handle().multimem().ok_or_else(|| Error::InvalidArgument(message.to_owned()))?;
        Ok(self.sym_ptr().multimem(handle))
    }

    pub(crate) fn flat_base(&self) -> u64 {
        self.registration.window.flat_base
    }

    /// The `ncclWindow_t`, for kernels written in C++. The CPU back end has none.
    pub fn nccl_window(&self) -> Option<u64> {
        self.registration.nccl_window
    }

    /// This rank's memory for cudarc. Use it on the communicator's stream, or order the streams
    /// yourself. The CPU back end has none.
    pub fn cuda_view(&self) -> Option<CudaView<'_, T>> {
        self.cuda_slice.as_ref().map(|slice| slice.as_view())
    }

    /// Like [`cuda_view`](Self::cuda_view), for writing.
    pub fn cuda_view_mut(&mut self) -> Option<CudaViewMut<'_, T>> {
        self.cuda_slice.as_mut().map(|slice| slice.as_view_mut())
    }

    /// A part of it.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<SymView<'_, T>> {
        let Range { start, end } = resolve(&range, self.len)?;
        Ok(SymView { buffer: self, start, len: end - start })
    }

    /// A part of it, for writing.
    ///
    /// # Errors
    ///
    /// If `range` is not inside it.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SymViewMut<'_, T>> {
        self.slice(range).map(SymViewMut)
    }

    /// See [`SymView::read`].
    ///
    /// # Errors
    ///
    /// If a kernel of this rank has failed.
    pub fn read(&self) -> Result<Vec<T>> {
        SymView::from(self).read()
    }

    /// See [`SymViewMut::write`].
    ///
    /// # Errors
    ///
    /// If the lengths differ, or a kernel of this rank has failed.
    pub fn write(&mut self, data: &[T]) -> Result<()> {
        SymViewMut::from(self).write(data)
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

/// A part of a [`SymBuffer`].
#[derive(Clone, Copy, Debug)]
pub struct SymView<'a, T> {
    buffer: &'a SymBuffer<T>,
    start: usize,
    len: usize,
}

impl<T: Pod> SymView<'_, T> {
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
        bytemuck::must_cast::<_, Window>(self.buffer.registration.window).at_byte(self.byte_offset())
    }

    /// Waits for the communicator's stream, then copies this rank's elements to the host.
    ///
    /// # Errors
    ///
    /// If a kernel of this rank has failed.
    pub fn read(&self) -> Result<Vec<T>> {
        let rank = &self.buffer.rank;
        rank.synchronize()?;
        let mut data = bytemuck::allocation::try_zeroed_vec(self.len).map_err(|()| {
            Error::Unsupported(format!("the host has no memory for {} elements; read a slice", self.len))
        })?;
        // SAFETY: the view is inside live memory, and this rank's kernels have ended.
        unsafe {
            match &rank.device {
                Device::Gpu(gpu) => gpu.read(self.address(), &mut data)?,
                Device::Cpu(_) => (self.address() as *const T).copy_to_nonoverlapping(data.as_mut_ptr(), self.len),
            }
        }
        Ok(data)
    }

    fn byte_offset(&self) -> u64 {
        (self.start * size_of::<T>()) as u64
    }

    pub(crate) fn address(&self) -> u64 {
        self.buffer.registration.address + self.byte_offset()
    }

    pub(crate) fn belongs_to(&self, rank: &Arc<Rank>, name: &str) -> Result<()> {
        require!(
            Arc::ptr_eq(&self.buffer.rank, rank),
            "{name} belongs to another rank or communicator; pass this rank's own"
        );
        Ok(())
    }
}

impl<'a, T> From<&'a SymBuffer<T>> for SymView<'a, T> {
    fn from(buffer: &'a SymBuffer<T>) -> Self {
        Self { buffer, start: 0, len: buffer.len }
    }
}

/// A part of a [`SymBuffer`] that may be written.
#[derive(Debug)]
pub struct SymViewMut<'a, T>(pub(crate) SymView<'a, T>);

impl<T: Pod> SymViewMut<'_, T> {
    /// The same part, for reading.
    pub fn as_view(&self) -> SymView<'_, T> {
        self.0
    }

    /// Waits for the communicator's stream, then copies `data` to this rank's elements.
    ///
    /// # Errors
    ///
    /// If the lengths differ, or a kernel of this rank has failed.
    pub fn write(&mut self, data: &[T]) -> Result<()> {
        let (rank, len) = (&self.0.buffer.rank, self.0.len);
        require!(data.len() == len, "cannot write {} elements to {len}; slice the buffer to match", data.len());
        rank.synchronize()?;
        // SAFETY: the view is inside live memory, and this rank's kernels have ended.
        unsafe {
            match &rank.device {
                Device::Gpu(gpu) => gpu.write(self.0.address(), data)?,
                Device::Cpu(_) => (self.0.address() as *mut T).copy_from_nonoverlapping(data.as_ptr(), len),
            }
        }
        Ok(())
    }
}

impl<'a, T> From<&'a mut SymBuffer<T>> for SymViewMut<'a, T> {
    fn from(buffer: &'a mut SymBuffer<T>) -> Self {
        Self(SymView::from(&*buffer))
    }
}
