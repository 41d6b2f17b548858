//! The collectives.

use std::ffi::{c_int, c_void};

use symfuse_host::Collective;
use symfuse_host::cudarc::driver::sys::CUstream;
use symfuse_host::foreign::{NormOutput, RawCall, RawNorm};

use crate::codes::{DataType, RedOp, element, operator};
use crate::comm::{Comm, rank};
use crate::status::{Status, report};

/// Defines each function from what it has between `data_type` and `comm`.
macro_rules! collectives {
    ($($name:ident = $collective:ident($count:ident $(, op: $op:ident)? $(, root: $root:ident)?);)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            send: *const c_void,
            recv: *mut c_void,
            $count: usize,
            data_type: DataType,
            $($op: RedOp,)?
            $($root: c_int,)?
            comm: Comm,
            stream: CUstream,
        ) -> Status {
            report(stringify!($name), || {
                let call = || Ok(RawCall {
                    collective: Collective::$collective,
                    buffers: [send as u64, recv as u64],
                    count: $count,
                    element: element(data_type)?,
                    op: None$(.or(Some(operator($op)?)))?,
                    root: 0 $(| $root)?,
                });
                // SAFETY: the header's contract.
                unsafe { rank(comm)?.run(call(), stream) }
            })
        }
    )*};
}

collectives! {
    symfuseAllReduce = AllReduce(count, op: op);
    symfuseBroadcast = Broadcast(count, root: root);
    symfuseReduce = Reduce(count, op: op, root: root);
    symfuseAllGather = AllGather(send_count);
    symfuseReduceScatter = ReduceScatter(recv_count, op: op);
    symfuseAlltoAll = AllToAll(count);
    symfuseGather = Gather(count, root: root);
    symfuseScatter = Scatter(count, root: root);
}

/// Defines each function from what it has between `output` and `tokens`.
macro_rules! norms {
    ($($name:ident($($parameter:ident: $type:ty)?) = $format:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            input: *const c_void,
            residual: *mut c_void,
            weight: *const c_void,
            output: *mut c_void,
            $($parameter: $type,)?
            tokens: usize,
            hidden: usize,
            epsilon: f32,
            data_type: DataType,
            comm: Comm,
            stream: CUstream,
        ) -> Status {
            report(stringify!($name), || {
                let buffers = [input as u64, residual as u64, weight as u64, output as u64];
                let norm = element(data_type).map(|element| RawNorm { buffers, output: $format, tokens, hidden, epsilon, element });
                // SAFETY: the header's contract.
                unsafe { rank(comm)?.all_reduce_rms_norm(norm, stream) }
            })
        }
    )*};
}

norms! {
    symfuseAllReduceRmsNorm() = NormOutput::Unquantised;
    symfuseAllReduceRmsNormFp8(scale: f32) = NormOutput::Fp8 { scale };
    symfuseAllReduceRmsNormFp8PerToken(scales: *mut f32) = NormOutput::Fp8PerToken { scales: scales as u64 };
}
