//! A collective as the program has asked for it.

use std::ffi::c_int;

use symfuse_collectives::Collective::{self, *};

use crate::nccl::abi::{Handle, Opaque, RawStream, Status};
use crate::nccl::real::real;

#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    pub collective: Collective,
    pub send: u64,
    pub recv: u64,
    pub count: usize,
    pub data_type: c_int,
    /// These two are zero where the operation has none.
    pub op: c_int,
    pub root: c_int,
    pub comm: Handle,
    pub stream: RawStream,
    /// That of a function such as `ncclAllReduceConfig`.
    pub config: Option<Opaque>,
}

impl Call {
    /// Hands it to NCCL.
    pub unsafe fn pass_on(&self) -> Status {
        let &Self { collective, send, recv, count, data_type, op, root, comm, stream, config, .. } = self;
        macro_rules! either {
            ($plain:ident, $configured:ident $(, $more:ident)*) => {
                match config {
                    None => real!($plain(send, recv, count, data_type, $($more,)* comm, stream)),
                    Some(config) => real!($configured(send, recv, count, data_type, $($more,)* comm, stream, config)),
                }
            };
        }
        // SAFETY: see the crate's contract.
        unsafe {
            match collective {
                AllReduce => either!(ncclAllReduce, ncclAllReduceConfig, op),
                Broadcast => either!(ncclBroadcast, ncclBroadcastConfig, root),
                Reduce => either!(ncclReduce, ncclReduceConfig, op, root),
                AllGather => either!(ncclAllGather, ncclAllGatherConfig),
                ReduceScatter => either!(ncclReduceScatter, ncclReduceScatterConfig, op),
                AllToAll => either!(ncclAlltoAll, ncclAlltoAllConfig),
                Gather => either!(ncclGather, ncclGatherConfig, root),
                _ => either!(ncclScatter, ncclScatterConfig, root),
            }
        }
    }
}
