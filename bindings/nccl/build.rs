//! Names the library, and keeps it loaded: its threads and its report outlive a `dlclose`.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsymfuse_nccl.so,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
