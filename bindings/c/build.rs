//! Names the library as programs will look for it.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsymfuse.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
