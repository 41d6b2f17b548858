//! Mixture-of-experts dispatch and combine, and the all-to-all with counts on the GPU.

// Blank lines keep the order, which is that of the header's functions.
mod arguments;
mod handle;

mod calls;

mod all_to_all;

#[cfg(test)]
mod tests;
