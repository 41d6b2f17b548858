//! Compiles the device functions that `symfuse ptx` writes out.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cli-ptx")]
    {
        use symfuse_builder::{Arch, PtxBuilder};
        let functions = PtxBuilder::dependency("symfuse-linkable")?;
        functions.archs(Arch::ALL.iter().copied()).derive_sm90_from_sm100f().build("device")?;
    }
    Ok(())
}
