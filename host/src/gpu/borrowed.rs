//! A rank on another program's communicator, and the checks of that program's memory.

use std::ffi::c_void;
use std::mem;

use bytemuck::Zeroable;
use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute};
use symfuse_kernels::abi;

use super::{Device, check_sharing, driver};
use crate::error::require;
use crate::nccl::{Comm, FIRST_WITH_WINDOW_FLAGS, Nccl, WINDOW_FLAGS_OFFSET, WINDOW_GIN_ONLY};
use crate::{Error, Options, Properties, Result};

impl Device {
    /// `are_all` says that the handles are all the ranks of their communicator. It changes the current context.
    ///
    /// # Safety
    ///
    /// The handles are communicators of the process's NCCL, and outlive the result.
    pub unsafe fn borrow(handles: &[*mut c_void], are_all: bool, options: &Options) -> Result<Vec<Self>> {
        let nccl = Nccl::of_the_process()?;
        // SAFETY: the same contract.
        let comms = handles.iter().map(|&handle| unsafe { Comm::borrow(nccl, handle, options.timeout) });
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
        check_sharing(nccl, &devices)?;
        Self::together(comms, devices.into_iter().map(driver::open).collect::<Result<_>>()?, options, false)
    }

    /// Never touches the communicator again, and frees nothing: that would wait for NCCL's kernels.
    pub fn give_up(self, cause: &Error) {
        self.member().aborted.get_or_init(|| cause.clone());
        mem::forget(self);
    }

    /// Fails if NCCL's own work has, on the communicator or on the parts that its owner cannot ask.
    pub fn check_nccl(&self) -> Result<()> {
        let _context = self.enter()?;
        self.member().with_comm(|comm| comm.check_state())
    }

    /// Waits for every kernel on the GPU.
    pub fn quiesce(&self) -> Result<()> {
        self.member().quiesce()
    }

    /// Reads a window of the borrowed communicator.
    ///
    /// # Safety
    ///
    /// `handle` is a registered window.
    pub unsafe fn borrow_window(
        &self,
        properties: &Properties,
        (address, bytes): (u64, u64),
        handle: u64,
    ) -> Result<abi::Window> {
        self.check_address("`window`", handle)?;
        self.place_in_allocation(address, bytes)?;
        // SAFETY: the same contract.
        let registered = self.member().with_comm(|comm| unsafe { comm.window_address(handle) })?.unwrap_or(address);
        require!(
            registered == address,
            "`memory` is {address:#x} and the window was registered at {registered:#x}; pass that address"
        );
        let (mut raw, mut flags) = ([abi::NcclWindow::zeroed()], [0u32]);
        // SAFETY: a window's handle is the device address of this struct, which goes on in every version.
        unsafe { self.read(handle, &mut raw).and(self.read(handle + WINDOW_FLAGS_OFFSET, &mut flags)) }?;
        let ([raw], [flags]) = (raw, flags);
        require!(
            self.member().nccl.version < FIRST_WITH_WINDOW_FLAGS || flags & WINDOW_GIN_ONLY == 0,
            "`window` is not mapped on the peers; register it without NCCL_WIN_GIN_ONLY"
        );
        require!(
            [raw.world_rank, raw.lsa_rank] == [properties.rank, properties.lsa_rank],
            "`window` is of rank {} and this is rank {}; pass this rank's own",
            raw.world_rank,
            properties.rank,
        );
        Ok(abi::Window::new(raw, bytes, properties.lsa_size))
    }

    /// Refuses an address that would fault in a kernel, which would end the whole context.
    pub fn check_address(&self, name: &str, address: u64) -> Result<()> {
        let (mut kind, mut device) = (0u32, 0i32);
        let mut wanted = [
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        let mut answers = [(&raw mut kind).cast(), (&raw mut device).cast()];
        // SAFETY: the answers have the attributes' types. An unknown address gives a kind of zero.
        unsafe { sys::cuPointerGetAttributes(2, wanted.as_mut_ptr(), answers.as_mut_ptr(), address) }.result()?;
        require!(kind != 0, "{name} reaches {address:#x}, which is not CUDA memory; check the pointer and the count");
        let own = self.context().ordinal();
        require!(
            kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 || device as usize == own,
            "{name} is on GPU {device} and this rank is on GPU {own}; allocate it there"
        );
        Ok(())
    }
}
