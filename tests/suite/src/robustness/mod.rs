//! Calls that go wrong.

pub mod failures;
pub mod injection;
pub mod refusals;
pub mod soak;

use crate::common::harness::Suite;

pub fn register(suite: &mut Suite) {
    failures::register(suite);
    injection::register(suite);
    refusals::register(suite);
    soak::register(suite);
}
