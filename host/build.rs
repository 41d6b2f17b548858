//! Compiles the ready-made kernels for every architecture.

use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    let builder = PtxBuilder::new("../kernels").archs(Arch::ALL.iter().copied()).feature("entries");
    if cfg!(feature = "checks") { builder.feature("checks") } else { builder }.build("symfuse")
}
