//! The kernels that the test suite launches. Their contract: the suite's arguments are in range,
//! and nothing else uses the buffers, unless a test is about exactly that.

#![no_std]
#![allow(missing_docs, clippy::missing_safety_doc, clippy::too_many_arguments)]
#![allow(unsafe_op_in_unsafe_fn, reason = "one contract, above, covers every kernel")]

pub mod barrier;
#[cfg(any(not(target_arch = "nvptx64"), feature = "fusion"))]
pub mod executor;
#[cfg(any(not(target_arch = "nvptx64"), feature = "fusion"))]
pub mod fusion;
#[cfg(any(not(target_arch = "nvptx64"), feature = "lsa"))]
pub mod lsa;
#[cfg(any(not(target_arch = "nvptx64"), feature = "lsa"))]
pub mod mailbox;
#[cfg(any(not(target_arch = "nvptx64"), feature = "misuse"))]
pub mod misuse;
#[cfg(any(not(target_arch = "nvptx64"), feature = "multimem"))]
pub mod multimem;
#[cfg(any(not(target_arch = "nvptx64"), feature = "lsa", feature = "multimem"))]
pub mod overloads;
#[cfg(any(not(target_arch = "nvptx64"), feature = "toolbox"))]
pub mod toolbox;

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::{DevComm, MulticastPtr, MultimemHandle, SymPtr, Team, Window, abi};

/// One call, whose sources and then destinations are listed in a table.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Listed {
    pub arena: Window,
    /// Each entry has an LSA rank, or one of the two codes below, above 48 bits of byte offset.
    pub table: SymPtr<u64>,
    pub sources: u32,
    pub destinations: u32,
    pub count: u64,
    /// Picks among the calls of a kernel.
    pub variant: u64,
    pub source_team: Team,
    pub destination_team: Team,
}

/// A multicast pointer that knows its window.
pub const MULTICAST: u64 = 0x100;
/// A multicast pointer that does not.
pub const RAW_MULTICAST: u64 = 0x101;

impl Listed {
    #[inline(always)]
    unsafe fn entry(&self, index: u32) -> u64 {
        self.table.local().add(index as usize).read()
    }

    #[inline(always)]
    pub unsafe fn place<T>(&self, index: u32) -> SymPtr<T> {
        self.arena.at_byte(self.entry(index) & ((1 << 48) - 1))
    }

    #[inline(always)]
    pub unsafe fn pointer<T>(&self, comm: &DevComm, index: u32) -> *mut T {
        self.place::<T>(index).peer(comm, (self.entry(index) >> 48) as u32)
    }

    #[inline(always)]
    pub unsafe fn multicast<T>(&self, group: MultimemHandle, index: u32) -> MulticastPtr<T> {
        let pointer = self.place(index).multimem(group);
        if self.entry(index) >> 48 == RAW_MULTICAST { MulticastPtr::from_raw(pointer.address()) } else { pointer }
    }
}

/// On a GPU without multicast, gives the communicator the emulated switch's group.
#[inline(always)]
pub fn with_switch(comm: DevComm) -> DevComm {
    let mut fields: abi::DevComm = bytemuck::must_cast(comm);
    if cfg!(all(target_arch = "nvptx64", feature = "emulated-switch")) {
        let abi::Window { flat_base, multicast_offset_4k, stride_4g, lsa_size, .. } = fields.resources;
        let flat_base = flat_base - (u64::from(multicast_offset_4k) << 12);
        fields.multicast_base = abi::emulated_multicast_base(flat_base, stride_4g as u8, lsa_size as u8);
    }
    bytemuck::must_cast(fields)
}

/// Declares a kernel for each element type from one generic function.
#[macro_export]
macro_rules! typed_kernels {
    ($body:ident: $($name:ident = $type:ty),* $(,)?) => {
        symfuse_kernels::kernel! {$(
            #[max_threads(512)]
            pub unsafe fn $name(comm: symfuse_kernels::DevComm, call: $crate::Listed) {
                $body::<$type>(&$crate::with_switch(comm), &call);
            }
        )*}
    };
}
