//! The functions that the library exports.

mod collectives;
mod creation;
mod endings;
mod forwarded;
mod group;
mod operators;
mod windows;
