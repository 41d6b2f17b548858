//! Elements, counts, operators and their arithmetic.

pub mod average;
pub mod count;
pub mod element;
pub mod float;
pub mod lanes;
pub mod op;
pub mod reduce_op;
pub mod wide;
