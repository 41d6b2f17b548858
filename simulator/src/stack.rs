//! The stacks of simulated threads.

use core::sync::atomic::{AtomicUsize, Ordering};
use std::io;

use corosensei::stack::{DefaultStack, Stack, StackPointer};
use memmap2::{MmapMut, MmapOptions};

const STACK_BYTES: usize = 256 << 10;
/// A stack with a guard page takes two of the 65,530 mappings that Linux allows a process by default.
const MOST_GUARDED: usize = 24_000;

static GUARDED: AtomicUsize = AtomicUsize::new(0);

pub enum ThreadStack {
    Guarded(DefaultStack),
    /// Neighbours of this kind merge into one mapping, so 128 ranks fit. It has four times the room instead.
    Unguarded(MmapMut),
}

impl ThreadStack {
    pub fn new() -> io::Result<Self> {
        if GUARDED.load(Ordering::Relaxed) >= MOST_GUARDED {
            return MmapOptions::new().len(4 * STACK_BYTES).stack().no_reserve_swap().map_anon().map(Self::Unguarded);
        }
        let stack = DefaultStack::new(STACK_BYTES)?;
        GUARDED.fetch_add(1, Ordering::Relaxed);
        Ok(Self::Guarded(stack))
    }
}

impl Drop for ThreadStack {
    fn drop(&mut self) {
        if let Self::Guarded(_) = self {
            GUARDED.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

fn pointer(address: *const u8) -> StackPointer {
    StackPointer::new(address.addr()).unwrap_or(StackPointer::MIN)
}

// SAFETY: both kinds are page-aligned memory that lives as long as the value. Where there is no guard
// page, there is twice the most local memory that a GPU gives a thread.
unsafe impl Stack for ThreadStack {
    fn base(&self) -> StackPointer {
        match self {
            Self::Guarded(stack) => stack.base(),
            Self::Unguarded(memory) => pointer(memory.as_ptr_range().end),
        }
    }

    fn limit(&self) -> StackPointer {
        match self {
            Self::Guarded(stack) => stack.limit(),
            Self::Unguarded(memory) => pointer(memory.as_ptr()),
        }
    }
}
