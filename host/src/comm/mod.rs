//! Communicators, and the ways to create them.

pub(crate) mod communicator;
pub(crate) mod launcher;
pub(crate) mod world;
pub(crate) mod wrap;
