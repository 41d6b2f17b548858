//! NCCL: its library, its structs and its communicators.

pub(crate) mod codes;
pub(crate) mod comm;
mod group_depth;
#[cfg(test)]
mod headers;
pub(crate) mod layout;
pub(crate) mod library;
mod loan;
pub(crate) mod sys;
pub(crate) mod transfer;
