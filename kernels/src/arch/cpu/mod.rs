//! The CPU back end: the GPU's instructions on top of `symfuse-simulator`.

pub mod atomic;
pub mod bulk;
pub mod math;
pub mod memory;
pub mod thread;
