//! The calls that move data.

use std::ffi::c_int;

use symfuse_collectives::Collective::*;
use symfuse_host::{Error, Stream};

use crate::choice::{Choice, choose};
use crate::comm::Comm;
use crate::exports::group::{self, Taken};
use crate::nccl::abi::{Handle, Opaque, RawStream, Status, export};
use crate::nccl::call::Call;
use crate::nccl::real::real;
use crate::settings::settings;
use crate::status::{fail, report};
use crate::tally::{self, Route};

/// Exports each collective, with and without a config. `op` and `root` come before `comm`, where it has them.
macro_rules! collectives {
    ($($collective:ident: $plain:ident, $configured:ident $(, $more:ident)*;)*) => {$(
        collectives!(@one $collective, $plain, [$($more),*], []);
        collectives!(@one $collective, $configured, [$($more),*], [config]);
    )*};
    (@one $collective:ident, $name:ident, [$($more:ident),*], [$($config:ident)?]) => {
        export! {
            fn $name(
                send: u64, recv: u64, count: usize, data_type: c_int, $($more: c_int,)* comm: Handle, stream: RawStream
                $(, $config: Opaque)?
            ) -> Status = {
                let (name, collective) = (stringify!($name), $collective);
                let bare = Call { name, collective, send, recv, count, data_type, op: 0, root: 0, comm, stream, config: None };
                submit(Call { $($more,)* $(config: Some($config),)? ..bare })
            };
        }
    };
}

collectives! {
    AllReduce: ncclAllReduce, ncclAllReduceConfig, op;
    Broadcast: ncclBroadcast, ncclBroadcastConfig, root;
    Reduce: ncclReduce, ncclReduceConfig, op, root;
    AllGather: ncclAllGather, ncclAllGatherConfig;
    ReduceScatter: ncclReduceScatter, ncclReduceScatterConfig, op;
    AllToAll: ncclAlltoAll, ncclAlltoAllConfig;
    Gather: ncclGather, ncclGatherConfig, root;
    Scatter: ncclScatter, ncclScatterConfig, root;
}

export! {
    fn ncclBcast(data: u64, count: usize, data_type: c_int, root: c_int, comm: Handle, stream: RawStream) -> Status = {
        let (name, collective, config) = ("ncclBcast", Broadcast, None);
        submit(Call { name, collective, send: data, recv: data, count, data_type, op: 0, root, comm, stream, config })
    };

    fn ncclSend(data: u64, count: usize, data_type: c_int, peer: c_int, comm: Handle, stream: RawStream) -> Status =
        message("ncclSend", comm, stream, real!(ncclSend(data, count, data_type, peer, comm, stream)));

    fn ncclRecv(data: u64, count: usize, data_type: c_int, peer: c_int, comm: Handle, stream: RawStream) -> Status =
        message("ncclRecv", comm, stream, real!(ncclRecv(data, count, data_type, peer, comm, stream)));
}

unsafe fn submit(call: Call) -> Status {
    let (Call { name, stream, .. }, comm) = (call, Comm::find(call.comm));
    let choice = choose(&call, comm.as_deref());
    let count = |route| tally::count(name, comm.as_deref().and_then(Comm::ranks), route);
    let status = match choice {
        Choice::Take(rank, raw) => {
            count(Route::Symfuse);
            // SAFETY: see the crate's contract.
            let enqueue = || unsafe { rank.collectives.on_stream(Some(Stream::from_raw(stream as _))).raw(raw) };
            match comm.as_ref().filter(|_| group::is_open()) {
                Some(comm) => group::hold(Taken { comm: comm.clone(), call, raw }),
                None => report(name, enqueue()),
            }
        }
        Choice::PassOn(reason) => {
            count(Route::Nccl(reason));
            // SAFETY: see the crate's contract.
            unsafe { call.pass_on() }
        }
        Choice::Refuse(reason) => {
            count(Route::Refused(reason));
            let why = format!(
                "SYMFUSE_REPRODUCIBLE is set, and this {name} would go to NCCL, as {reason}; change that, or unset it"
            );
            fail(name, &Error::Unsupported(why))
        }
    };
    group::note(call.comm, stream, status)
}

fn message(name: &'static str, comm: Handle, stream: RawStream, status: Status) -> Status {
    if settings().is_debug {
        tally::count(name, Comm::find(comm).as_deref().and_then(Comm::ranks), Route::Nccl("it is no collective"));
    }
    group::note(comm, stream, status)
}
