//! A toolchain without `rust-src`. The test is alone in its process, because it changes the environment.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use symfuse_builder::{Arch, PtxBuilder};

#[test]
fn the_message_has_the_command_that_mends_it() {
    let sysroot = tempfile::tempdir().unwrap();
    let rustc = sysroot.path().join("rustc");
    fs::write(&rustc, format!("#!/bin/sh\necho '{}'\n", sysroot.path().display())).unwrap();
    fs::set_permissions(&rustc, fs::Permissions::from_mode(0o755)).unwrap();
    // SAFETY: no other thread uses the environment.
    unsafe { std::env::set_var("RUSTC", rustc) };
    let error = PtxBuilder::new("../kernels").compile(Arch::Sm90, sysroot.path()).unwrap_err();
    assert!(format!("{error:?}").contains("`rustup component add rust-src`"), "{error}");
}
