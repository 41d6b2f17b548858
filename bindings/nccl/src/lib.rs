//! `libsymfuse_nccl.so`, which has NCCL's functions and stands in front of the real library.
//!
//! Handles are NCCL's own, and a side table has what symfuse adds to each. Nothing runs until the program makes a call.
//! The contract of every `unsafe` function and block here is NCCL's for the exported function that it serves.

#![allow(non_snake_case, reason = "the names are NCCL's")]

mod choice;
mod comm;
mod exports;
mod lock;
mod nccl;
mod settings;
mod status;
mod tally;
