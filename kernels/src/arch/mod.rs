//! Every instruction that differs between the GPU and the CPU back end. The algorithms above this
//! layer are the same on both.
//!
//! Memory functions take addresses as integers, so that no reference to peer memory can exist.
//! Their contract: the address is valid for the access and aligned to its size.

pub mod atomic;
#[cfg(not(target_arch = "nvptx64"))]
#[cfg_attr(test, allow(dead_code, unused_imports, reason = "the model replaces a part"))]
mod cpu;
#[cfg(test)]
pub mod model;
pub mod order;
pub mod pack;
#[cfg(target_arch = "nvptx64")]
mod ptx;
pub mod unroll;

#[cfg(not(target_arch = "nvptx64"))]
use cpu as back_end;
#[cfg(target_arch = "nvptx64")]
use ptx as back_end;

#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub use back_end::bulk;
pub use back_end::math;
#[cfg(not(test))]
pub use back_end::{memory, thread};
#[cfg(test)]
pub use model::{memory, thread};

#[cfg(not(target_arch = "nvptx64"))]
pub use self::cpu::simulated;
use self::pack::Pack;

#[cfg_attr(any(target_arch = "nvptx64", test), path = "untraced.rs")]
#[cfg_attr(not(any(target_arch = "nvptx64", test)), path = "cpu/trace.rs")]
pub mod trace;

// Where the hardware lacks an instruction, the GPU shares the CPU's portable code.
#[cfg_attr(any(not(target_arch = "nvptx64"), symfuse_lacks = "fp8"), path = "portable/fp8.rs")]
#[cfg_attr(all(target_arch = "nvptx64", not(symfuse_lacks = "fp8")), path = "ptx/fp8.rs")]
pub mod fp8;

#[cfg_attr(any(not(target_arch = "nvptx64"), symfuse_lacks = "int16x2"), path = "portable/int16x2.rs")]
#[cfg_attr(all(target_arch = "nvptx64", not(symfuse_lacks = "int16x2")), path = "ptx/int16x2.rs")]
pub mod int16x2;

#[cfg(all(target_arch = "nvptx64", not(symfuse_lacks = "multimem"), not(feature = "emulated-switch")))]
#[path = "ptx/switch.rs"]
pub mod switch;

/// The stages of a bulk copy. With their barriers they fit the 48 KiB that a kernel can declare.
#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub const STAGES: u32 = 6;
#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub const STAGE_BYTES: u32 = (8 << 10) - 128;

/// A type that this architecture can store through the switch.
pub trait SwitchStore {
    unsafe fn multicast_pack(address: u64, pack: Pack);
    /// Stores the low 4 or 8 bytes of `bits`.
    unsafe fn multicast_word(address: u64, bytes: u64, bits: u64);
    /// Stores 1 or 2 bytes with an ordinary instruction, which PTX leaves undefined on a multicast
    /// address. On sm_90 `multimem.st` assembles to the same store.
    unsafe fn multicast_undefined(address: u64, bytes: u64, bits: u64);
}

/// A type that this architecture's switch can add.
pub trait SwitchAdd {
    /// The sum over all ranks of 16 bytes.
    unsafe fn load_sum_pack(address: u64) -> Pack;
    /// The sum over all ranks of 4 bytes, or of 8 for a 64-bit type.
    unsafe fn load_sum_word(address: u64) -> u64;
}

pub(crate) use crate::unrolled;

/// This block's index in the grid, with x running fastest.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn block_number() -> u32 {
    flatten(thread::block_index(), thread::grid_shape())
}

/// This thread's index in its block, with x running fastest.
#[cfg_attr(target_arch = "nvptx64", inline(always))]
pub fn thread_number() -> u32 {
    let number = flatten(thread::thread_index(), thread::block_shape());
    // No block has more threads. Without this step the assembler keeps the sum's terms too, in more registers. For sm_80
    // it is the step that costs one.
    if cfg!(symfuse_lacks = "overlap") { number } else { number % 1024 }
}

#[inline(always)]
fn flatten([x, y, z]: [u32; 3], [width, height, _]: [u32; 3]) -> u32 {
    x + width * (y + height * z)
}
