//! Device communicators: the barriers, the mailboxes and the multicast group that kernels use.

use std::fmt;
use std::sync::Arc;

use bytemuck::Zeroable;
use symfuse_kernels::{DevComm, MulticastPtr, abi};

use crate::backend::rank::{Label, Rank, Resources};
use crate::{Backend, Communicator, Error, Grid, Plain, Requirements, Result, SymBuffer, Version, require};

/// Far more than a GPU has resident warps, and few enough for 32-bit word indices.
const MAX_BARRIERS: u32 = 1 << 20;

/// Owns the state behind a kernel's [`DevComm`]. It is released as a [`SymBuffer`] is.
pub struct DeviceCommunicator {
    handle: DevComm,
    resources: Option<Resources>,
    has_grid_barrier: bool,
    /// The board, the grid barrier and the call check follow them.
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
        let (
            rank,
            Requirements {
                barriers,
                multimem,
                mailbox_threads,
                board_slots,
                has_grid_barrier,
                has_call_check,
                headers,
            },
        ) = (&self.rank, requirements);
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
        let set_up = rank.begin_set_up("device_communicator", "the number of barriers", checked())?;
        set_up.agree("multimem", Ok(multimem.into()))?;
        set_up.agree("the mailboxes' number of threads", Ok(mailbox_threads.into()))?;
        set_up.agree("the board's number of slots", Ok(board_slots.into()))?;
        set_up.agree_on_one_of("`grid_barrier`", has_grid_barrier.into(), &["false", "true"])?;
        set_up.agree("the headers' version code", Ok(headers.map_or(0, Version::code).into()))?;
        let resources = set_up.all_succeed(rank.device.create_resources(rank, requirements))?;
        if multimem {
            set_up.agree_on_multicast_offset(&resources.window)?;
        }
        let mailbox_threads = mailbox_threads.next_multiple_of(abi::MAILBOX_ROW_LANES);
        let mailbox_bytes = requirements.mailbox_bytes(rank.properties.lsa_size) as usize;
        let between = abi::board_bytes(board_slots) + abi::grid_barrier_bytes(rank.properties.lsa_size);
        let check_offset = (mailbox_bytes + between as usize).next_multiple_of(128);
        let check_bytes =
            if has_call_check { abi::check_bytes(barriers, rank.properties.lsa_size) as usize } else { 0 };
        let is_wanted = mailbox_threads > 0 || board_slots > 0 || has_grid_barrier || has_call_check;
        let label = Label::internal("the state of the mailboxes, the board and the grid barrier");
        let mailboxes = is_wanted.then(|| self.alloc_as(check_offset + check_bytes, label)).transpose()?;
        // All windows of a communicator have one stride.
        let mailbox_base = mailboxes.as_ref().map_or(0, |memory| memory.registration.window.flat_base);
        let handle = bytemuck::must_cast(abi::DevComm {
            mailbox_base,
            check_base: if has_call_check { mailbox_base + check_offset as u64 } else { 0 },
            resources: resources.window,
            barrier_offset: resources.barrier_offset,
            multicast_base: resources.multicast_base,
            barriers,
            mailbox_threads,
            small_grid: rank.properties.small_grid,
            board_slots,
            ..bare_handle(rank)
        });
        Ok(DeviceCommunicator { handle, resources: Some(resources), has_grid_barrier, mailboxes, rank: rank.clone() })
    }
}

impl<T: Plain> SymBuffer<T> {
    /// Its first element through the switch, for this rank's kernels.
    ///
    /// # Errors
    ///
    /// If `dev_comm` is another rank's, or was created without [`multimem`](crate::Requirements::multimem).
    #[doc(alias = "ncclGetLsaMultimemDevicePointer")]
    pub fn multicast_ptr(&self, dev_comm: &DeviceCommunicator) -> Result<MulticastPtr<T>> {
        require!(
            Arc::ptr_eq(&self.rank, &dev_comm.rank),
            "the buffer belongs to another rank or communicator; pass this rank's own"
        );
        let message = "the device communicator has no multicast group; create it with `multimem(true)`";
        let handle = dev_comm.handle().multimem().ok_or_else(|| Error::InvalidArgument(message.to_owned()))?;
        Ok(self.sym_ptr().multimem(handle))
    }
}

fn bare_handle(rank: &Rank) -> abi::DevComm {
    abi::DevComm {
        fault_sink: rank.device.state_address(),
        timeout_ns: rank.health().timeout.as_nanos().try_into().unwrap_or(u64::MAX),
        rank: rank.properties.rank,
        size: rank.properties.size,
        ..Zeroable::zeroed()
    }
}

impl DeviceCommunicator {
    /// One with no barrier and no peer, which needs no device API.
    pub(crate) fn bare(rank: &Arc<Rank>) -> Self {
        Self {
            handle: bytemuck::must_cast(bare_handle(rank)),
            resources: None,
            has_grid_barrier: false,
            mailboxes: None,
            rank: rank.clone(),
        }
    }

    /// Whether the blocks of a launch may wait for each other, or for their peers.
    pub(crate) fn lets_wait(&self, grid: Grid) -> bool {
        self.has_grid_barrier || grid.barriers.unwrap_or(self.handle.barriers()) > 0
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
