//! Where data is: teams, windows, pointers, and the operands of a call.

pub mod atomic;
pub mod comm;
pub mod contract;
pub mod multimem;
pub mod operand;
pub mod pointer;
pub mod shared;
pub mod slice;
#[cfg(all(not(symfuse_lacks = "multimem"), any(not(target_arch = "nvptx64"), feature = "emulated-switch")))]
pub mod switch;
pub mod team;
pub mod window;

#[cfg(all(not(symfuse_lacks = "multimem"), target_arch = "nvptx64", not(feature = "emulated-switch")))]
pub use crate::arch::switch;
