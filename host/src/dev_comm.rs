//! Device communicators: the barriers, the mailboxes and the multicast group that kernels use.

use std::fmt;
use std::sync::Arc;

use bytemuck::Zeroable;
use symfuse_kernels::{DevComm, abi};

use crate::error::require;
use crate::rank::{Device, Lease, Rank};
use crate::{Backend, Communicator, Error, Result, SymBuffer, Version};

/// Far more than a GPU has resident warps, and few enough for 32-bit word indices.
const MAX_BARRIERS: u32 = 1 << 20;

/// What a [`DeviceCommunicator`] should offer.
#[doc(alias = "ncclDevCommRequirements")]
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Requirements {
    pub(crate) barriers: u32,
    pub(crate) multimem: bool,
    pub(crate) mailbox_threads: u32,
    pub(crate) board_slots: u32,
    /// For signed launches.
    pub(crate) has_desk: bool,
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

    /// Gives each rank a [`Board`](symfuse_kernels::Board) of up to 65,536 `slots`. A kernel that opens
    /// it wipes 16 bytes for each.
    pub fn board_slots(self, slots: u32) -> Self {
        Self { board_slots: slots, ..self }
    }

    /// Whether kernels get the LSA team's multicast group.
    #[doc(alias = "lsaMultimem")]
    pub fn multimem(self, multimem: bool) -> Self {
        Self { multimem, ..self }
    }

    /// The version of the NCCL headers that C++ kernels were built with, so that
    /// [`DeviceCommunicator::nccl_bytes`] has their layout. By default it is the library's.
    pub fn nccl_headers(self, version: Version) -> Self {
        Self { headers: Some(version), ..self }
    }
}

/// What a back end makes of [`Requirements`].
pub(crate) struct Resources {
    pub window: abi::Window,
    pub barrier_offset: u64,
    pub multicast_base: u64,
    pub nccl_bytes: Option<Vec<u8>>,
    pub _lease: Lease,
}

/// Owns the state behind a kernel's [`DevComm`]. It is released as a [`SymBuffer`](crate::SymBuffer) is.
pub struct DeviceCommunicator {
    handle: DevComm,
    resources: Option<Resources>,
    /// The board and the desk follow them.
    pub(crate) mailboxes: Option<SymBuffer<u8>>,
    pub(crate) rank: Arc<Rank>,
}

impl Communicator {
    /// Creates a device communicator. A [set-up call](crate#set-up-calls).
    ///
    /// # Errors
    ///
    /// If there is no device API support, multimem is asked for where there is none, or the ranks'
    /// requirements differ.
    #[doc(alias = "ncclDevCommCreate")]
    pub fn device_communicator(&self, requirements: Requirements) -> Result<DeviceCommunicator> {
        const CALL: &str = "device_communicator";
        let (rank, Requirements { barriers, multimem, mailbox_threads, board_slots, has_desk, headers }) =
            (&self.rank, requirements);
        let checked = || {
            require!(barriers <= MAX_BARRIERS, "{barriers} barriers are too many; the limit is {MAX_BARRIERS}");
            require!(
                mailbox_threads <= 1024,
                "mailboxes for {mailbox_threads} threads are too large; a group has at most 1024"
            );
            require!(
                mailbox_threads == 0 || barriers > 0,
                "there is one mailbox per barrier, and no barrier; ask for some"
            );
            require!(board_slots <= 1 << 16, "a board of {board_slots} slots is too large; the limit is 65536");
            require!(
                board_slots == 0 || barriers > 0,
                "a board's blocks must run together; ask for a barrier for each"
            );
            rank.require_device_api()?;
            if let (Some(headers), Backend::Gpu { nccl, .. }) = (headers, rank.properties.backend) {
                nccl.at_least(headers, "a kernel built with these headers")?;
            }
            if multimem && !rank.properties.multimem { Err(Error::NoMultimem) } else { Ok(barriers.into()) }
        };
        rank.begin_set_up(CALL, "the number of barriers", checked())?;
        rank.agree(CALL, "multimem", Ok(multimem.into()))?;
        rank.agree(CALL, "the mailboxes' number of threads", Ok(mailbox_threads.into()))?;
        rank.agree(CALL, "the board's number of slots", Ok(board_slots.into()))?;
        rank.agree(CALL, "the headers' version code", Ok(headers.map_or(0, Version::code).into()))?;
        let resources = match &rank.device {
            Device::Gpu(gpu) => gpu.create_resources(&rank.properties, requirements),
            Device::Cpu(cpu) => cpu.create_resources(rank, requirements),
        };
        let resources = rank.all_succeed(CALL, resources)?;
        if multimem {
            rank.agree_on_multicast_offset(CALL, &resources.window)?;
        }
        let mailbox_threads = mailbox_threads.next_multiple_of(abi::MAILBOX_ROW_LANES);
        let mailbox_bytes = barriers as usize * abi::mailbox_bytes(mailbox_threads, rank.properties.lsa_size) as usize;
        let desk_offset = (mailbox_bytes + abi::board_bytes(board_slots) as usize).next_multiple_of(128);
        let desk_bytes = if has_desk { abi::desk_bytes(barriers, rank.properties.lsa_size) as usize } else { 0 };
        let is_wanted = mailbox_threads > 0 || board_slots > 0 || has_desk;
        let mailboxes = is_wanted.then(|| self.alloc(desk_offset + desk_bytes)).transpose()?;
        // All windows of a communicator have one stride.
        let mailbox_base = mailboxes.as_ref().map_or(0, SymBuffer::flat_base);
        let handle = bytemuck::must_cast(abi::DevComm {
            mailbox_base,
            desk_base: if has_desk { mailbox_base + desk_offset as u64 } else { 0 },
            resources: resources.window,
            barrier_offset: resources.barrier_offset,
            multicast_base: resources.multicast_base,
            barriers,
            mailbox_threads,
            small_grid: rank.as_gpu().map_or(0, |gpu| gpu.overlap().small_grid),
            board_slots,
            ..bare_handle(rank)
        });
        Ok(DeviceCommunicator { handle, resources: Some(resources), mailboxes, rank: rank.clone() })
    }
}

fn bare_handle(rank: &Rank) -> abi::DevComm {
    abi::DevComm {
        fault_sink: rank.state_address(),
        timeout_ns: rank.health().timeout.as_nanos().try_into().unwrap_or(u64::MAX),
        rank: rank.properties.rank,
        size: rank.properties.size,
        ..Zeroable::zeroed()
    }
}

impl DeviceCommunicator {
    /// One with no barrier and no peer, which needs no device API.
    pub(crate) fn bare(rank: &Arc<Rank>) -> Self {
        Self { handle: bytemuck::must_cast(bare_handle(rank)), resources: None, mailboxes: None, rank: rank.clone() }
    }

    /// What kernels receive.
    pub fn handle(&self) -> DevComm {
        self.handle
    }

    /// The `ncclDevComm` for kernels written in C++, followed by zeros. It shares its barriers with
    /// [`handle`](Self::handle), and its world is this rank's node. The CPU back end has none.
    pub fn nccl_bytes(&self) -> Option<&[u8]> {
        self.resources.as_ref()?.nccl_bytes.as_deref()
    }
}

impl fmt::Debug for DeviceCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceCommunicator").field(&self.handle).finish()
    }
}
