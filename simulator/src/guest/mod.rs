//! Kernels in a shared library of their own, which another compiler may have built.
//!
//! Such a *guest* cannot reach the simulator's state. It calls [`thread`] in place of [`crate::thread`], and that
//! goes through the [`Host`]'s functions. Only C's types cross, and no panic does.

mod host;
pub mod thread;

pub use host::{HOST, Host, admit, run};

pub use crate::libraries::{Locate, Text};

/// The source of the [`Host`], on which both sides must agree.
pub const INTERFACE: &str = include_str!("host.rs");
