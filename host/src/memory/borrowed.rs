//! The program's own pointers: whether a kernel can use them, and which are in its windows.

use std::sync::Arc;

use bytemuck::must_cast;
use symfuse_kernels::{Window, abi};

use crate::backend::rank::{BorrowedWindow, Rank, Registration};
use crate::common::signature::Location;
use crate::common::threads::lock;
use crate::{Communicator, Error, Place, Plain, Result, Stream, SymBuffer, require};

impl Communicator {
    /// Tells of a window that the program has registered with the communicator that this one [wraps](Self::wrap).
    /// [Raw buffers](crate::Input::from_raw) inside it then move with no copy. It waits for nobody, and may be
    /// called during a capture.
    ///
    /// The window starts as far into its allocation on every rank, and all ranks have registered and
    /// deregistered their windows in the same order, or the calls on it fail.
    ///
    /// # Errors
    ///
    /// If it is another rank's, was registered at another address, or overlaps one that was added.
    ///
    /// # Safety
    ///
    /// `window` is a registered `ncclWindow_t` of `bytes`.
    pub unsafe fn add_window(&self, address: u64, bytes: u64, window: u64) -> Result<()> {
        let (rank, handle, addresses) = (&self.rank, window, address..address.saturating_add(bytes));
        let _context = rank.device.enter()?;
        // SAFETY: the same contract.
        let (window, offset) = unsafe { rank.device.borrow_window(rank, addresses.clone(), handle) }?;
        let mut windows = lock(&rank.borrowed_windows);
        for known in windows.iter().map(|known| &known.addresses) {
            require!(
                known.end <= addresses.start || addresses.end <= known.start,
                "`memory` overlaps the window that was added at {:#x}; remove that one first",
                known.start
            );
        }
        // Each rank applies its own offset to its peers' allocations, and NCCL does not compare them. So each
        // call does, with the window's place among NCCL's, which does not depend on when it is added.
        // The top bit tells it from a `SymBuffer`'s.
        let identity = 1 << 63 | u64::from(window.multicast_offset_4k) << 32 | offset >> 12;
        let (mappings, number) = (mappings(rank, address, &window)?, windows.last().map_or(0, |last| last.number + 1));
        windows.push(BorrowedWindow { handle, addresses, window, number, identity, mappings });
        Ok(())
    }

    /// The same for a buffer of this rank's own, whose [address](SymBuffer::address) then names the window.
    ///
    /// # Errors
    ///
    /// If it is another rank's, or was added before.
    pub fn add_buffer<T: Plain>(&self, buffer: &SymBuffer<T>) -> Result<()> {
        let (rank, Registration { window, address, number, .. }) = (&self.rank, &buffer.registration);
        require!(
            Arc::ptr_eq(&buffer.rank, rank),
            "`buffer` belongs to another rank or communicator; pass this rank's own"
        );
        let (_context, &window, &number, &handle) = (rank.device.enter()?, window, number, address);
        let (addresses, mappings) = (handle..handle + window.bytes, mappings(rank, handle, &window)?);
        let mut windows = lock(&rank.borrowed_windows);
        require!(
            windows.iter().all(|known| known.handle != handle),
            "a buffer at {handle:#x} was added; remove that one first"
        );
        windows.push(BorrowedWindow { handle, addresses, window, number, identity: number.into(), mappings });
        Ok(())
    }

    /// Forgets a window. Until then, a buffer in one that has been deregistered or freed is refused.
    ///
    /// # Errors
    ///
    /// If it was not [added](Self::add_window).
    pub fn remove_window(&self, window: u64) -> Result<()> {
        let mut windows = lock(&self.rank.borrowed_windows);
        let unknown = || Error::InvalidArgument("`window` was not added to this rank; pass one that was".to_owned());
        // Of two with one handle, the older has been deregistered.
        let index = windows.iter().position(|known| known.handle == window).ok_or_else(unknown)?;
        windows.remove(index);
        Ok(())
    }
}

fn mappings(rank: &Rank, address: u64, window: &abi::Window) -> Result<[Option<u64>; 2]> {
    Ok([rank.device.mapping(address)?, rank.device.mapping(window.base_of(window.lsa_rank))?])
}

/// Checks the argument `name`.
pub(super) fn find(
    rank: &Rank,
    name: &str,
    address: u64,
    [len, item_bytes, alignment]: [usize; 3],
    stream: Option<Stream<'_>>,
) -> Result<Place> {
    let end = len.checked_mul(item_bytes).and_then(|bytes| address.checked_add(bytes as u64));
    let Some(end) = end.filter(|&end| end <= i64::MAX as u64) else {
        return Err(Error::InvalidArgument(format!("`{name}` would end beyond the address space; check the count")));
    };
    if len == 0 {
        return Ok(Place::default());
    }
    require!(address != 0, "`{name}` is null; pass memory of this rank's GPU");
    require!(
        address.is_multiple_of(alignment as u64),
        "`{name}` is {address:#x}, which is misaligned; its type needs a multiple of {alignment}"
    );
    let windows = lock(&rank.borrowed_windows);
    let Some(known) = windows.iter().find(|known| known.addresses.start <= address && end <= known.addresses.end)
    else {
        return rank.device.check_buffer(name, address..end, stream).map(|()| Place::plain(address));
    };
    let (&BorrowedWindow { window, number, identity, .. }, start) = (known, known.addresses.start);
    // An allocator hands out the same addresses again, and NCCL the same handles.
    require!(
        known.mappings == mappings(rank, start, &window)?,
        "`{name}` is in the window that was added at {start:#x}, which has since been deregistered or freed; remove \
         it first, with `remove_window` or symfuseCommRemoveWindow"
    );
    let (offset, window) = (address - start, must_cast::<_, Window>(window));
    Ok(Place { address, shared: Some(window.at_byte(offset)), location: Some(Location { offset, number, identity }) })
}
