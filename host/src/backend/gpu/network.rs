//! The calls that are left to NCCL's own kernels.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use cudarc::driver::{DevicePtr, result};
use symfuse_kernels::ElementType;
use symfuse_kernels::abi::RankState;

use super::Gpu;
use super::cuda::capture::Relaxed;
use crate::backend::rank::{Network, Streams};
use crate::backend::rendezvous::Words;
use crate::nccl::comm::Comm;
use crate::{Error, Reduction, Result, Stream, Transfer};

impl Gpu {
    /// For calls in which NCCL may wait to connect the ranks. If the watchdog ends that, it has the cause.
    fn call_nccl(&self, calls: impl FnOnce(&Comm) -> Result<()>) -> Result<()> {
        let (member, health) = (self.member(), &self.member().health);
        member.with_comm(|comm| health.in_nccl(|| calls(comm))).or_else(|error| health.check().and(Err(error)))
    }
}

impl Network for Gpu {
    unsafe fn transfer(&self, transfers: &[(Transfer, Option<Stream<'_>>)]) -> Result<()> {
        let (member, own) = (self.member(), self.stream());
        let Some(first) = transfers.first().map(|&(_, stream)| stream.unwrap_or(Stream::from(&own))) else {
            return Ok(());
        };
        self.call_nccl(|comm| {
            if first.is_capturing()? {
                member.connection.is_captured.store(true, Ordering::Relaxed);
                let is_unwatched = member.has_unwatched_nccl.load(Ordering::Relaxed);
                member.has_captured_unwatched_nccl.fetch_or(is_unwatched, Ordering::Relaxed);
            }
            // NCCL's kernels start early if they can, and any other work in between prevents that.
            if !self.sharing().overlap.has_room_for(u32::MAX, true) {
                let spare = member.state.address + offset_of!(RankState, spare) as u64;
                // SAFETY: nothing reads the byte.
                unsafe { result::memset_d8_async(spare, 0, 1, first.handle()) }?;
            }
            let enqueue = || {
                // SAFETY: the same contract.
                transfers.iter().try_for_each(|(transfer, stream)| unsafe {
                    comm.enqueue(transfer, stream.map_or(own.cu_stream(), Stream::handle))
                })
            };
            if transfers.len() > 1 { comm.nccl.grouped(enqueue) } else { enqueue() }
        })
    }

    fn check_reduction(&self, by: Reduction) -> Result<()> {
        if matches!(by.element, ElementType::E4m3 | ElementType::E5m2) && self.member().info.compute_capability < (9, 0)
        {
            return Err(Error::Unsupported("NCCL reduces fp8 only from sm_90 on; use a wider type".to_owned()));
        }
        by.nccl_codes().map(drop)
    }

    fn end_stage(&self, stage: u64, kind: u32, stream: Option<Stream<'_>>) -> Result<()> {
        self.on(stream, |stream| self.sharing().end_stage(stage, kind, stream))
    }

    fn leave_unwatched(&self) {
        self.member().has_unwatched_nccl.store(true, Ordering::Relaxed);
    }

    /// The owner of a borrowed communicator cannot ask its parts.
    fn check_network(&self) -> Result<()> {
        let _context = self.enter()?;
        self.member().with_comm(Comm::check_state)
    }

    fn meet(&self, words: Words, ranks: u32, call: &'static str) -> Result<Vec<Words>> {
        // An aborted rank waits for nobody.
        if let Err(aborted @ Error::Aborted { .. }) = self.member().health.check() {
            return Err(aborted);
        }
        let (stream, _mode) = (self.stream(), Relaxed::begin()?);
        let (own, all) = (stream.clone_htod(&words)?, stream.alloc_zeros::<Words>(ranks as usize)?);
        let [send, recv] = [own.device_ptr(&stream).0, all.device_ptr(&stream).0].map(Some);
        let transfer = Transfer { send, recv, bytes: size_of::<Words>() as u64, ..Transfer::default() };
        // SAFETY: the buffers have the right sizes, and are freed in stream order.
        self.call_nccl(|comm| unsafe { comm.enqueue(&transfer, stream.cu_stream()) })?;
        self.member().await_nccl(call)?;
        Ok(stream.clone_dtoh(&all)?)
    }
}
