//! One kernel, compiled for one GPU.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute, CUjit_option, CUlimit};
use cudarc::driver::{CudaContext, CudaStream, result};
use symfuse_kernels::abi::FAULT_SINK_SYMBOL;

use super::capture::Relaxed;
use super::driver::driver_version;
use crate::backend::stream::Entered;
use crate::common::threads::lock;
use crate::{Error, Grid, Result, Stream, Version};

/// Formatting calls through pointers, so the driver cannot tell its stack. A float takes up to 5 KiB.
const STACK_FOR_PRINTING: usize = 8 << 10;

pub(crate) struct Module {
    module: sys::CUmodule,
    function: sys::CUfunction,
    context: Arc<CudaContext>,
    pub max_threads: u32,
    pub max_shared_bytes: u32,
    can_start_early: bool,
    /// The last block's shared bytes and threads asked about in the high half, and the answer in the low half.
    last_residency: AtomicU64,
}

// SAFETY: the driver's module and function handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Module {
    /// If it uses variables, its faults go to `sink`. `stream` is idle.
    pub fn load(stream: &CudaStream, ptx: &symfuse_ptx::Module, name: &str, sink: u64) -> Result<Self> {
        let c_string = |text: String| {
            CString::new(text).map_err(|_| Error::InvalidArgument("the PTX holds a NUL byte".to_owned()))
        };
        stream.context().bind_to_thread()?;
        let mut entry = Self {
            // Graphs can hold such launches from CUDA 12.3 on.
            can_start_early: ptx.awaits_earlier_kernels && driver_version()? >= Version::new(12, 3, 0),
            module: compile(&c_string(ptx.text.clone())?, name)?,
            function: ptr::null_mut(),
            context: stream.context().clone(),
            max_threads: 0,
            max_shared_bytes: 0,
            last_residency: AtomicU64::new(0),
        };
        // SAFETY: the module is live, and `symfuse-kernels` defines the variable as a `u64`.
        unsafe {
            entry.function = result::module::get_function(entry.module, c_string(name.to_owned())?)?;
            let get = |attribute| result::function::get_function_attribute(entry.function, attribute);
            let most_shared = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            if ptx.uses_shared_memory {
                let all = entry
                    .context
                    .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
                let left = all - get(CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
                result::function::set_function_attribute(entry.function, most_shared, left)?;
            }
            entry.max_shared_bytes = get(most_shared)?.unsigned_abs();
            entry.max_threads = get(CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?.unsigned_abs();
            let frames = get(CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?.unsigned_abs() as usize;
            reserve_stack(&entry.context, frames + if ptx.prints { STACK_FOR_PRINTING } else { 0 })?;
            if !ptx.uses_variables {
                return Ok(entry);
            }
            let (variable, _) = result::module::get_global(entry.module, FAULT_SINK_SYMBOL.to_owned())?;
            let (address, _mode) = ([sink], Relaxed::begin()?);
            result::memcpy_htod_async(variable, &address, stream.cu_stream()).and(stream.synchronize())?;
        }
        Ok(entry)
    }

    pub fn blocks_per_multiprocessor(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let (last, block) = (self.last_residency.load(Ordering::Relaxed), u64::from(shared_bytes << 11 | threads));
        if last >> 32 == block {
            return Ok(last as u32);
        }
        let _callers = Entered::anywhere()?;
        self.context.bind_to_thread()?;
        // SAFETY: the function is live.
        let per_multiprocessor = unsafe {
            result::occupancy::max_active_block_per_multiprocessor(self.function, threads as i32, shared_bytes as usize)
        }?;
        let blocks = per_multiprocessor.unsigned_abs();
        self.last_residency.store(block << 32 | u64::from(blocks), Ordering::Relaxed);
        Ok(blocks)
    }

    /// `has_room` allows an early start.
    ///
    /// # Safety
    ///
    /// `arguments` point to values of the kernel's parameter types, and its contract holds.
    pub unsafe fn launch(
        &self,
        stream: Stream<'_>,
        grid: Grid,
        has_room: bool,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        self.context.bind_to_thread()?;
        // SAFETY: zero is a valid attribute.
        let mut early_start: sys::CUlaunchAttribute = unsafe { mem::zeroed() };
        early_start.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early_start.value.programmaticStreamSerializationAllowed = 1;
        let Grid { blocks, threads, .. } = grid;
        let config = sys::CUlaunchConfig {
            gridDimX: blocks[0],
            gridDimY: blocks[1],
            gridDimZ: blocks[2],
            blockDimX: threads[0],
            blockDimY: threads[1],
            blockDimZ: threads[2],
            sharedMemBytes: grid.shared_bytes,
            hStream: stream.handle(),
            attrs: &raw mut early_start,
            numAttrs: (has_room && self.can_start_early).into(),
        };
        // SAFETY: the same contract.
        Ok(unsafe { sys::cuLaunchKernelEx(&raw const config, self.function, arguments.as_mut_ptr(), ptr::null_mut()) }
            .result()?)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _modes = (self.context.bind_to_thread(), Relaxed::begin());
        // SAFETY: the clique keeps its modules until its kernels have ended.
        let _ = unsafe { result::module::unload(self.module) };
    }
}

/// Growing the threads' stacks waits for the whole GPU. Left to a launch, that would hold up the launch of a rank on
/// the same GPU, for which a running kernel may be waiting.
fn reserve_stack(context: &CudaContext, bytes: usize) -> Result<()> {
    /// All communicators on a GPU share its limit, and none may lower what another has just raised.
    static GROWING: Mutex<BTreeMap<usize, Arc<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let is_short = || context.get_limit(CUlimit::CU_LIMIT_STACK_SIZE).map(|limit| limit < bytes);
    if is_short()? {
        let of_gpu = lock(&GROWING).entry(context.ordinal()).or_default().clone();
        let (_turn, _mode) = (lock(&of_gpu), Relaxed::begin()?);
        if is_short()? {
            context.set_limit(CUlimit::CU_LIMIT_STACK_SIZE, bytes)?;
        }
    }
    Ok(())
}

fn compile(ptx: &CStr, name: &str) -> Result<sys::CUmodule> {
    let (mut module, mut log) = (ptr::null_mut(), [0u8; 4096]);
    let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: the text ends in NUL, and the log has the stated size.
    let status = unsafe {
        sys::cuModuleLoadDataEx(&raw mut module, ptx.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr())
    };
    status.result().map(|()| module).map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        Error::Ptx { kernel: name.to_owned(), log: format!("{error} {log}") }
    })
}
