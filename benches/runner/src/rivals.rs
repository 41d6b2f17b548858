//! NCCL's side: its calls with no wrapper around them, and the kernels of `benches/cpp`.

#[path = "../../../tests/cpp/launch.rs"]
mod launch;

use std::ffi::{c_int, c_void};

pub(crate) use launch::{CppKernel, CppModule, HEADERS, arguments};
use libloading::Library;
use symfuse::cudarc::driver::sys::CUstream;
use symfuse::{Communicator, Error, Result, SymBuffer};

use crate::pattern::Element;
use crate::results::Message;
use crate::shapes::{Op, ROOT};

pub fn load_kernels(comm: &Communicator) -> Result<CppModule> {
    CppModule::load(comm, "nccl_rivals.fatbin")
}

/// An `ncclSymPtr`.
pub fn sym_ptr<T: symfuse::Plain>(buffer: &SymBuffer<T>, byte_offset: usize) -> [u64; 2] {
    [buffer.nccl_window().unwrap_or(0), byte_offset as u64]
}

type Handle = *mut c_void;
type Unrooted = unsafe extern "C" fn(u64, u64, usize, c_int, Handle, CUstream) -> u32;
/// The last number is an operator or a root.
type WithNumber = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, CUstream) -> u32;
type Reduce = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, c_int, Handle, CUstream) -> u32;
type ToPeer = unsafe extern "C" fn(u64, usize, c_int, c_int, Handle, CUstream) -> u32;
type Bracket = unsafe extern "C" fn() -> u32;

pub struct Nccl {
    all_reduce: WithNumber,
    all_gather: Unrooted,
    reduce_scatter: WithNumber,
    all_to_all: Unrooted,
    broadcast: WithNumber,
    reduce: Reduce,
    gather: WithNumber,
    scatter: WithNumber,
    send: ToPeer,
    recv: ToPeer,
    group: [Bracket; 2],
    _library: Library,
}

impl Nccl {
    /// The loader finds the library that the communicators use by its soname.
    pub fn find() -> anyhow::Result<Self> {
        // SAFETY: the library is loaded already, and these are the functions' signatures.
        unsafe {
            let library = Library::new("libnccl.so.2")?;
            Ok(Self {
                all_reduce: *library.get("ncclAllReduce")?,
                all_gather: *library.get("ncclAllGather")?,
                reduce_scatter: *library.get("ncclReduceScatter")?,
                all_to_all: *library.get("ncclAlltoAll")?,
                broadcast: *library.get("ncclBroadcast")?,
                reduce: *library.get("ncclReduce")?,
                gather: *library.get("ncclGather")?,
                scatter: *library.get("ncclScatter")?,
                send: *library.get("ncclSend")?,
                recv: *library.get("ncclRecv")?,
                group: [*library.get("ncclGroupStart")?, *library.get("ncclGroupEnd")?],
                _library: library,
            })
        }
    }

    /// The message as a call that can be repeated. Reductions sum.
    ///
    /// # Safety
    ///
    /// For as long as it is called, both addresses hold the message and all ranks call alike.
    pub unsafe fn call(
        &self,
        comm: &Communicator,
        message: Message,
        [send, recv]: [u64; 2],
    ) -> impl Fn() -> Result<()> {
        const SUM: c_int = 0;
        let data = match message.element {
            Element::I8 => 0,
            Element::F32 => 7,
            Element::Bf16 => 9,
            Element::E4m3 => 10,
        };
        let (handle, stream) = comm.nccl_comm().zip(comm.stream()).expect("a GPU rank");
        let (count, stream, root) = (message.count(), stream.cu_stream(), ROOT as c_int);
        let [next, previous] = [1, comm.size() - 1].map(|step| ((comm.rank() + step) % comm.size()) as c_int);
        move || {
            // SAFETY: the same contract.
            let status = unsafe {
                match message.op {
                    Op::AllReduce => (self.all_reduce)(send, recv, count, data, SUM, handle, stream),
                    Op::AllGather => (self.all_gather)(send, recv, count, data, handle, stream),
                    Op::ReduceScatter => (self.reduce_scatter)(send, recv, count, data, SUM, handle, stream),
                    Op::AllToAll => (self.all_to_all)(send, recv, count, data, handle, stream),
                    Op::Broadcast => (self.broadcast)(send, recv, count, data, root, handle, stream),
                    Op::Reduce => (self.reduce)(send, recv, count, data, SUM, root, handle, stream),
                    Op::Gather => (self.gather)(send, recv, count, data, root, handle, stream),
                    Op::Scatter => (self.scatter)(send, recv, count, data, root, handle, stream),
                    Op::SendRecv => (self.group[0])()
                        .max((self.send)(send, count, data, next, handle, stream))
                        .max((self.recv)(recv, count, data, previous, handle, stream))
                        .max((self.group[1])()),
                }
            };
            match status {
                0 => Ok(()),
                _ => Err(Error::Unsupported(format!(
                    "NCCL returned {status} for {message:?}; NCCL_DEBUG=WARN tells why"
                ))),
            }
        }
    }
}
