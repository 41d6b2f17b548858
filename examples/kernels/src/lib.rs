//! The device code of the examples. Each module has a program of its name in `../host`.

#![no_std]

pub mod all_but_me;
pub mod all_reduce;
pub mod mlp;
pub mod overlap;
pub mod queue;
