//! Tells the build script that compiles this crate to PTX where it is.

fn main() {
    println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
}
