//! What the tests share.

pub mod arena;
pub mod cases;
pub mod checker;
pub mod harness;
