//! The builder as a library's build script uses it. The test is alone in its process, because it changes
//! the environment.

use std::path::Path;
use std::{env, fs};

use symfuse_builder::{Arch, PtxBuilder};

const SOURCE: &str = r#"#![no_std]
use symfuse_kernels::*;

#[cfg(feature = "plain")]
kernel! {
    pub unsafe fn plain(_comm: DevComm, window: Window) {
        unsafe { window.at_byte::<u32>(0).local().write(1) }
    }
}

#[cfg(not(symfuse_lacks = "fp8_multimem"))]
kernel! {
    pub unsafe fn adds_fp8(_comm: DevComm, window: Window, mm: MultimemHandle, n: u32) {
        let data = window.at_byte::<F8E4M3>(0);
        unsafe { multimem_reduce_sum(Block::this(), data.multimem(mm), data.local(), n) }
    }
}"#;

fn set(variable: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: no other thread uses the environment.
    unsafe { env::set_var(variable, value) }
}

#[test]
fn a_dependency_is_built_with_its_features_for_the_named_gpus() {
    let [device, out_dir] = [(); 2].map(|()| tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let kernels = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("kernels");
    let manifest = format!(
        "package = {{ name = 'my-kernels', edition = '2024' }}\nlib.path = 'lib.rs'\nfeatures.plain = []\n\
         dependencies.symfuse-kernels.path = {kernels:?}"
    );
    fs::write(device.path().join("Cargo.toml"), manifest).unwrap();
    fs::write(device.path().join("lib.rs"), SOURCE).unwrap();
    assert!(PtxBuilder::dependency("my-kernels").unwrap_err().to_string().contains("links = \"my-kernels\""));

    set("OUT_DIR", out_dir.path());
    set("DEP_MY_KERNELS_DIR", device.path());
    set("DEP_SYMFUSE_KERNELS_DIR", &kernels);
    let builder = PtxBuilder::dependency("my-kernels").unwrap().archs(Arch::ALL.iter().copied());
    let builder = builder.feature("plain").feature("symfuse-kernels/checks").derive_sm90_from_sm100f();
    let read = |file: &str| fs::read_to_string(out_dir.path().join(file));

    set("SYMFUSE_ARCHS", "none");
    builder.build("mine").unwrap();
    assert_eq!(read("mine.ptx.rs").unwrap(), "&[]");

    set("SYMFUSE_ARCHS", "9.0,10.0");
    builder.build("mine").unwrap();
    let [sm_90, sm_100f] = ["mine.sm_90.ptx", "mine.sm_100f.ptx"].map(|file| read(file).unwrap());
    assert!(sm_100f.contains(".entry plain(") && sm_100f.contains(".entry adds_fp8("));
    assert!(sm_90.contains(".target sm_90\n") && sm_90.contains(".entry plain(") && !sm_90.contains("fp8"), "{sm_90}");
    assert!(sm_100f.matches("symfuse_fault_sink").count() > 1, "the checks are off");
    assert!(read("mine.sm_80.ptx").is_err());
    assert_eq!(fs::read_dir(device.path()).unwrap().count(), 2, "the dependency's folder was written to");
}
