//! NCCL's calls, with no wrapper around them.

use std::ffi::c_int;

use libloading::Library;
use symfuse::{Communicator, Error, Result};
use symfuse_support::operation::Kind;

use crate::cases::{Element, Message};

/// The kernels of `benches/cpp/nccl_rivals.cu`.
pub const RIVALS: &str = "nccl_rivals.fatbin";

/// The message as a call that can be repeated. [`Error::Unsupported`] from it is NCCL's refusal.
///
/// # Safety
///
/// For as long as it is called, `comm` lives, both addresses hold the message and all ranks call alike.
pub unsafe fn call(comm: &Communicator, message: Message, [send, recv]: [u64; 2]) -> Result<impl Fn() -> Result<()>> {
    let (case, missing) = (message.case(), |error: libloading::Error| Error::NoNccl(error.to_string()));
    let on_gpu = comm.nccl_comm().zip(comm.stream().map(|stream| stream.cu_stream()));
    let (handle, stream) = on_gpu.ok_or_else(|| Error::Unsupported("NCCL needs a GPU".to_owned()))?;
    let count: usize = case.chunk_bytes / message.element.data_type().bytes;
    let (sum, root): (c_int, _) = (0, case.operation.root as c_int);
    let [next, previous] = [1, comm.size() - 1].map(|step| ((comm.rank() + step) % comm.size()) as c_int);
    let data: c_int = match message.element {
        Element::I8 => 0,
        Element::F32 => 7,
        Element::Bf16 => 9,
        Element::E4m3 => 10,
    };
    // SAFETY: the loader finds, by its soname, the library that `comm` keeps loaded.
    let library = unsafe { Library::new("libnccl.so.2") }.map_err(missing)?;
    macro_rules! bind {
        (@type $argument:ident) => { _ };
        ($name:ident($($argument:ident),*)) => {
            // SAFETY: the arguments have the types of the function's signature, and the rest is the same contract.
            unsafe {
                let function: unsafe extern "C" fn($(bind!(@type $argument)),*) -> u32 =
                    *library.get(stringify!($name)).map_err(missing)?;
                Box::new(move || function($($argument),*)) as Box<dyn Fn() -> u32>
            }
        };
    }
    let steps = match message.op {
        Kind::AllReduce => vec![bind!(ncclAllReduce(send, recv, count, data, sum, handle, stream))],
        Kind::AllGather => vec![bind!(ncclAllGather(send, recv, count, data, handle, stream))],
        Kind::ReduceScatter => vec![bind!(ncclReduceScatter(send, recv, count, data, sum, handle, stream))],
        Kind::AllToAll => vec![bind!(ncclAlltoAll(send, recv, count, data, handle, stream))],
        Kind::Broadcast => vec![bind!(ncclBroadcast(send, recv, count, data, root, handle, stream))],
        Kind::Reduce => vec![bind!(ncclReduce(send, recv, count, data, sum, root, handle, stream))],
        Kind::Gather => vec![bind!(ncclGather(send, recv, count, data, root, handle, stream))],
        Kind::Scatter => vec![bind!(ncclScatter(send, recv, count, data, root, handle, stream))],
        Kind::SendRecv => vec![
            bind!(ncclGroupStart()),
            bind!(ncclSend(send, count, data, next, handle, stream)),
            bind!(ncclRecv(recv, count, data, previous, handle, stream)),
            bind!(ncclGroupEnd()),
        ],
    };
    Ok(move || match steps.iter().map(|step| step()).fold(0, u32::max) {
        0 => Ok(()),
        code => Err(Error::Unsupported(format!("NCCL returned {code} for {message:?}; NCCL_DEBUG=WARN tells why"))),
    })
}
