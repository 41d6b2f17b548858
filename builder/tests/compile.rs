//! The builder on small device crates, and the misuses that must not compile for the GPU.

use std::fs;
use std::path::{Path, PathBuf};

use symfuse_builder::{Arch, Compiled, Error, PtxBuilder};
use tempfile::TempDir;

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The one that build scripts use, where `core` is compiled already.
fn work_dir() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("symfuse-device")
}

/// A crate whose one kernel has `body` in a module of its own.
struct DeviceCrate(TempDir);

impl DeviceCrate {
    fn new(body: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("device crate ").tempdir().unwrap();
        let manifest = format!(
            "[package]\nname = 'device'\nedition = '2024'\n[dependencies]\nsymfuse-kernels.path = {:?}\n",
            workspace().join("kernels"),
        );
        fs::write(folder.path().join("Cargo.toml"), manifest).unwrap();
        fs::copy(workspace().join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
        fs::create_dir(folder.path().join("src")).unwrap();
        fs::write(folder.path().join("src/lib.rs"), "#![no_std]\nmod work;\n").unwrap();
        let device = Self(folder);
        device.set_body(body);
        device
    }

    fn module(&self) -> PathBuf {
        self.0.path().canonicalize().unwrap().join("src/work.rs")
    }

    fn set_body(&self, body: &str) {
        let source = format!(
            "#![allow(unused)]
use symfuse_kernels::*;
kernel! {{
    #[max_threads(256)]
    pub unsafe fn work(comm: DevComm, window: Window, mm: MultimemHandle, n: u32) {{
        let (block, data) = (Block::this(), window.at_byte::<f32>(0));
        unsafe {{ {body} }}
    }}
}}"
        );
        fs::write(self.module(), source).unwrap();
    }

    fn builder(&self) -> PtxBuilder {
        PtxBuilder::new(self.0.path())
    }

    fn compile(&self, arch: Arch) -> Result<Compiled, Error> {
        self.builder().compile(arch, &work_dir())
    }
}

#[track_caller]
fn assert_rejected(arch: Arch, body: &str, words: &[&str]) {
    let message = DeviceCrate::new(body).compile(arch).expect_err("it should not compile").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

#[test]
fn a_crate_compiles_with_its_architecture_and_launch_bound() {
    let device = DeviceCrate::new("lsa_reduce_sum(block, data.over(&comm), data.local(), n)");
    let ptx = device.builder().compile(Arch::Sm100f, &work_dir()).unwrap().ptx;
    for part in [".target sm_100f\n", ".visible .entry work(", ".maxntid 256, 1, 1", "ld.global.v4.b32"] {
        assert!(ptx.contains(part), "no {part}");
    }
    assert!(!ptx.contains(".extern"), "the PTX is not complete");
}

#[test]
fn it_is_compiled_again_only_when_an_input_changes() {
    let device = DeviceCrate::new("data.local().cast::<u32>().write(1111111)");
    let first = device.compile(Arch::Sm90).unwrap();
    let expected = [
        device.module(),
        device.module().parent().unwrap().with_file_name("Cargo.toml"),
        workspace().join("kernels/src/lib.rs"),
    ];
    assert!(expected.iter().all(|input| first.inputs.contains(input)), "{:?}", first.inputs);
    assert!(first.inputs.iter().all(|input| input.exists()), "a missing input would rerun every build");

    // An edit that keeps the file's time is one that only a needless compilation would see.
    let time = fs::metadata(device.module()).unwrap().modified().unwrap();
    device.set_body("data.local().cast::<u32>().write(2222222)");
    fs::File::options().write(true).open(device.module()).unwrap().set_modified(time).unwrap();
    assert!(device.compile(Arch::Sm90).unwrap().ptx.contains("1111111"));

    device.set_body("data.local().cast::<u32>().write(3333333)");
    assert!(device.compile(Arch::Sm90).unwrap().ptx.contains("3333333"));
}

#[test]
fn the_compilers_errors_come_through_as_they_are() {
    assert_rejected(
        Arch::Sm90,
        "let x: u8 = comm;",
        &["error[E0308]: mismatched types", "--> src/work.rs:7:", "let x: u8 = comm;"],
    );
}

#[test]
fn bad_settings_are_named() {
    let message = |builder: PtxBuilder| builder.compile(Arch::Sm90, &work_dir()).unwrap_err().to_string();
    assert!(message(PtxBuilder::new("/no/such/folder")).contains("/no/such/folder holds no Cargo.toml"));
}

#[test]
fn a_custom_operator_on_a_multimem_source_is_rejected() {
    let body = "lsa_reduce_lsa_copy(block, data.multimem(mm), data.local(), |a: f32, b: f32| a.max(b), n)";
    assert_rejected(
        Arch::Sm90,
        body,
        &["is not an ordinary source of `f32`", "the switch adds, and runs no other operator"],
    );
}

#[test]
fn a_type_that_the_switch_cannot_add_is_rejected() {
    let body = "let data = window.at_byte::<i8>(0); multimem_reduce_sum(block, data.multimem(mm), data.local(), n)";
    assert_rejected(Arch::Sm100f, body, &["cannot add `i8`", "`lsa_reduce_*` functions add any element"]);
}

#[test]
fn multicast_and_ordinary_pointers_do_not_mix() {
    let body = "lsa_copy(block, data.local(), from_fn(2, |_| data.multimem(mm)), n)";
    assert_rejected(Arch::Sm90, body, &["is not an ordinary destination of `f32`", "names end in `multimem_copy`"]);
    assert_rejected(
        Arch::Sm90,
        "lsa_reduce_sum(block, data.over(&comm), data.multimem(mm), n)",
        &["expected `*mut", "found `MulticastPtr<f32>`"],
    );
    assert_rejected(
        Arch::Sm90,
        "multimem_copy(block, data.local(), data.over(&comm), n)",
        &["is not multicast memory of `f32`"],
    );
}

#[test]
fn what_an_architecture_lacks_is_rejected() {
    assert_rejected(
        Arch::Sm80,
        "multimem_copy(block, data.local(), data.multimem(mm), n)",
        &["multimem needs sm_90 or later"],
    );
    assert_rejected(
        Arch::Sm80,
        "LsaBarrier::open_multimem(block, &comm, 0);",
        &["no function or associated item named `open_multimem`"],
    );
    let fp8 = "let data = window.at_byte::<F8E4M3>(0); multimem_reduce_sum(block, data.multimem(mm), data.local(), n)";
    assert_rejected(Arch::Sm90, fp8, &["F8E4M3`", "cannot add", "on sm_100f fp8 too"]);
    assert!(DeviceCrate::new(fp8).compile(Arch::Sm100f).unwrap().ptx.contains(".acc::f16.v4.e4m3x4"));
}

#[test]
fn impossible_groups_and_operators_are_rejected() {
    assert_rejected(Arch::Sm90, "block.unroll::<17>().sync()", &["from 1 to 16"]);
    assert_rejected(Arch::Sm90, "Tile::<12>::this().sync()", &["a tile has 1, 2, 4, 8, 16 or 32 threads"]);
    let body = "lsa_reduce_lsa_copy::<f32>(block, data.over(&comm), data.local(), SumInF32, n)";
    assert_rejected(Arch::Sm90, body, &["not a reduction operator for `f32`"]);
}

#[test]
fn a_core_atomic_that_would_lose_its_order_is_rejected() {
    let flag = "use core::sync::atomic::{AtomicU32, Ordering}; let flag = AtomicU32::from_ptr(data.local().cast());";
    for operation in ["fetch_add(1, Ordering::Release)", "swap(1, Ordering::AcqRel)", "fetch_max(n, Ordering::Relaxed)"]
    {
        assert_rejected(Arch::Sm90, &format!("{flag} flag.{operation};"), &["`work` has", "`symfuse_kernels::Atomic`"]);
    }
    let kept =
        "flag.store(flag.load(Ordering::Acquire) + 1, Ordering::Release); core::sync::atomic::fence(Ordering::SeqCst)";
    let ptx = DeviceCrate::new(&format!("{flag} {kept}")).compile(Arch::Sm90).unwrap().ptx;
    assert!(["ld.acquire.sys", "st.release.sys", "fence.sc.sys"].iter().all(|part| ptx.contains(part)), "{ptx}");
}
