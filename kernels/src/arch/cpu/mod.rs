//! The CPU back end: the GPU's instructions on top of `symfuse-simulator`.

pub mod atomic;
pub mod bulk;
pub mod math;
pub mod memory;
pub mod thread;

// A device crate that is a library of its own reaches the simulator of the program that has loaded it.
#[cfg(symfuse_guest)]
pub use symfuse_simulator::guest::thread as simulated;
#[cfg(not(symfuse_guest))]
pub use symfuse_simulator::thread as simulated;
