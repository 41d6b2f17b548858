//! Loads and launches the C++ kernels that `make gpu-bundle` puts beside the program.

use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::{env, fs, mem, ptr};

use symfuse_host::cudarc::driver::{CudaStream, result, sys};
use symfuse_host::{Communicator, Error, Options, Result, Version};

/// What the Makefile compiles them with.
pub const HEADERS: Version = Version::new(2, 32, 7);

/// The addresses of a launch's arguments.
#[macro_export]
macro_rules! arguments {
    ($($value:expr),*) => { &mut [$(std::ptr::from_ref(&$value).cast_mut().cast()),*] };
}

pub use arguments;

pub fn gpu_stream(comm: &Communicator) -> Result<Arc<CudaStream>> {
    comm.stream().ok_or_else(|| Error::Unsupported("this needs a GPU".to_owned()))
}

/// It stays loaded.
pub struct CppModule(sys::CUmodule);

pub struct CppKernel {
    function: sys::CUfunction,
    starts_early: bool,
}

// SAFETY: a function handle may be used from any thread.
unsafe impl Sync for CppKernel {}

impl CppModule {
    /// [`Error::Unsupported`] says why the kernels cannot run here.
    pub fn load(comm: &Communicator, file: &str) -> Result<Self> {
        let image = env::current_exe().and_then(|program| fs::read(program.with_file_name(file)));
        let image = image.map_err(|_| Error::Unsupported("NCCL's kernels come with `make gpu-bundle`".to_owned()))?;
        if symfuse_host::nccl_version(&Options::new())? < HEADERS {
            return Err(Error::Unsupported(format!("NCCL's kernels need NCCL {HEADERS}")));
        }
        gpu_stream(comm)?.context().bind_to_thread()?;
        // SAFETY: the file is what nvcc made.
        match unsafe { result::module::load_data(image.as_ptr().cast()) } {
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU => {
                Err(Error::Unsupported("NCCL's kernels were built for other REFERENCE_ARCHS".to_owned()))
            }
            module => Ok(Self(module?)),
        }
    }

    pub fn kernel(&self, name: &str) -> Result<CppKernel> {
        let name = CString::new(name).map_err(|error| Error::InvalidArgument(error.to_string()))?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.0, name) }?;
        Ok(CppKernel { function, starts_early: false })
    }
}

impl CppKernel {
    /// Only for a kernel that calls `cudaGridDependencySynchronize`.
    pub fn starting_early(&self, starts_early: bool) -> Self {
        Self { starts_early, ..*self }
    }

    /// # Safety
    ///
    /// `arguments` are the kernel's, and in range.
    pub unsafe fn launch(
        &self,
        comm: &Communicator,
        blocks: u32,
        threads: u32,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let stream = gpu_stream(comm)?;
        stream.context().bind_to_thread()?;
        // SAFETY: zero is valid for both structs, and the rest is the same contract.
        unsafe {
            let (mut config, mut early): (sys::CUlaunchConfig, sys::CUlaunchAttribute) = mem::zeroed();
            early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            early.value.programmaticStreamSerializationAllowed = self.starts_early.into();
            (config.gridDimX, config.gridDimY, config.gridDimZ) = (blocks, 1, 1);
            (config.blockDimX, config.blockDimY, config.blockDimZ) = (threads, 1, 1);
            (config.hStream, config.attrs, config.numAttrs) = (stream.cu_stream(), &raw mut early, 1);
            Ok(sys::cuLaunchKernelEx(&raw const config, self.function, arguments.as_mut_ptr(), ptr::null_mut())
                .result()?)
        }
    }
}
