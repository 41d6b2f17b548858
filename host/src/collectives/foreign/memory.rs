//! The program's pointers: whether a kernel can use them, and which are in windows.

use std::ops::Range;
use std::sync::atomic::Ordering;

use symfuse_kernels::{Window, abi};

use super::Foreign;
use crate::collectives::operand::{Buffer, Place, WindowName};
use crate::error::require;
use crate::gpu::{Mapping, Stream};
use crate::sync::lock;
use crate::{Error, Result};

pub(super) struct KnownWindow {
    handle: u64,
    addresses: Range<u64>,
    window: Window,
    name: WindowName,
    /// What the driver had at the program's address and at the kernels', on a GPU.
    mappings: Option<[Mapping; 2]>,
}

impl KnownWindow {
    fn mappings_now(&self) -> Result<[Mapping; 2]> {
        Ok([Mapping::at(self.addresses.start)?, Mapping::at(self.window.at_byte::<u8>(0).local() as u64)?])
    }

    /// An allocator hands out the same addresses again, and NCCL the same handles.
    fn check_is_still_there(&self, name: &str) -> Result<()> {
        require!(
            self.mappings.is_none() || self.mappings == Some(self.mappings_now()?),
            "{name} is in the window that was added at {:#x}, which has since been deregistered or freed; call \
             symfuseCommRemoveWindow first",
            self.addresses.start,
        );
        Ok(())
    }
}

/// A pointer, under its argument's name.
pub(super) struct Pointer {
    pub name: &'static str,
    pub address: u64,
    /// `None` if it overflows.
    pub len: Option<usize>,
    pub item_bytes: usize,
    /// Whether the header has all ranks pass the same part of a window.
    pub may_be_shared: bool,
}

impl Foreign {
    /// # Safety
    ///
    /// `handle` is a registered window of `bytes` at `address`.
    pub unsafe fn add_nccl_window(&self, address: u64, bytes: u64, handle: u64) -> Result<()> {
        let rank = &self.collectives.rank;
        let gpu = rank.gpu("an NCCL window")?;
        let _context = gpu.enter()?;
        // SAFETY: the same contract.
        unsafe {
            let (window, offset) = gpu.borrow_window(&rank.properties, (address, bytes), handle)?;
            self.add_window(address..address + bytes, offset, handle, bytemuck::must_cast(window))
        }
    }

    /// Each rank applies its own `offset` into the allocation to its peers', and NCCL does not compare
    /// them. Nor can this call, which waits for nobody. So the offset is a part of what each collective
    /// compares, with the window's place among NCCL's, which does not depend on when it is added.
    ///
    /// # Safety
    ///
    /// `window` is this rank's, and starts at `addresses`.
    pub unsafe fn add_window(&self, addresses: Range<u64>, offset: u64, handle: u64, window: Window) -> Result<()> {
        let mut windows = lock(&self.windows);
        for Range { start, end } in windows.iter().map(|known| known.addresses.clone()) {
            require!(
                end <= addresses.start || addresses.end <= start,
                "`memory` overlaps the window that was added at {start:#x}; remove that one first"
            );
        }
        let (rank, place) = (&self.collectives.rank, bytemuck::must_cast::<_, abi::Window>(window).multicast_offset_4k);
        let (number, identity) = (rank.windows.fetch_add(1, Ordering::Relaxed), u64::from(place) << 32 | offset >> 12);
        let name = WindowName { start: addresses.start, number, identity };
        let known = KnownWindow { handle, addresses, window, name, mappings: None };
        windows.push(KnownWindow { mappings: rank.as_gpu().map(|_| known.mappings_now()).transpose()?, ..known });
        Ok(())
    }

    pub fn remove_window(&self, handle: u64) -> Result<()> {
        let mut windows = lock(&self.windows);
        let unknown = || Error::InvalidArgument("`window` was not added to this rank; pass one that was".to_owned());
        // Of two with one handle, the older has been deregistered.
        let index = windows.iter().position(|known| known.handle == handle).ok_or_else(unknown)?;
        windows.remove(index);
        Ok(())
    }

    pub(super) fn buffer(&self, pointer: Pointer, stream: Option<Stream<'_>>) -> Result<Buffer<'_>> {
        let (Pointer { name, address, len, item_bytes, may_be_shared }, rank) = (pointer, &self.collectives.rank);
        let end = len.and_then(|len| address.checked_add(len.checked_mul(item_bytes)? as u64));
        let Some((len, end)) = len.zip(end.filter(|&end| end <= i64::MAX as u64)) else {
            return Err(Error::InvalidArgument(format!("{name} would end beyond the address space; check the count")));
        };
        if len == 0 {
            return Ok(Buffer::at(rank, Place::plain(0), 0));
        }
        require!(address != 0, "{name} is null; pass memory of this rank's GPU");
        require!(
            address.is_multiple_of(item_bytes as u64),
            "{name} is {address:#x}, which is misaligned; its type needs a multiple of {item_bytes}"
        );
        let windows = lock(&self.windows);
        let known = windows.iter().find(|known| known.addresses.start <= address && end <= known.addresses.end);
        match (known, rank.as_gpu().zip(stream)) {
            (Some(known), _) => known.check_is_still_there(name)?,
            (None, Some((gpu, stream))) => gpu.check_buffer(name, address..end, stream)?,
            (None, None) => {}
        }
        let in_window = known.map(|known| Place {
            address,
            shared: Some(known.window.at_byte(address - known.addresses.start)),
            window: Some(known.name),
        });
        Ok(Buffer::at(rank, in_window.filter(|_| may_be_shared).unwrap_or(Place::plain(address)), len))
    }
}
