//! Launching kernels: as they are, and through an [`Executor`](crate::Executor)'s checks.

pub(crate) mod call;
pub(crate) mod control;
pub(crate) mod dev_comm;
pub(crate) mod executor;
pub(crate) mod function;
pub(crate) mod graph;
pub(crate) mod launches;
pub(crate) mod library;
pub(crate) mod network;
pub(crate) mod pieces;
pub(crate) mod side_stream;
pub(crate) mod staging;
