//! Compiles the kernels.

use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    PtxBuilder::dependency("symfuse-example-kernels")?.archs([Arch::Sm80, Arch::Sm90]).build("examples")
}
