//! Symmetric buffers.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtrMut};
use symfuse_kernels::{MulticastPtr, SymPtr, abi};

use crate::error::require;
use crate::rank::{Device, Lease, Rank};
use crate::{Communicator, DeviceCommunicator, Error, Result, SymView, SymViewMut, gpu};

/// A type that buffers can hold: any `Pod` type, and others with no padding such as `bool` and `char`.
///
/// A type with padding or with no size does not compile:
///
/// ```compile_fail,E0277
/// # fn refused(comm: &symfuse_host::Communicator) {
/// comm.alloc::<(u8, u32)>(1);
/// # }
/// ```
///
/// ```compile_fail,E0080
/// # let world = symfuse_host::World::cpu(1, &Default::default()).unwrap();
/// world.ranks()[0].alloc::<()>(1);
/// ```
pub trait Plain: NoUninit + CheckedBitPattern + Zeroable + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Zeroable + Send + Sync> Plain for T {}

/// A registered window, whatever its element type.
pub(crate) struct Registration {
    pub window: abi::Window,
    /// The allocation's own address, which is not the one that kernels use.
    pub address: u64,
    /// The `ncclWindow_t`.
    pub nccl_window: Option<u64>,
    /// Its place among the rank's windows, which is the same on all ranks.
    pub number: u32,
    pub _lease: Lease,
}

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
    pub fn alloc<T: Plain>(&self, len: usize) -> Result<SymBuffer<T>> {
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
    pub unsafe fn register<T: Plain>(&self, address: u64, len: usize) -> Result<SymBuffer<T>> {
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

impl<T: Plain> SymBuffer<T> {
    fn new(rank: &Arc<Rank>, registration: Registration, len: usize) -> Self {
        let registration = Registration { number: rank.windows.fetch_add(1, Ordering::Relaxed), ..registration };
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

    /// Its first element through the switch, for this rank's kernels.
    ///
    /// # Errors
    ///
    /// If `dev_comm` is another rank's, or was created without [`multimem`](crate::Requirements::multimem).
    #[doc(alias = "ncclGetLsaMultimemDevicePointer")]
    pub fn multicast_ptr(&self, dev_comm: &DeviceCommunicator) -> Result<MulticastPtr<T>> {
        require!(
            Arc::ptr_eq(&self.rank, &dev_comm.rank),
            "the buffer belongs to another rank or communicator; pass this rank's own"
        );
        let message = "the device communicator has no multicast group; create it with `multimem(true)`";
        let handle = dev_comm.handle().multimem().ok_or_else(|| Error::InvalidArgument(message.to_owned()))?;
        Ok(self.sym_ptr().multimem(handle))
    }

    /// The address of this rank's memory, for calls of your own to CUDA or NCCL.
    pub fn address(&self) -> u64 {
        self.registration.address
    }

    pub(crate) fn flat_base(&self) -> u64 {
        self.registration.window.flat_base
    }

    /// The `ncclWindow_t`, for kernels written in C++. The CPU back end has none.
    pub fn nccl_window(&self) -> Option<u64> {
        self.registration.nccl_window
    }

    /// This rank's memory for cudarc, which orders its use on any stream with the collectives'. Your
    /// own kernels are ordered with it on the communicator's stream only.
    ///
    /// # Errors
    ///
    /// On the CPU back end.
    pub fn cuda_view(&self) -> Result<CudaView<'_, T>> {
        let stream = self.rank.gpu("a cudarc view")?.settled_stream()?;
        let tracking = gpu::Stream::Cudarc(&stream).for_tracking()?;
        let first_face = || {
            // SAFETY: the memory holds `len` elements, and `drop` leaks the slice rather than freeing it.
            let mut slice = unsafe { stream.upgrade_device_ptr(self.registration.address, self.len) };
            // Other streams then wait for the calls so far.
            drop(tracking.map(|stream| slice.device_ptr_mut(stream)));
            slice
        };
        Ok(self.cuda_slice.get_or_init(first_face).as_view())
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
