//! Compiles the benchmarks' kernels.

fn main() -> Result<(), symfuse_builder::Error> {
    symfuse_builder::PtxBuilder::new("../device").build("benchmarks")
}
