//! `symfuse.h` against the Rust definitions.

use std::any::type_name;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs;
use std::mem::offset_of;
use std::process::Command;

use symfuse_host::cudarc::driver::sys::CUstream;

use crate::codes::{DATA_TYPES, OPS};
use crate::collectives::*;
use crate::comm::*;
use crate::config::Config;
use crate::status::*;

/// The C compiler's output for the header followed by `more`.
fn compile(flag: &str, more: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("test.c"), format!("{}{more}", include_str!("../../../include/symfuse.h"))).unwrap();
    let output = Command::new("cc").args([flag, "-P", "test.c"]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn in_rust(c_type: &str) -> String {
    match c_type.trim().strip_suffix('*').map(|target| (target, target.strip_prefix("const "))) {
        Some((_, Some(target))) => return format!("*const {}", in_rust(target)),
        Some((target, None)) => return format!("*mut {}", in_rust(target)),
        None => {}
    }
    match c_type.trim() {
        "void" => type_name::<c_void>(),
        "char" => type_name::<c_char>(),
        "float" => type_name::<f32>(),
        "size_t" => type_name::<usize>(),
        "int" | "symfuseResult_t" | "symfuseDataType_t" | "symfuseRedOp_t" => type_name::<c_int>(),
        "ncclComm_t" | "ncclWindow_t" => type_name::<*mut c_void>(),
        "cudaStream_t" => type_name::<CUstream>(),
        "symfuseComm_t" => type_name::<Comm>(),
        "symfuseConfig_t" => type_name::<Config>(),
        other => panic!("{other} has no Rust type"),
    }
    .to_owned()
}

#[test]
fn the_prototypes_are_the_functions() {
    macro_rules! functions {
        ($($name:ident($($parameter:tt)*))*) => {
            [$((stringify!($name), std::any::type_name_of_val(&($name as unsafe extern "C" fn($($parameter),*) -> _)))),*]
        };
    }
    let defined = functions! {
        symfuseGetVersion() symfuseGetErrorString(_) symfuseGetLastError()
        symfuseCommCreate(_ _ _) symfuseCommCreateAll(_ _ _ _) symfuseCommDestroy(_) symfuseCommGetAsyncError(_)
        symfuseCommAbort(_) symfuseCommAddWindow(_ _ _ _) symfuseCommRemoveWindow(_ _)
        symfuseAllReduce(_ _ _ _ _ _ _) symfuseBroadcast(_ _ _ _ _ _ _) symfuseReduce(_ _ _ _ _ _ _ _)
        symfuseAllGather(_ _ _ _ _ _) symfuseReduceScatter(_ _ _ _ _ _ _) symfuseAlltoAll(_ _ _ _ _ _)
        symfuseGather(_ _ _ _ _ _ _) symfuseScatter(_ _ _ _ _ _ _)
        symfuseAllReduceRmsNorm(_ _ _ _ _ _ _ _ _ _) symfuseAllReduceRmsNormFp8(_ _ _ _ _ _ _ _ _ _ _)
        symfuseAllReduceRmsNormFp8PerToken(_ _ _ _ _ _ _ _ _ _ _)
    };
    let text = compile("-E", "");
    let declared = text.split(';').filter(|statement| statement.contains("symfuse")).filter_map(|statement| {
        let (head, parameters) = statement.strip_suffix(')')?.split_once('(')?;
        let (result, name) = head.rsplit_once(' ')?;
        let types: Vec<_> = parameters.split(',').filter_map(|one| Some(in_rust(one.rsplit_once(' ')?.0))).collect();
        Some((name, format!("unsafe extern \"C\" fn({}) -> {}", types.join(", "), in_rust(result))))
    });
    assert_eq!(BTreeMap::from_iter(declared), defined.map(|(name, spelled)| (name, spelled.to_owned())).into());
}

#[test]
fn the_constants_and_the_config_are_rusts() {
    let types = DATA_TYPES.map(|(code, element)| {
        let name = match element.name.split_at(1) {
            ("i", bits) => format!("Int{bits}"),
            ("u", bits) => format!("Uint{bits}"),
            ("f", bits) => format!("Float{bits}"),
            ("b", _) => "Bfloat16".to_owned(),
            _ => format!("Float8{}", element.name),
        };
        (format!("symfuse{name}"), code)
    });
    let ops =
        OPS.map(|(code, op)| (format!("symfuse{op:?}").replace("Product", "Prod").replace("Average", "Avg"), code));
    let others = [
        ("SYMFUSE_VERSION_CODE", symfuseGetVersion()),
        ("symfuseSuccess", SUCCESS),
        ("symfuseUnhandledCudaError", UNHANDLED_CUDA_ERROR),
        ("symfuseSystemError", SYSTEM_ERROR),
        ("symfuseInternalError", INTERNAL_ERROR),
        ("symfuseInvalidArgument", INVALID_ARGUMENT),
        ("symfuseInvalidUsage", INVALID_USAGE),
        ("symfuseRemoteError", REMOTE_ERROR),
        ("symfuseTimeout", TIMEOUT),
        ("sizeof(symfuseConfig_t)", size_of::<Config>() as c_int),
        ("offsetof(symfuseConfig_t, timeoutMs)", offset_of!(Config, timeout_ms) as c_int),
        ("offsetof(symfuseConfig_t, stagingBytes)", offset_of!(Config, staging_bytes) as c_int),
        ("offsetof(symfuseConfig_t, blocks)", offset_of!(Config, blocks) as c_int),
        ("offsetof(symfuseConfig_t, blockThreads)", offset_of!(Config, block_threads) as c_int),
        ("offsetof(symfuseConfig_t, recoverable)", offset_of!(Config, recoverable) as c_int),
    ];
    let facts = types.into_iter().chain(ops).chain(others.map(|(name, value)| (name.to_owned(), value)));
    let checks = facts.map(|(name, value)| format!("_Static_assert({name} == {value}, \"it is {value} in Rust\");\n"));
    compile("-fsyntax-only", &checks.collect::<String>());
}

#[test]
fn each_status_has_its_own_words() {
    // SAFETY: the texts are static.
    let mut texts = [0, 1, 2, 3, 4, 5, 6, 8, -1].map(|code| unsafe { CStr::from_ptr(symfuseGetErrorString(code)) });
    texts.sort();
    assert!(texts.windows(2).all(|pair| pair[0] != pair[1]), "{texts:?}");
}
