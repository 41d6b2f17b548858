use std::fs;
use std::process::Command;

use symfuse_collective_kernels::{Pull, Push};
use symfuse_fused::rms_norm::Norm;
use symfuse_fused::scaled_sum::ScaledSum;
use symfuse_kernels::abi::{self, DevComm, FaultRecord, FaultSink};
use symfuse_kernels::{Parts, Signal};

use crate::{headers, in_repository};

fn assert_compiles(flags: &[&str], source: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args([
        "-pedantic",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fsyntax-only",
        "-I../include",
        "-I../linkable/include",
    ]);
    let output = compiler.args(flags).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_headers_are_up_to_date() {
    for (path, text) in headers().unwrap() {
        let is_current = fs::read(in_repository(path)).unwrap() == text;
        assert!(is_current, "{path} differs from its Rust definitions; run `cargo run -p symfuse-cbindgen`");
    }
}

#[test]
fn c_and_cpp_pass_nccls_constants_without_a_warning() {
    assert_compiles(&["-xc", "-std=c99"], include_str!("caller.c"));
    assert_compiles(&["-xc++", "-std=c++11"], include_str!("caller.c"));
}

/// Reserved fields take the room of those that they stand for.
#[test]
fn cpp_has_rusts_sizes() {
    macro_rules! sizes {
        ($($name:ident)*) => { [$((concat!("sizeof(symfuse", stringify!($name), ")"), size_of::<$name>())),*] };
    }
    let sizes = sizes!(DevComm FaultRecord FaultSink Signal Pull Push Parts ScaledSum Norm);
    let mailboxes =
        ("symfuseMailboxBytes(5, 3, 96, 7)", (5 * abi::mailbox_bytes(96, 3) + abi::board_bytes(7)) as usize);
    let checks = sizes.into_iter().chain([mailboxes]).map(|(cpp, rust)| format!("static_assert({cpp} == {rust});\n"));
    assert_compiles(
        &["-xc++", "-std=c++17"],
        &format!("#include <symfuse_parameters.h>\n{}", String::from_iter(checks)),
    );
}
