//! Tells `symfuse-kernels` where this crate is: Cargo resolves it even in a build for the GPU.

fn main() {
    println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
}
