//! Compiles the ready-made kernels.

use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    let builder = |folder: &str, archs: &[Arch], checks: &str| {
        let builder = PtxBuilder::new(folder).archs(archs.iter().copied());
        if cfg!(feature = "checks") { builder.feature(checks) } else { builder }
    };
    builder("../kernels", Arch::ALL, "checks").feature("entries").build("symfuse")?;
    // These use nothing newer than sm_90, whose code later GPUs run too.
    builder("../fused", &[Arch::Sm80, Arch::Sm90], "symfuse-kernels/checks").build("fused")
}
