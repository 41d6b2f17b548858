//! The CUDA driver's objects, which know nothing of ranks.

pub(crate) mod capture;
pub(crate) mod driver;
pub(crate) mod graph;
pub(crate) mod memory;
pub(crate) mod module;
pub(crate) mod stream;
