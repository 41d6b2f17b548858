//! Compiles the benchmarks' kernels.

fn main() -> Result<(), symfuse_builder::Error> {
    symfuse_builder::PtxBuilder::dependency("symfuse-benchmark-kernels")?.build("benchmarks")
}
