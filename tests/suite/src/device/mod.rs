//! The device library.

pub mod barrier;
pub mod differential;
pub mod faults;
pub mod hooks;
pub mod linkable;
pub mod machine_code;
pub mod mailbox;
pub mod multimem;
pub mod overloads;
pub mod primitives;
pub mod rows;

use crate::common::harness::Suite;

pub fn register(suite: &mut Suite) {
    barrier::register(suite);
    differential::register(suite);
    faults::register(suite);
    hooks::register(suite);
    linkable::register(suite);
    machine_code::register(suite);
    mailbox::register(suite);
    multimem::register(suite);
    overloads::register(suite);
    primitives::register(suite);
    rows::register(suite);
}
