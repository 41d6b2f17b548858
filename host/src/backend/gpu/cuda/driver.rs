//! Finding the CUDA driver and its GPUs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, result};

use crate::require;
use crate::{Error, Result, Version};

pub(crate) static DRIVER_STARTED: AtomicBool = AtomicBool::new(false);

/// A GPU of this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its product name.
    pub name: String,
    /// Its compute capability, major and minor.
    pub compute_capability: (u32, u32),
    /// How many multiprocessors it has.
    pub multiprocessors: u32,
    /// Its memory in bytes.
    pub memory: u64,
    /// Whether it can be in a multicast group.
    pub multicast: bool,
}

/// Starts the CUDA driver and tells the newest CUDA version that it supports.
///
/// # Errors
///
/// [`Error::NoGpu`] if there is no driver or GPU; another error if the driver is too old or broken.
pub fn driver_version() -> Result<Version> {
    // SAFETY: loading the driver runs only its own initialisers. cudarc would panic without it.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoGpu("the NVIDIA driver's libcuda.so.1 is not installed".to_owned()));
    }
    DRIVER_STARTED.store(true, Ordering::Relaxed);
    result::init().map_err(|error| match error.0 {
        sys::CUresult::CUDA_ERROR_NO_DEVICE => {
            Error::NoGpu("the driver sees none; check CUDA_VISIBLE_DEVICES".to_owned())
        }
        sys::CUresult::CUDA_ERROR_STUB_LIBRARY => {
            Error::NoGpu("libcuda is the toolkit's stub, not the driver".to_owned())
        }
        _ => error.into(),
    })?;
    let mut code = 0;
    // SAFETY: `code` is writable.
    unsafe { sys::cuDriverGetVersion(&raw mut code) }.result()?;
    let version = Version::new((code / 1000) as u8, (code % 1000 / 10) as u8, 0);
    if version < Version::new(12, 2, 0) {
        return Err(Error::Unsupported(format!("the driver supports CUDA {version}; install one for 12.2 or later")));
    }
    Ok(version)
}

/// This machine's GPUs, by CUDA device ordinal.
///
/// # Errors
///
/// As for [`driver_version`].
pub fn gpus() -> Result<Vec<GpuInfo>> {
    driver_version()?;
    (0..result::device::get_count()?).map(describe).collect()
}

fn describe(ordinal: i32) -> Result<GpuInfo> {
    let device = result::device::get(ordinal)?;
    // SAFETY: `device` is from the driver.
    let attribute = |which| unsafe { result::device::get_attribute(device, which) }.map(i32::unsigned_abs);
    Ok(GpuInfo {
        name: result::device::get_name(device)?,
        compute_capability: (
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ),
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        // SAFETY: `device` is from the driver.
        memory: unsafe { result::device::total_mem(device) }? as u64,
        multicast: supports_multicast(device),
    })
}

/// Calls a driver function that cudarc binds for some CUDA versions only. Each argument is followed by its type.
macro_rules! by_name {
    ($function:ident($($argument:expr => $type:ty),*)) => {{
        use cudarc::driver::sys::{CUresult, culib};
        let function = culib().get::<unsafe extern "C" fn($($type),*) -> CUresult>(stringify!($function));
        function.map_or(CUresult::CUDA_ERROR_NOT_FOUND, |function| function($($argument),*)).result()
    }};
}

pub(super) use by_name;

/// Asks by number, because cudarc's bindings lack this attribute when a program picks CUDA 12.0.
fn supports_multicast(device: sys::CUdevice) -> bool {
    const MULTICAST_SUPPORTED: u32 = 132;
    let mut value = 0;
    // SAFETY: the driver is loaded, and this is the function's signature.
    let status = unsafe {
        by_name!(cuDeviceGetAttribute(&raw mut value => *mut i32, MULTICAST_SUPPORTED => u32, device => sys::CUdevice))
    };
    status.is_ok() && value != 0
}

pub(crate) fn open(device: usize) -> Result<(Arc<CudaContext>, GpuInfo)> {
    let gpus = gpus()?;
    require!(device < gpus.len(), "there is no GPU {device}: this machine has {}, numbered from 0", gpus.len());
    Ok((CudaContext::new(device)?, gpus[device].clone()))
}
