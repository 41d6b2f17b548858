//! Small allocations, copies, and what the driver knows of an address.

use std::sync::Arc;
use std::{io, ptr};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUpointer_attribute};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::capture::Relaxed;
use crate::Result;

/// A little of the host's memory, zero at first, that the rank's kernels reach too. It is dropped once they have ended.
///
/// Memory from CUDA would vanish under the watchdog if the program reset the device.
pub(crate) struct Pinned {
    pub on_host: usize,
    pub on_device: u64,
    bytes: usize,
    context: Arc<CudaContext>,
}

impl Pinned {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        context.bind_to_thread()?;
        // A private page could be copied after a fork, and the GPU would keep the old one.
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: the memory is new, and has that many bytes.
        unsafe {
            let memory = libc::mmap(ptr::null_mut(), bytes, access, kind, -1, 0);
            if memory == libc::MAP_FAILED {
                sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY.result()?;
            }
            let mut pinned = Self { on_host: memory as usize, on_device: 0, bytes, context: context.clone() };
            sys::cuMemHostRegister_v2(memory, bytes, sys::CU_MEMHOSTREGISTER_DEVICEMAP).result()?;
            sys::cuMemHostGetDevicePointer_v2(&raw mut pinned.on_device, memory, 0).result()?;
            Ok(pinned)
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _modes = (self.context.bind_to_thread(), Relaxed::begin());
        // SAFETY: the member's kernels have ended.
        unsafe {
            let _ = sys::cuMemHostUnregister(self.on_host as *mut _);
            libc::munmap(self.on_host as *mut _, self.bytes);
        }
    }
}

/// The same of the GPU's memory.
pub(crate) struct Allocation {
    pub address: u64,
    context: Arc<CudaContext>,
}

impl Allocation {
    pub fn on_device<T: Pod>(stream: &CudaStream, contents: T) -> Result<Self> {
        let (context, contents) = (stream.context().clone(), [contents]);
        context.bind_to_thread()?;
        // SAFETY: the memory is new and large enough, and the copy ends before its source does.
        unsafe {
            let memory = Self { address: result::malloc_sync(size_of::<T>())?, context };
            result::memcpy_htod_async(memory.address, &contents, stream.cu_stream())?;
            stream.synchronize()?;
            Ok(memory)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _modes = (self.context.bind_to_thread(), Relaxed::begin());
        // SAFETY: the member's kernels have ended.
        let _ = unsafe { result::free_sync(self.address) };
    }
}

/// # Safety
///
/// `address` is device memory of at least `data`'s size.
pub(crate) unsafe fn read_on<T: Pod>(stream: &CudaStream, address: u64, data: &mut [T]) -> Result<()> {
    let _mode = Relaxed::begin()?;
    stream.context().bind_to_thread()?;
    // SAFETY: the same contract, and the copy ends before the borrow does.
    unsafe { result::memcpy_dtoh_async(data, address, stream.cu_stream()) }?;
    Ok(stream.synchronize()?)
}

/// What the driver has mapped at an address. All is zero where it knows of nothing.
#[derive(Default)]
pub(crate) struct Mapping {
    pub kind: u32,
    pub device: i32,
    /// No later mapping has the same, even at the same address.
    pub id: u64,
}

impl Mapping {
    pub fn at(address: u64) -> Result<Self> {
        let mut found = Self::default();
        let mut wanted = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        ];
        let mut answers = [(&raw mut found.kind).cast(), (&raw mut found.device).cast(), (&raw mut found.id).cast()];
        // SAFETY: the answers have the attributes' types.
        unsafe { sys::cuPointerGetAttributes(3, wanted.as_mut_ptr(), answers.as_mut_ptr(), address) }.result()?;
        Ok(found)
    }
}

pub(crate) fn is_readable_on_host(address: u64) -> bool {
    // SAFETY: the kernel reads the address as a path, and reports one that it cannot read.
    let status = unsafe { libc::access(address as *const _, libc::F_OK) };
    status == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
