//! A rank on another program's communicator, and the checks of that program's memory.

use std::ffi::c_void;
use std::ops::Range;
use std::{env, mem};

use bytemuck::Zeroable;
use cudarc::driver::sys::CUmemorytype;
use symfuse_kernels::abi;

use super::cuda::capture::Relaxed;
use super::cuda::driver;
use super::cuda::memory::{Mapping, is_readable_on_host, read_on};
use super::{Gpu, sharing};
use crate::common::options::GPU_TIMEOUT;
use crate::nccl::comm::{Comm, Handles};
use crate::nccl::layout::{FIRST_WITH_WINDOW_FLAGS, WINDOW_FLAGS_OFFSET, WINDOW_GIN_ONLY};
use crate::nccl::library::Nccl;
use crate::{Error, Options, Probe, Properties, Result, SetUp, Stream, UniqueId, require};

impl Gpu {
    /// `are_all` says that the handles are all the ranks of their communicator. It changes the current context.
    ///
    /// # Safety
    ///
    /// The handles are communicators of the process's NCCL, and outlive the result.
    pub unsafe fn borrow(handles: &[*mut c_void], are_all: bool, options: &Options) -> Result<Vec<Self>> {
        let nccl = Nccl::of_the_process()?;
        // SAFETY: the same contract.
        let gpus = unsafe { Self::borrow_from(nccl, handles, are_all, options) };
        if gpus.is_err() && options.is_in_place_of_nccl() {
            // SAFETY: no rank is left to use what was handed over, or to end it.
            let _ = unsafe {
                match (are_all, options.shares_abort_flag) {
                    (true, _) => Handles::of(handles).destroy(nccl),
                    (false, false) => Handles::of(handles).abort(nccl),
                    // A destroy would wait for ranks that wait for this one.
                    (false, true) => Ok(()),
                }
            };
        }
        gpus
    }

    unsafe fn borrow_from(
        nccl: &'static Nccl,
        handles: &[*mut c_void],
        are_all: bool,
        options: &Options,
    ) -> Result<Vec<Self>> {
        let timeout = options.timeout_or(GPU_TIMEOUT)?;
        // SAFETY: the same contract.
        let comms =
            handles.iter().map(|&handle| unsafe { Comm::borrow(nccl, handle, options.is_in_place_of_nccl(), timeout) });
        let comms = comms.collect::<Result<Vec<_>>>()?;
        for (index, comm) in comms.iter().enumerate().filter(|_| are_all) {
            let (world, ranks) = (comm.teams().0, comms.len());
            require!(
                [world.rank(), world.size()] == [index as u32, ranks as u32],
                "`nccl[{index}]` is rank {} of {}, and `ranks` is {ranks}; pass all ranks of one communicator, in order",
                world.rank(),
                world.size(),
            );
        }
        let devices = comms.iter().map(Comm::device).collect::<Result<Vec<_>>>()?;
        sharing::check_devices(nccl, &devices)?;
        Self::together(comms, devices.into_iter().map(driver::open).collect::<Result<_>>()?, options)
    }

    /// Makes the communicator's context current.
    ///
    /// # Safety
    ///
    /// `handle` is a communicator of the process's NCCL.
    pub unsafe fn probe(handle: *mut c_void) -> Result<Probe> {
        // SAFETY: the same contract.
        let comm = unsafe { Comm::borrow(Nccl::of_the_process()?, handle, false, GPU_TIMEOUT) }?;
        let (context, gpu) = driver::open(comm.device()?)?;
        let ((world, lsa), has_kernels) = (comm.teams(), gpu.compute_capability >= (8, 0));
        // The team is empty if NCCL could not start its device API.
        let device_api = has_kernels && lsa.size() > 0 && comm.support()?.is_none_or(|(device_api, _)| device_api);
        let spans_nodes = (1..world.size()).contains(&lsa.size());
        Ok(Probe { rank: world.rank(), size: world.size(), spans_nodes, device_api, context })
    }

    /// Gives NCCL's kernels between nodes a communicator that is not the program's. All ranks call it together.
    pub(super) fn duplicate(&self, set_up: SetUp<'_>, rank: u32) -> Result<()> {
        let connection = &self.member().connection;
        // NCCL_COMM_ID makes every new id the one address, which need not be that of this communicator's rank 0.
        // A split does as well, unless it shares its parent's resources.
        let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
        let will_split = is_set("NCCL_COMM_ID") && !is_set("NCCL_COMM_SPLIT_SHARE_RESOURCES");
        if set_up.gather(Ok(will_split.into()))?[0] != 0 {
            return connection.extend(|comm| comm.duplicate(None));
        }
        let own = if rank == 0 { UniqueId::of(connection.nccl) } else { Ok(UniqueId::from_bytes([0; 128])) };
        let mut words: [u64; 16] = bytemuck::must_cast(set_up.all_succeed(own)?.to_bytes());
        for word in &mut words {
            *word = set_up.gather(Ok(*word))?[0];
        }
        connection.extend(|comm| comm.duplicate(Some(UniqueId::from_bytes(bytemuck::must_cast(words)))))
    }

    /// Never touches the communicator again, and frees nothing: that would wait for NCCL's kernels.
    pub fn give_up(self, cause: &Error) {
        self.member().connection.abandon(cause);
        mem::forget(self);
    }

    /// Reads a window of the borrowed communicator, and tells how far into its allocation it starts.
    ///
    /// # Safety
    ///
    /// `handle` is a registered window.
    pub(super) unsafe fn read_borrowed_window(
        &self,
        properties: &Properties,
        Range { start: address, end }: Range<u64>,
        handle: u64,
    ) -> Result<(abi::Window, u64)> {
        let (bytes, _mode) = (end - address, Relaxed::begin()?);
        self.check_address("window", handle)?;
        let (offset, _) = self.place_in_allocation(address, bytes)?;
        // SAFETY: the same contract.
        let registered = self.member().with_comm(|comm| unsafe { comm.window_address(handle) })?.unwrap_or(address);
        require!(
            registered == address,
            "`memory` is {address:#x} and the window was registered at {registered:#x}; pass that address"
        );
        let (mut raw, mut flags) = ([abi::NcclWindow::zeroed()], [0u32]);
        // The rank's own stream may be waiting for a peer.
        let stream = self.context().new_stream()?;
        // SAFETY: a window's handle is the device address of this struct, which goes on in every version.
        unsafe { read_on(&stream, handle, &mut raw).and(read_on(&stream, handle + WINDOW_FLAGS_OFFSET, &mut flags)) }?;
        let ([raw], [flags]) = (raw, flags);
        require!(
            self.nccl_version() < FIRST_WITH_WINDOW_FLAGS || flags & WINDOW_GIN_ONLY == 0,
            "`window` is not mapped on the peers; register it without NCCL_WIN_GIN_ONLY"
        );
        require!(
            [raw.world_rank, raw.lsa_rank] == [properties.rank, properties.lsa_rank],
            "`window` is of rank {} and this is rank {}; pass this rank's own",
            raw.world_rank,
            properties.rank,
        );
        Ok((abi::Window::new(raw, bytes, properties.lsa_size), offset))
    }

    /// Refuses an address that would fault in a kernel, which would end the whole context.
    fn check_address(&self, name: &str, address: u64) -> Result<()> {
        let Mapping { kind, device, .. } = Mapping::at(address)?;
        require!(kind != 0, "`{name}` reaches {address:#x}, which is not CUDA memory; check the pointer and the count");
        let own = self.context().ordinal();
        require!(
            kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 || device as usize == own,
            "`{name}` is on GPU {device} and this rank is on GPU {own}; allocate it there"
        );
        Ok(())
    }

    /// The same for a buffer of a call on `stream`.
    pub(super) fn check_range(&self, name: &str, addresses: Range<u64>, stream: Stream<'_>) -> Result<()> {
        let checked = self.check_address(name, addresses.start);
        // What a graph allocates is mapped only when it is launched. Until then CUDA keeps the addresses
        // from the host, which tells them from the commonest mistake.
        if checked.is_err() && Mapping::at(addresses.start)?.kind == 0 && !is_readable_on_host(addresses.start) {
            return if stream.is_capturing()? { Ok(()) } else { checked };
        }
        checked.and_then(|()| self.check_address(name, addresses.end - 1))
    }
}
