//! Compiles the collectives' kernels.

use std::{panic, thread};

use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    let builder = |package, archs: &[Arch]| {
        let builder = PtxBuilder::dependency(package)?.archs(archs.iter().copied());
        Ok(if cfg!(feature = "checks") { builder.feature("symfuse-kernels/checks") } else { builder })
    };
    thread::scope(|scope| {
        // These use nothing newer than sm_90, whose code later GPUs run too.
        let fused = scope.spawn(|| builder("symfuse-fused", &[Arch::Sm80, Arch::Sm90])?.build("fused"));
        builder("symfuse-collective-kernels", Arch::ALL)?.derive_sm90_from_sm100f().build("symfuse")?;
        fused.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}
