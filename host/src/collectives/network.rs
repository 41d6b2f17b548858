//! What is left to NCCL, or on the CPU back end to its stand-in.
//!
//! The contract of every call: the transfers' buffers have their lengths, and live until the
//! streams have done the work.

use super::call::{Collective, Kind, Transfer};
use super::{nccl, stand_in};
use crate::Result;
use crate::gpu::Stream;
use crate::rank::{Device, Rank};

/// The ranks that take part.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    World,
    /// Those that have this rank's place in their nodes.
    Rail,
}

/// A send or a receive, and its stream.
pub(super) type Message<'a> = (Kind, Transfer, Option<Stream<'a>>);

pub(super) unsafe fn collective(
    rank: &Rank,
    scope: Scope,
    collective: Collective,
    transfer: &Transfer,
    stream: Option<Stream<'_>>,
) -> Result<()> {
    // SAFETY: see the module's contract.
    unsafe {
        match &rank.device {
            _ if transfer.bytes == 0 => Ok(()),
            Device::Cpu(cpu) => stand_in::collective(rank, cpu, scope, collective, *transfer),
            Device::Gpu(gpu) => gpu.run_nccl(stream, |comm, stream| {
                let handle = if scope == Scope::Rail { comm.rail() } else { comm.handle };
                nccl::enqueue(comm, handle, Kind::Collective(collective), transfer, stream)
            }),
        }
    }
}

/// Runs the messages side by side.
pub(super) unsafe fn exchange(rank: &Rank, messages: &[Message<'_>]) -> Result<()> {
    let gpu = match &rank.device {
        Device::Gpu(gpu) => gpu,
        // SAFETY: see the module's contract.
        Device::Cpu(cpu) => return unsafe { stand_in::exchange(rank, cpu, messages) },
    };
    gpu.run_nccl(messages.first().and_then(|message| message.2), |comm, _| {
        let own_stream = gpu.stream();
        comm.nccl.grouped(|| {
            // SAFETY: see the module's contract.
            messages.iter().try_for_each(|(kind, transfer, stream)| unsafe {
                nccl::enqueue(comm, comm.handle, *kind, transfer, stream.unwrap_or(Stream::Cudarc(&own_stream)))
            })
        })
    })
}
