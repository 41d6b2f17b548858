//! The real NCCL: its types, its functions, and a call on its way there.

pub mod abi;
pub mod call;
pub mod real;
