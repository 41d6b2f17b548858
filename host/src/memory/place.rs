//! Where a call's buffers are.

use bytemuck::must_cast;
use symfuse_kernels::{SliceMut, SymPtr, Window, abi};

use crate::common::signature::Location;

/// An address in a call's buffer, for the length of that call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub(crate) address: u64,
    /// The same memory through its window, if peers may use it there.
    pub(crate) shared: Option<SymPtr<u8>>,
    /// Where its buffer starts.
    pub(crate) location: Option<Location>,
}

impl Place {
    /// One that peers cannot reach.
    pub fn plain(address: u64) -> Self {
        Self { address, ..Self::default() }
    }

    /// The address that the program knows it by, which is the one for NCCL.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The address for a kernel that may also reach the buffer through its window: one kernel uses one mapping.
    pub fn local(self) -> u64 {
        self.sym_ptr::<u8>().local() as u64
    }

    /// Whether peers can reach it.
    pub fn is_symmetric(self) -> bool {
        self.shared.is_some()
    }

    /// The place for a kernel. Unless it [is symmetric](Self::is_symmetric), only `local()` may be used of that.
    pub fn sym_ptr<T>(self) -> SymPtr<T> {
        self.shared.map_or(SymPtr::local_only(self.address), SymPtr::cast)
    }

    /// `len` elements from here, for this rank's kernels. `into` makes it read-only.
    pub fn slice<T>(self, len: u64) -> SliceMut<T> {
        SliceMut::from_raw(self.local(), len)
    }

    /// The place `bytes` further on.
    #[must_use]
    pub fn at(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, shared: self.shared.map(|place| place.add(bytes)), ..self }
    }

    /// The same place, in a window that ends `bytes` after it, so that a kernel's checks stop there.
    pub(crate) fn ending_after(self, bytes: u64) -> Self {
        let end = |place: SymPtr<u8>| {
            let window = abi::Window { bytes: place.byte_offset() + bytes, ..must_cast(place.window()) };
            must_cast::<_, Window>(window).at_byte(place.byte_offset())
        };
        Self { shared: self.shared.map(end), ..self }
    }

    /// The starts of two ranges, for each pairing of their mappings in which they overlap. Only unsafe
    /// code can make two buffers of one memory, as from a pointer into a window.
    pub(crate) fn overlaps(self, bytes: u64, other: Self, other_bytes: u64) -> impl Iterator<Item = [u64; 2]> {
        [[self.address, other.address], [self.local(), other.address], [self.address, other.local()]]
            .into_iter()
            .filter(move |&[own, others]| own < others + other_bytes && others < own + bytes)
    }
}

/// A call's [`Buffer`](crate::Buffer), checked and found. It has equal chunks: one as a rule, or one for each rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Side {
    /// Its argument's name.
    pub name: &'static str,
    /// Its start.
    pub place: Place,
    /// How many chunks it has.
    pub chunks: u32,
    /// The items in a chunk.
    pub len: u64,
    /// The bytes in an item.
    pub item_bytes: u64,
    /// Whether its [pieces](crate::Launches::in_pieces) go through the staging memory, as they must if peers need a
    /// plain buffer.
    pub is_staged: bool,
    /// Whether those are copied in.
    pub is_read: bool,
    /// Whether they are copied out.
    pub is_written: bool,
    /// Whether a failure sets every bit of it.
    pub is_poisoned: bool,
}

impl Side {
    /// The same bytes, as `chunks` chunks of items of one byte.
    #[must_use]
    pub fn in_chunks_of_bytes(self, chunks: u32) -> Self {
        Self { chunks, len: self.bytes() / u64::from(chunks.max(1)), item_bytes: 1, ..self }
    }

    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.chunks) * self.len * self.item_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overlap_is_found_through_either_mapping() {
        let (window, plain) = (Place { shared: Some(SymPtr::local_only(5000)), ..Place::plain(1000) }, Place::plain);
        for (address, found) in
            [(990, None), (991, Some(1000)), (1099, Some(1000)), (1100, None), (5099, Some(5000)), (5100, None)]
        {
            assert_eq!(window.overlaps(100, plain(address), 10).next(), found.map(|start| [start, address]));
            assert_eq!(plain(address).overlaps(10, window, 100).next(), found.map(|start| [address, start]));
        }
    }
}
