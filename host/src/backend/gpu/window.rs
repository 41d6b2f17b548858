//! Windows and device communicators from NCCL, checked against what symfuse believes of them.
//! To NCCL they belong to a communicator of one node.

use std::ops::Range;
use std::ptr;

use bytemuck::Zeroable;
use cudarc::driver::{result, sys};
use symfuse_kernels::abi;

use super::Gpu;
use super::cuda::capture::Relaxed;
use super::cuda::memory::{Mapping, read_on};
use super::member::Resource;
use crate::backend::rank::{Label, Memory, Origin, Rank, Registration, Resources};
use crate::nccl::layout::DevCommFields;
use crate::{Error, Properties, Requirements, Result, Stream, Version, require};

const WINDOW_ALIGNMENT: u64 = 4096;

/// Hands its resources back, last first, when it is dropped.
struct Lease {
    device: Gpu,
    resources: Vec<Resource>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.device.member().retire(self.resources.drain(..).rev(), self.device.clique.members.len() == 1);
    }
}

impl Memory for Gpu {
    fn alloc_window(&self, rank: &Rank, bytes: u64, _: Label) -> Result<Registration> {
        let _mode = Relaxed::begin()?;
        let (lease, address) = rank.set_up("alloc").all_succeed(self.alloc_zeroed(bytes))?;
        // SAFETY: the lease frees the memory only after the window.
        unsafe { self.register_in(lease, rank, address, bytes) }
    }

    fn alloc_plain(&self, bytes: u64, _: Label) -> Result<Registration> {
        let _mode = Relaxed::begin()?;
        self.alloc_zeroed(bytes).map(|(lease, address)| Registration::plain(address, bytes, Box::new(lease)))
    }

    unsafe fn register_window(&self, rank: &Rank, address: u64, bytes: u64) -> Result<Registration> {
        let _mode = Relaxed::begin()?;
        // Each rank applies its own offset to its peers' allocations, and NCCL does not compare them.
        let (offset, size) = rank.set_up("register").all_succeed(self.place_in_allocation(address, bytes))?;
        rank.set_up("register").agree("the offset into the allocation", Ok(offset))?;
        if self.nccl_version() < Version::new(2, 30, 7) {
            rank.set_up("register").agree("the size of the whole allocation", Ok(size))?;
        }
        // SAFETY: the same contract.
        unsafe { self.register_in(self.lease([]), rank, address, bytes) }
    }

    unsafe fn borrow_window(&self, rank: &Rank, addresses: Range<u64>, handle: u64) -> Result<(abi::Window, u64)> {
        // SAFETY: the same contract.
        unsafe { self.read_borrowed_window(&rank.properties, addresses, handle) }
    }

    fn create_resources(&self, rank: &Rank, requirements: Requirements) -> Result<Resources> {
        let (Requirements { barriers, multimem, headers, .. }, _mode) = (requirements, Relaxed::begin()?);
        let properties = &rank.properties;
        // Without any resource there would be no window to tell the ranks.
        let barriers = barriers.max(1);
        let raw = self.member().with_comm(|comm| comm.create_dev_comm(headers, barriers, multimem))?;
        let as_asked = headers.is_none_or(|headers| raw.has_layout_of(headers));
        let (fields, nccl_bytes) = (raw.decode(), Some(raw.bytes().to_vec()));
        let lease = self.lease([Resource::DevComm(raw)]);

        require!(as_asked, "NCCL did not give the layout of the named headers; unset NCCL_DEV_API_JIT");

        let plausible = |fields: &DevCommFields| {
            (fields.rank, fields.size, fields.lsa_rank, fields.lsa_size, fields.barriers)
                == (properties.lsa_rank, properties.lsa_size, properties.lsa_rank, properties.lsa_size, barriers)
                && fields.resource_window != 0
                && (!multimem || fields.multicast_base != 0)
        };
        let fields = fields.filter(plausible).ok_or_else(|| self.unexpected("device communicator"))?;
        let bytes = fields.barrier_offset + 4 * abi::barrier_words(barriers, properties.lsa_size);
        let window = self.read_window(properties, fields.resource_window, bytes)?;
        self.expect(window.flat_base == fields.resource_flat_base, "resource window")?;
        Ok(Resources {
            window,
            barrier_offset: fields.barrier_offset,
            multicast_base: if multimem { fields.multicast_base } else { 0 },
            nccl_bytes,
            _lease: Box::new(lease),
        })
    }

    fn release_retired(&self) {
        self.member().release_retired();
    }

    fn mapping(&self, address: u64) -> Result<Option<u64>> {
        Mapping::at(address).map(|Mapping { kind, id, .. }| (kind != 0).then_some(id))
    }

    fn check_buffer(&self, name: &str, addresses: Range<u64>, stream: Option<Stream<'_>>) -> Result<()> {
        let is_checked = !self.member().options.is_in_place_of_nccl();
        if is_checked { self.on(stream, |stream| self.check_range(name, addresses, stream)) } else { Ok(()) }
    }

    unsafe fn read(&self, address: u64, data: &mut [u8], _: Origin) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { read_on(&self.stream(), address, data) }
    }

    unsafe fn write(&self, address: u64, data: &[u8], _: Origin) -> Result<()> {
        let (stream, _mode) = (self.stream(), Relaxed::begin()?);
        stream.context().bind_to_thread()?;
        // SAFETY: the same contract, and the copy ends before the borrow does.
        unsafe { result::memcpy_htod_async(address, data, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }
}

impl Gpu {
    fn lease(&self, resources: impl IntoIterator<Item = Resource>) -> Lease {
        Lease { device: self.clone(), resources: resources.into_iter().collect() }
    }

    fn alloc_zeroed(&self, bytes: u64) -> Result<(Lease, u64)> {
        let (member, stream) = (self.member(), self.stream());
        let (free, _) = member.context.mem_get_info()?;
        require!(bytes <= free as u64, "cannot allocate {bytes} bytes: the GPU has {free} free; ask for less");
        // NCCL refuses an empty window.
        let bytes = bytes.max(1) as usize;
        let address = member.connection.nccl.alloc(bytes)?;
        let lease = self.lease([Resource::Memory(address)]);
        // SAFETY: the memory is new, and has that many bytes.
        unsafe { result::memset_d8_async(address, 0, bytes, stream.cu_stream()) }?;
        stream.synchronize()?;
        Ok((lease, address))
    }

    /// The offset of `address` in its allocation, and the allocation's size.
    pub(super) fn place_in_allocation(&self, address: u64, bytes: u64) -> Result<(u64, u64)> {
        self.member().context.bind_to_thread()?;
        let (mut handle, mut base, mut size) = (0, 0, 0);
        // SAFETY: these calls only look the address up; a retained handle is released at once.
        let is_virtual_memory = unsafe {
            sys::cuMemRetainAllocationHandle(&raw mut handle, ptr::without_provenance_mut(address as usize))
                .result()
                .is_ok()
                && sys::cuMemRelease(handle).result().is_ok()
                && sys::cuMemGetAddressRange_v2(&raw mut base, &raw mut size, address).result().is_ok()
        };
        require!(
            is_virtual_memory,
            "{address:#x} is not memory from `ncclMemAlloc` or `cuMemCreate`; use those, or `alloc`"
        );
        let offset = address - base;
        require!(
            offset.is_multiple_of(WINDOW_ALIGNMENT),
            "the window starts {offset} bytes into its allocation; that must be a multiple of {WINDOW_ALIGNMENT}"
        );
        require!(
            bytes <= size as u64 - offset,
            "the window ends at byte {} of an allocation of {size}; shorten it",
            offset.saturating_add(bytes)
        );
        Ok((offset, size as u64))
    }

    unsafe fn register_in(&self, mut lease: Lease, rank: &Rank, address: u64, bytes: u64) -> Result<Registration> {
        // SAFETY: the caller keeps the memory alive.
        let handle = self.member().with_comm(|comm| unsafe { comm.register(address, bytes.max(1) as usize) });
        let window = handle.clone().and_then(|handle| {
            if handle == 0 {
                return Err(Error::NoDeviceApi);
            }
            lease.resources.push(Resource::Window(handle));
            let window = self.read_window(&rank.properties, handle, bytes)?;
            let last = window.lsa_size - 1;
            // SAFETY: the window is registered.
            let nccl_says = self.member().with_comm(|comm| unsafe { comm.peer_address(handle, last) })?;
            self.expect(nccl_says.is_none_or(|address| address == window.base_of(last)), "peer address")?;
            Ok(window)
        });
        let window = rank.set_up("register").all_succeed(window)?;
        if rank.properties.multimem {
            rank.set_up("register").agree_on_multicast_offset(&window)?;
        }
        Ok(Registration { window, address, nccl_window: handle.ok(), number: 0, lease: Box::new(lease) })
    }

    fn read_window(&self, properties: &Properties, handle: u64, bytes: u64) -> Result<abi::Window> {
        let mut raw = [abi::NcclWindow::zeroed()];
        // SAFETY: with device API support, a window handle is the device address of this struct.
        unsafe { read_on(&self.stream(), handle, &mut raw) }?;
        let [raw] = raw;
        self.expect([raw.lsa_rank, raw.world_rank] == [properties.lsa_rank; 2] && raw.stride_4g > 0, "window")?;
        Ok(abi::Window::new(raw, bytes, properties.lsa_size))
    }

    /// Whether a device communicator can be made, for an NCCL that has no other way to tell.
    pub(super) fn can_create_dev_comm(&self, multimem: bool) -> bool {
        let raw = self.member().with_comm(|comm| comm.create_dev_comm(None, 1, multimem));
        raw.map(|raw| self.lease([Resource::DevComm(raw)])).is_ok()
    }

    fn expect(&self, holds: bool, what: &'static str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.unexpected(what)) }
    }

    fn unexpected(&self, what: &'static str) -> Error {
        Error::UnknownLayout { version: self.nccl_version(), what }
    }
}
