//! What runs on the GPU.

pub mod collectives;
mod nccl;
mod pattern;
pub mod primitives;
pub mod programs;
pub mod signals;
