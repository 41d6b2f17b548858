//! `symfuse info`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::stdout_in;

#[test]
fn without_a_gpu_only_the_cpu_back_end_gets_a_yes() {
    let info = stdout_in(Path::new("."), "info");
    for line in ["CPU back end    yes", "Device API      unavailable", "Multimem        unavailable"] {
        assert!(info.contains(line), "{info}");
    }
}

#[test]
fn info_says_why_nccl_cannot_be_used() {
    let folder = tempfile::tempdir().unwrap();
    let missing = stdout_in(folder.path(), "info --nccl ./libnccl.so.2");
    assert!(
        missing.contains("cannot load NCCL: ./libnccl.so.2") && missing.contains("unavailable: no GPU"),
        "{missing}"
    );

    let source = r#"#[no_mangle] pub unsafe extern "C" fn ncclGetVersion(code: *mut i32) -> u32 { *code = 22705; 0 }"#;
    fs::write(folder.path().join("old.rs"), source).unwrap();
    let mut rustc = Command::new("rustc");
    rustc
        .arg("--crate-type=cdylib")
        .arg(folder.path().join("old.rs"))
        .arg("-o")
        .arg(folder.path().join("libnccl.so.2"));
    assert!(rustc.status().unwrap().success());
    let old = stdout_in(folder.path(), "info --nccl ./libnccl.so.2");
    assert!(old.contains("needs NCCL 2.28.9 or later, and 2.27.5 is loaded"), "{old}");
}
