//! Compiles the kernels. They use nothing newer than sm_90, whose code later GPUs run too.

use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    let builder = PtxBuilder::dependency("symfuse-moe-kernels")?.archs([Arch::Sm80, Arch::Sm90]);
    if cfg!(feature = "checks") { builder.feature("symfuse-kernels/checks") } else { builder }.build("moe")
}
