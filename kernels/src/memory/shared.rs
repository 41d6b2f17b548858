//! Typed shared memory.

use crate::arch::{thread, trace};
use crate::coop::Block;
use crate::fault::{self, FaultKind};
use crate::memory::slice::SliceMut;
use crate::types::count::Count;

/// Deals a block's shared memory out in slices. It has the launch's `Grid::shared_bytes`, and starts out with any bits.
///
/// ```
/// # use symfuse_kernels::*;
/// kernel! {
///     /// Reverses a block's worth of `data`, with 4 bytes of shared memory for each thread.
///     pub unsafe fn reverse(_comm: DevComm, data: SliceMut<f32>) {
///         let (block, own) = (Block::this(), Block::this().thread_rank());
///         let tile = block.shared_memory().take::<f32>(block.size());
///         // SAFETY: the sync is between the tile's writes and its reads.
///         unsafe {
///             tile.write(own, data.read(own));
///             block.sync();
///             data.write(own, tile.read(block.size() - 1 - own));
///         }
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct SharedMemory {
    taken: u64,
}

impl Block {
    /// All of this block's shared memory.
    #[inline(always)]
    pub fn shared_memory(self) -> SharedMemory {
        SharedMemory { taken: 0 }
    }
}

impl SharedMemory {
    /// The next `len` elements, after any padding that aligns them. Threads that make the same calls get the same
    /// slices. If there is too little left, the rank fails and the slice is empty.
    #[inline(always)]
    #[track_caller]
    pub fn take<T>(&mut self, len: impl Count) -> SliceMut<T> {
        const { assert!(align_of::<T>() <= 16, "shared memory is aligned to 16 bytes") };
        let _line = trace::line();
        let (base, bytes) = (thread::shared(), thread::shared_bytes().into());
        let (start, len) = (self.taken.next_multiple_of(align_of::<T>() as u64), len.widen().unwrap_or(u64::MAX));
        let end = start.saturating_add(len.saturating_mul(size_of::<T>() as u64));
        if end > bytes {
            trace::explain_overrun(base, end - 1, "takes a slice that ends there", None);
            fault::raise(FaultKind::SharedMemory, [end, bytes]);
            return SliceMut::from_raw(base, 0);
        }
        self.taken = end;
        SliceMut::from_raw(base + start, len)
    }
}
