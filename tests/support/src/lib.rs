//! What symfuse's tests, benchmarks and command share. It is no part of symfuse's interface.

#![allow(missing_docs, reason = "only symfuse's own programs use it")]

pub mod cpp;
pub mod moe;
pub mod norm;
pub mod operation;
pub mod reference;
