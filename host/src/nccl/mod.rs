//! NCCL: its library, its structs and its communicators.

pub(crate) mod comm;
#[cfg(test)]
mod headers;
pub(crate) mod layout;
pub(crate) mod library;
mod loan;
pub(crate) mod sys;
pub(crate) mod transfer;
