//! Symmetric buffers, and the buffers that a call takes.

pub(crate) mod borrowed;
pub(crate) mod buffer;
pub(crate) mod local;
pub(crate) mod operand;
pub(crate) mod place;
pub(crate) mod tracking;
pub(crate) mod view;
