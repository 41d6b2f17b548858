//! The windows that Python's tensors are in.

pub mod pool;
pub mod windows;
