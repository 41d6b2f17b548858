//! The CPU back end: each GPU thread is a coroutine, and each access is checked.

pub mod bulk;
mod clock;
mod links;
pub mod math;
pub mod memory;
#[allow(missing_docs)]
pub mod simulator;
mod stack;
pub mod thread;
