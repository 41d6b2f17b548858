//! NCCL's side: `ncclAllReduce` with no wrapper around it, and the kernels of `benches/cpp`.

#[path = "../../../tests/cpp/launch.rs"]
mod launch;

use std::ffi::{c_int, c_void};

pub(crate) use launch::{CppKernel, CppModule, HEADERS, arguments};
use libloading::Library;
use symfuse::cudarc::driver::sys::CUstream;
use symfuse::{Communicator, Error, Result, SymBuffer};

use crate::pattern::Element;

pub fn load_kernels(comm: &Communicator) -> Result<CppModule> {
    CppModule::load(comm, "nccl_rivals.fatbin")
}

/// An `ncclSymPtr`.
pub fn sym_ptr<T: bytemuck::Pod>(buffer: &SymBuffer<T>, byte_offset: usize) -> [u64; 2] {
    [buffer.nccl_window().unwrap_or(0), byte_offset as u64]
}

type Signature = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, *mut c_void, CUstream) -> u32;

pub struct NcclAllReduce {
    function: Signature,
    _library: Library,
}

impl NcclAllReduce {
    /// The loader finds the library that the communicators use by its soname.
    pub fn find() -> anyhow::Result<Self> {
        // SAFETY: the library is loaded already, and this is the function's signature.
        unsafe {
            let library = Library::new("libnccl.so.2")?;
            Ok(Self { function: *library.get("ncclAllReduce")?, _library: library })
        }
    }

    /// A sum, as a call that can be repeated.
    ///
    /// # Safety
    ///
    /// For as long as it is called, both addresses hold `count` elements and all ranks call alike.
    pub unsafe fn sum(
        &self,
        comm: &Communicator,
        element: Element,
        [send, recv]: [u64; 2],
        count: usize,
    ) -> impl Fn() -> Result<()> {
        let data_type = match element {
            Element::I8 => 0,
            Element::F32 => 7,
            Element::Bf16 => 9,
            Element::E4m3 => 10,
        };
        let (handle, stream) = comm.nccl_comm().zip(comm.stream()).expect("a GPU rank");
        // SAFETY: the same contract.
        move || match unsafe { (self.function)(send, recv, count, data_type, 0, handle, stream.cu_stream()) } {
            0 => Ok(()),
            status => Err(Error::Unsupported(format!("ncclAllReduce returned {status}; NCCL_DEBUG=WARN tells why"))),
        }
    }
}
