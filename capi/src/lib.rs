//! `libsymfuse.so`. Its interface and each function's contract are in `symfuse.h`, and `make install`
//! installs both. Rust programs use the `symfuse` crate.

#![allow(non_snake_case, reason = "the names are the header's")]

mod codes;
mod collectives;
mod comm;
mod config;
mod status;
#[cfg(test)]
mod tests;
