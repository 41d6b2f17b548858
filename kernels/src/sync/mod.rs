//! How threads wait for each other, and what happens when one does not come.

pub mod barrier;
pub mod board;
pub mod call_check;
mod deadline;
pub mod dense;
mod diagnosis;
pub mod failure;
pub mod grid;
mod handshake;
pub mod mailbox;
#[cfg(test)]
mod models;
pub mod overlap;
pub mod phases;
pub mod ring;
pub mod signal;
