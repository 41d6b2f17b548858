//! One rank of a communicator.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::backend::gpu::Gpu;
use crate::backend::rank::Rank;
use crate::{Error, Options, Properties, Result, SetUp, Stream, Traffic, UniqueId, require};

/// One rank of a communicator, from a [`World`](crate::World), [`join`](Self::join) or [`wrap`](Self::wrap).
///
/// What it creates keeps it alive, so things may be dropped in any order.
#[doc(alias = "ncclComm_t")]
pub struct Communicator {
    pub(crate) rank: Arc<Rank>,
}

impl Communicator {
    /// Becomes `rank` of `size`, on CUDA device `device`, and waits for the other ranks, which are
    /// other processes or threads with other GPUs.
    ///
    /// # Errors
    ///
    /// If the driver, the device or NCCL is missing or too old, or not all ranks come by the timeout.
    #[doc(alias = "ncclCommInitRank")]
    pub fn join(id: UniqueId, rank: u32, size: u32, device: usize, options: &Options) -> Result<Self> {
        require!(rank < size && i32::try_from(size).is_ok(), "there is no rank {rank} among {size} ranks");
        Ok(Self { rank: Rank::new(Gpu::open_one(id, rank, size, device, options)?, None, options)? })
    }

    pub(crate) fn set_absent(&self, absent: bool) {
        if let Some(rendezvous) = &self.rank.rendezvous {
            rendezvous.set_absent(self.rank(), absent);
        }
    }

    /// This rank.
    pub fn rank(&self) -> u32 {
        self.rank.properties.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.rank.properties.size
    }

    /// What this rank is and can do.
    pub fn properties(&self) -> &Properties {
        &self.rank.properties
    }

    /// The stream that launches and copies go to. The CPU back end has no CUDA stream.
    pub fn stream(&self) -> Option<Arc<CudaStream>> {
        Gpu::if_any(&self.rank).map(Gpu::stream)
    }

    /// Sends all later work to `stream`, after the work that is queued already. Ranks that share a
    /// GPU each need a non-blocking stream of their own.
    ///
    /// # Errors
    ///
    /// On the CPU back end, or if the stream is another device's or the per-thread stream.
    pub fn set_stream(&self, stream: Arc<CudaStream>) -> Result<()> {
        Gpu::of(&self.rank, "a CUDA stream")?.set_stream(stream)
    }

    /// Has each of `streams` wait for the work that is queued on all of them.
    ///
    /// # Errors
    ///
    /// If one is not of this rank's GPU.
    pub fn join_streams(&self, streams: &[Stream<'_>]) -> Result<()> {
        let (device, Some((&first, others))) = (&self.rank.device, streams.split_first()) else { return Ok(()) };
        let _context = device.enter()?;
        others.iter().try_for_each(|&other| device.join_streams([first, other].map(Some)))?;
        others.iter().try_for_each(|&other| device.join_streams([other, first].map(Some)))
    }

    /// The `ncclComm_t`, for NCCL calls of your own. It is valid while this rank lives and has not
    /// failed, and must not be used during another call on the rank. The CPU back end has none.
    pub fn nccl_comm(&self) -> Option<*mut c_void> {
        Gpu::if_any(&self.rank)?.nccl_comm().ok()
    }

    /// Waits for this rank's stream.
    ///
    /// # Errors
    ///
    /// If this rank has failed, now or earlier.
    pub fn synchronize(&self) -> Result<()> {
        self.rank.synchronize()
    }

    /// Looks for a failure, and waits for nothing.
    ///
    /// # Errors
    ///
    /// If this rank has failed, or NCCL's work for it.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn check(&self) -> Result<()> {
        self.rank.health().check().and_then(|()| self.rank.device.check_network())
    }

    /// Makes this rank fail, from any thread. It waits for nothing.
    ///
    /// The rank's kernels, and NCCL's for it, stop waiting within a second, and its calls return
    /// [`Error::Aborted`], or an earlier failure. Peers find it missing.
    #[doc(alias = "ncclCommAbort")]
    pub fn abort(&self) {
        self.rank.health().fail(Error::Aborted { rank: self.rank() });
        self.set_absent(true);
    }

    /// Waits until every rank's stream is idle and its host has come here. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If a rank has failed or does not come.
    pub fn host_barrier(&self) -> Result<()> {
        let set_up = self.begin_set_up("host_barrier")?;
        self.rank.messages.settle(|balance| set_up.gather(Ok(balance)))
    }

    /// Begins a [set-up call](crate#set-up-calls) of your own, in which the ranks can compare their arguments.
    ///
    /// # Errors
    ///
    /// If a rank has failed, does not come, or is in a call of another `name`.
    pub fn begin_set_up(&self, name: &'static str) -> Result<SetUp<'_>> {
        self.rank.begin_set_up(name, "", Ok(0))
    }

    /// What this rank's finished kernels have asked of the links to other ranks. Only the CPU back
    /// end counts it.
    pub fn remote_traffic(&self) -> Option<Traffic> {
        self.rank.device.traffic()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.set_absent(true);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Communicator").field(self.properties()).finish()
    }
}
