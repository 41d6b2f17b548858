//! The program's pointers: whether a kernel can use them, and which are in windows.

use std::ops::Range;
use std::sync::atomic::Ordering;

use symfuse_kernels::Window;

use super::Foreign;
use crate::collectives::operand::{Buffer, Place};
use crate::error::require;
use crate::sync::lock;
use crate::{Error, Result};

pub(super) struct KnownWindow {
    handle: u64,
    addresses: Range<u64>,
    window: Window,
    number: u32,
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
    /// `handle` is a window of `bytes` at `address`, and stays registered until it is removed.
    pub unsafe fn add_nccl_window(&self, address: u64, bytes: u64, handle: u64) -> Result<()> {
        let rank = &self.collectives.rank;
        let gpu = rank.gpu("an NCCL window")?;
        let _context = gpu.enter()?;
        // SAFETY: the same contract.
        unsafe {
            let window = gpu.borrow_window(&rank.properties, (address, bytes), handle)?;
            self.add_window(address..address + bytes, handle, bytemuck::must_cast(window))
        }
    }

    /// # Safety
    ///
    /// `window` is this rank's, starts at `addresses`, and stays registered until it is removed.
    pub unsafe fn add_window(&self, addresses: Range<u64>, handle: u64, window: Window) -> Result<()> {
        let mut windows = lock(&self.windows);
        for Range { start, end } in windows.iter().map(|known| known.addresses.clone()) {
            require!(
                end <= addresses.start || addresses.end <= start,
                "`memory` overlaps the window that was added at {start:#x}; remove that one first"
            );
        }
        windows.push(KnownWindow {
            handle,
            addresses,
            window,
            number: self.collectives.rank.windows.fetch_add(1, Ordering::Relaxed),
        });
        Ok(())
    }

    pub fn remove_window(&self, handle: u64) -> Result<()> {
        let mut windows = lock(&self.windows);
        let unknown = || Error::InvalidArgument("`window` was not added to this rank; pass one that was".to_owned());
        let index = windows.iter().position(|known| known.handle == handle).ok_or_else(unknown)?;
        windows.swap_remove(index);
        Ok(())
    }

    pub(super) fn buffer(&self, pointer: Pointer) -> Result<Buffer<'_>> {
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
        let in_window = lock(&self.windows)
            .iter()
            .find(|known| known.addresses.start <= address && end <= known.addresses.end)
            .map(|known| Place {
                address,
                shared: Some(known.window.at_byte(address - known.addresses.start)),
                window: known.number,
            });
        if let Some(gpu) = rank.as_gpu().filter(|_| in_window.is_none()) {
            gpu.check_address(name, address)?;
            gpu.check_address(name, end - 1)?;
        }
        Ok(Buffer::at(rank, in_window.filter(|_| may_be_shared).unwrap_or(Place::plain(address)), len))
    }
}
