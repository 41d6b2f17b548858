//! What a rank is, and what is asked of it.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use symfuse_kernels::abi;

use crate::Version;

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
    /// How many multiprocessors it has to itself. The CPU back end counts as two, as more only slow it down.
    pub multiprocessors: u32,
    /// The most blocks in a grid behind which the next kernel can start at once.
    pub small_grid: u32,
    /// Where its kernels run.
    pub backend: Backend,
}

/// What a program's own communicator is, from [`Communicator::probe`](crate::Communicator::probe).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// This rank.
    pub rank: u32,
    /// How many ranks there are.
    pub size: u32,
    /// Whether some are outside this rank's LSA team.
    pub spans_nodes: bool,
    /// Whether windows and symfuse's kernels work. NCCL 2.28.9 cannot tell, and is taken to have them.
    pub device_api: bool,
    /// The primary context of its GPU.
    pub context: Arc<CudaContext>,
}

/// What a [`DeviceCommunicator`](crate::DeviceCommunicator) should offer.
#[doc(alias = "ncclDevCommRequirements")]
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Requirements {
    pub(crate) barriers: u32,
    pub(crate) multimem: bool,
    pub(crate) mailbox_threads: u32,
    pub(crate) board_slots: u32,
    pub(crate) has_grid_barrier: bool,
    /// For signed launches.
    pub(crate) has_call_check: bool,
    pub(crate) headers: Option<Version>,
}

impl Requirements {
    /// `barriers` LSA barriers: as a rule, one for each block. With none, blocks are taken not to
    /// wait for each other, and any grid may be launched.
    #[doc(alias = "lsaBarrierCount")]
    pub fn new(barriers: u32) -> Self {
        Self { barriers, ..Self::default() }
    }

    /// Gives each barrier index a [`Mailbox`](symfuse_kernels::Mailbox), in which up to `threads`
    /// threads of a group move data. Each takes 64 bytes per thread and LSA rank.
    pub fn mailbox_threads(self, threads: u32) -> Self {
        Self { mailbox_threads: threads, ..self }
    }

    /// The memory that the mailboxes take on each rank of an LSA team of `lsa_size`.
    pub fn mailbox_bytes(&self, lsa_size: u32) -> u64 {
        let threads = self.mailbox_threads.min(1024).next_multiple_of(abi::MAILBOX_ROW_LANES);
        u64::from(self.barriers) * u64::from(abi::mailbox_bytes(threads, lsa_size))
    }

    /// Gives each rank a [`Board`](symfuse_kernels::Board) of up to 65,536 `slots`. A kernel that opens
    /// it wipes 16 bytes for each.
    pub fn board_slots(self, slots: u32) -> Self {
        Self { board_slots: slots, ..self }
    }

    /// Whether kernels get a [`GridBarrier`](symfuse_kernels::GridBarrier). Every launch's blocks must then be
    /// resident together.
    pub fn grid_barrier(self, has_grid_barrier: bool) -> Self {
        Self { has_grid_barrier, ..self }
    }

    /// Whether kernels get the LSA team's multicast group.
    #[doc(alias = "lsaMultimem")]
    pub fn multimem(self, multimem: bool) -> Self {
        Self { multimem, ..self }
    }

    /// The version of the NCCL headers that C++ kernels were built with, so that
    /// [`nccl_bytes`](crate::DeviceCommunicator::nccl_bytes) has their layout. By default it is the library's.
    pub fn nccl_headers(self, version: Version) -> Self {
        Self { headers: Some(version), ..self }
    }
}

/// What a rank has moved across what would be links between GPUs, barrier flags included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes loaded from other ranks.
    pub loaded: u64,
    /// Bytes stored to other ranks.
    pub stored: u64,
    /// How many one-way trips over a link its kernels waited for, one after another. A wait for a
    /// peer's store is one; loading from a peer, or a fence after storing to one, is two.
    pub trips: u64,
}
