//! The host library.

pub mod allocations;
pub mod deadlines;
pub mod executor;
pub mod host;
pub mod mock_driver;
pub mod processes;

use crate::common::harness::Suite;

pub fn register(suite: &mut Suite) {
    allocations::register(suite);
    deadlines::register(suite);
    executor::register(suite);
    host::register(suite);
    mock_driver::register(suite);
    processes::register(suite);
}
