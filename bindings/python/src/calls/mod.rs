//! A rank's calls, from tensors' addresses and the types that Python names.

pub mod all_to_all;
pub mod collectives;
pub mod elements;
pub mod kernel;
pub mod moe;
pub mod norm;
pub mod spans;
