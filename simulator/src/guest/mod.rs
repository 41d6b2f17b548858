//! Kernels in a shared library of their own, which another compiler may have built.
//!
//! Such a *guest* cannot reach the simulator's state. It calls [`thread`] in place of [`crate::thread`], and that
//! goes through the [`Host`]'s functions. Only C's types cross, and no panic does.

mod host;
pub mod thread;

pub use host::{HOST, Host, admit};

pub use crate::libraries::{Guest, Text};

/// The source of the [`Host`] and the [`Guest`], on which both sides must agree.
pub const INTERFACE: &str = concat!(include_str!("host.rs"), include_str!("../libraries.rs"));
