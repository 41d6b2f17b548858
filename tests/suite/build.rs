//! Compiles the test kernels in each configuration that the suite runs.

use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    let kernels = PtxBuilder::dependency("symfuse-test-kernels")?;
    let with = |features: &[&str]| features.iter().fold(kernels.clone(), |builder, &name| builder.feature(name));
    PtxBuilder::dependency("symfuse-benchmark-kernels")?.build("benchmarks")?;
    with(&["fusion"]).build("fusion")?;
    with(&["toolbox"]).archs([Arch::Sm80, Arch::Sm90]).build("toolbox")?;
    with(&["lsa"]).build("lsa")?;
    with(&["multimem"]).archs([Arch::Sm90, Arch::Sm100f]).build("multimem")?;
    with(&["multimem", "misuse", "emulated-switch"]).build("emulated")?;
    with(&["misuse", "emulated-switch", "symfuse-kernels/checks"]).build("checked")?;
    with(&["misuse", "emulated-switch", "symfuse-kernels/experimental"]).build("experimental")
}
