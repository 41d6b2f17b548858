//! `libsymfuse.so`, which `make install` installs with `symfuse.h`. Rust programs use the `symfuse` crate.
//!
//! `cargo run -p symfuse-cbindgen` writes that header from the definitions here, so their comments are for C.

#![allow(non_snake_case, reason = "the names are the header's")]

// Blank lines keep the order, which is that of the header's functions.
mod status;

mod codes;
mod comm;
mod config;
mod fields;
mod handles;
mod part;
mod submission;

mod group;

mod collectives;

mod norm;
mod norm_options;

mod moe;

#[cfg(test)]
mod tests;
