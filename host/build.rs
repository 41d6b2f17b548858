//! Compiles the ready-made kernels.

use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    let builder = |package, archs: &[Arch]| {
        let builder = PtxBuilder::shipped(package)?.archs(archs.iter().copied());
        Ok(if cfg!(feature = "checks") { builder.feature("checks") } else { builder })
    };
    builder("symfuse-kernels", Arch::ALL)?.feature("entries").build("symfuse")?;
    // These use nothing newer than sm_90, whose code later GPUs run too.
    builder("symfuse-fused", &[Arch::Sm80, Arch::Sm90])?.build("fused")
}
