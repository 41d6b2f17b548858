//! Compiles the device functions that `symfuse ptx` writes out.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cli-ptx")]
    {
        use symfuse_builder::{Arch, PtxBuilder};
        PtxBuilder::shipped("symfuse-linkable")?.archs(Arch::ALL.iter().copied()).build("device")?;
    }
    Ok(())
}
