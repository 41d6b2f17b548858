//! The harness of `symfuse bench` and of `symfuse-benchmarks`. It is no part of symfuse's interface.
//!
//! Data is bytes here, and only what is behind [`DataType`] is compiled for each element type.

#![allow(missing_docs, reason = "only symfuse's own programs use it")]

mod buffers;
mod case;
mod check;
pub mod child;
mod figures;
pub mod plot;
pub mod round_trip;
mod setting;
mod table;
pub mod timing;

pub use {buffers::*, case::*, check::*, figures::*, setting::*, table::*};
