//! Tells the build script that compiles a dependant to PTX where this crate and the simulator are.

fn main() {
    println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
    if let Ok(dir) = std::env::var("DEP_SYMFUSE_SIMULATOR_DIR") {
        println!("cargo::metadata=simulator_dir={dir}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
