//! What a kernel tells the simulator for its reports.

use core::panic::Location;

pub use super::simulated::{Line, claim, confine, explain_overrun, join_call, keep_turn, keeping};

/// Has reports name the caller's line until the result is dropped. This crate's own calls keep their caller's.
#[track_caller]
pub fn line() -> Line {
    const LIBRARY: &str = file!().split_at(file!().len() - "arch/cpu/trace.rs".len()).0;
    Line::enter(Location::caller(), LIBRARY)
}
