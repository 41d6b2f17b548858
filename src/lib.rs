//! symfuse
