//! One rank of a communicator.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::error::require;
use crate::messages::Messages;
use crate::rank::{Device, Rank};
use crate::rendezvous::Rendezvous;
use crate::{Options, Result, Traffic, UniqueId, Version, gpu};

/// Where a communicator's kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A GPU, through NCCL.
    #[non_exhaustive]
    Gpu {
        /// The CUDA device's ordinal.
        device: usize,
        /// The version of the loaded NCCL.
        nccl: Version,
        /// How many ranks of this process use the device.
        ranks_on_device: u32,
    },
    /// The CPU back end. Its times are a simulation's.
    Cpu,
}

/// What a rank is and can do.
#[doc(alias = "ncclCommProperties")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Properties {
    /// This rank.
    pub rank: u32,
    /// How many ranks there are.
    pub size: u32,
    /// This rank among those whose memory it can load from and store to.
    pub lsa_rank: u32,
    /// How many ranks those are: the size of a node.
    pub lsa_size: u32,
    /// Whether windows and device communicators work.
    #[doc(alias = "deviceApiSupport")]
    pub device_api: bool,
    /// Whether the LSA team has multicast. The CPU back end emulates it.
    #[doc(alias = "multimemSupport")]
    pub multimem: bool,
    /// Where its kernels run.
    pub backend: Backend,
}

/// One rank of a communicator, from a [`World`](crate::World) or from [`join`](Self::join).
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
        let comm = Self::new(Device::Gpu(gpu::Device::join(id, rank, size, device, options)?), None, options)?;
        comm.require_own_context(device, "`World::gpu`")?;
        Ok(comm)
    }

    /// Ranks in one context must know of each other, so `together` creates them.
    pub(crate) fn require_own_context(&self, device: usize, together: &str) -> Result<()> {
        let contexts = self.rank.gather("join", Ok(gpu::context_id(device)))?;
        require!(
            contexts.iter().all(|context| contexts.iter().filter(|&other| other == context).count() == 1),
            "several ranks of one process joined on one GPU; create such ranks with {together}"
        );
        Ok(())
    }

    pub(crate) fn new(device: Device, rendezvous: Option<Arc<Rendezvous>>, options: &Options) -> Result<Self> {
        let properties = match &device {
            Device::Gpu(gpu) => gpu.properties()?,
            Device::Cpu(cpu) => cpu.properties(),
        };
        let mut rank = Rank { device, properties, rendezvous, windows: 0.into(), messages: Messages::default() };
        if let Device::Gpu(gpu) = &rank.device {
            let lsa_size =
                rank.agree("join", "the size of a node", options.node_size(properties.lsa_size).map(u64::from))? as u32;
            let properties = Properties { lsa_rank: properties.rank % lsa_size, lsa_size, ..properties };
            if lsa_size < properties.size && gpu.is_borrowed() {
                gpu.duplicate(&rank)?;
            }
            // Set-up calls need all ranks, so what one node lacks, none has.
            let support = gpu.open_node(&properties).map(|(api, multimem)| u64::from(api) + u64::from(api && multimem));
            let least = rank.gather("join", support)?.into_iter().min().unwrap_or(0);
            rank.properties = Properties { device_api: least > 0, multimem: least > 1, ..properties };
        }
        Ok(Self { rank: Arc::new(rank) })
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
        self.rank.as_gpu().map(gpu::Device::stream)
    }

    /// Sends all later work to `stream`, after the work that is queued already. Ranks that share a
    /// GPU each need a non-blocking stream of their own.
    ///
    /// # Errors
    ///
    /// On the CPU back end, or if the stream is another device's or the per-thread stream.
    pub fn set_stream(&self, stream: Arc<CudaStream>) -> Result<()> {
        self.rank.gpu("a CUDA stream")?.set_stream(stream)
    }

    /// The `ncclComm_t`, for NCCL calls of your own. It is valid while this rank lives and has not
    /// failed, and must not be used during another call on the rank. The CPU back end has none.
    pub fn nccl_comm(&self) -> Option<*mut c_void> {
        self.rank.as_gpu()?.nccl_comm().ok()
    }

    /// Waits for this rank's stream.
    ///
    /// # Errors
    ///
    /// If this rank has failed, now or earlier.
    pub fn synchronize(&self) -> Result<()> {
        self.rank.synchronize()
    }

    /// Makes this rank fail, from any thread. It waits for nothing.
    ///
    /// The rank's kernels, and NCCL's for it, stop waiting within a second, and its calls return
    /// [`Error::Aborted`](crate::Error::Aborted), or an earlier failure. Peers find it missing.
    #[doc(alias = "ncclCommAbort")]
    pub fn abort(&self) {
        self.rank.abort();
    }

    /// Waits until every rank's stream is idle and its host has come here. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If a rank has failed or does not come.
    pub fn host_barrier(&self) -> Result<()> {
        self.rank.begin_set_up("host_barrier", "", Ok(0))?;
        self.rank.messages.settle(|balance| self.rank.gather("host_barrier", Ok(balance)))
    }

    /// What this rank's finished kernels have asked of the links to other ranks. Only the CPU back
    /// end counts it.
    pub fn remote_traffic(&self) -> Option<Traffic> {
        match &self.rank.device {
            Device::Gpu(_) => None,
            Device::Cpu(cpu) => Some(cpu.traffic()),
        }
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
