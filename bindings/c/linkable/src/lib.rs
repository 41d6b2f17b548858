//! The device functions of `symfuse_device.ptx`. `symfuse ptx` writes them out, and
//! `symfuse_device.cuh` is their interface: this crate's items may change in any release.
//!
//! There are hundreds of functions and few loops. Each function only says where its operands are,
//! and calls the loop that it shares with all others of its type.
//!
//! Their contract is [that of the primitives](symfuse_kernels#the-contract-of-the-primitives).

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(asm_experimental_arch))]
#![doc(hidden)]
#![allow(missing_docs, clippy::missing_safety_doc)]

#[cfg(target_arch = "nvptx64")]
mod exports;
pub mod functions;
mod loops;
mod operands;

pub use loops::Scope;

/// The name and text of each header that goes with the PTX.
pub const HEADERS: [(&str, &str); 4] = [
    ("symfuse_device.cuh", include_str!("../include/symfuse_device.cuh")),
    ("symfuse_kernels.h", include_str!("../include/symfuse_kernels.h")),
    ("symfuse_parameters.h", include_str!("../include/symfuse_parameters.h")),
    ("symfuse_signal.cuh", include_str!("../include/symfuse_signal.cuh")),
];
