//! Small allocations, copies, and what the driver knows of an address.

use std::io;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUpointer_attribute};
use cudarc::driver::{CudaContext, CudaStream, result};

use super::capture::Relaxed;
use crate::Result;

/// A little memory that the rank's kernels reach. It is dropped once they have ended.
pub(crate) struct Allocation {
    pub address: u64,
    is_on_host: bool,
    context: Arc<CudaContext>,
}

impl Allocation {
    /// It is zero.
    pub fn on_host(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the memory is new, and has that many bytes.
        unsafe {
            let memory = result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            memory.cast::<u8>().write_bytes(0, bytes);
            Ok(Self { address: memory as u64, is_on_host: true, context: context.clone() })
        }
    }

    pub fn on_device<T: Pod>(stream: &CudaStream, contents: T) -> Result<Self> {
        let (context, contents) = (stream.context().clone(), [contents]);
        context.bind_to_thread()?;
        // SAFETY: the memory is new and large enough, and the copy ends before its source does.
        unsafe {
            let memory = Self { address: result::malloc_sync(size_of::<T>())?, is_on_host: false, context };
            result::memcpy_htod_async(memory.address, &contents, stream.cu_stream())?;
            stream.synchronize()?;
            Ok(memory)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: the member's kernels have ended.
        let _ = unsafe {
            if self.is_on_host { result::free_host(self.address as *mut _) } else { result::free_sync(self.address) }
        };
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
