//! The layers of symfuse, and a test that every import keeps to them. It reads the sources and builds none of
//! them. Code under `#[cfg(test)]` and dev-dependencies are free.

#![cfg(test)]

mod made_up;
mod modules;
mod packages;
mod resolve;
mod rules;

use std::path::Path;

use rules::{Boundary, Layers};

const SYMFUSE: Layers = Layers {
    packages: &[
        &["simulator"],
        &["builder/ptx"],
        &["builder"],
        &["kernels"],
        &[
            "collectives/device/*",
            "moe/device",
            "bindings/c/linkable",
            "benches/device",
            "tests/device",
            "examples/*kernels",
            "tests/sanitized/kernels",
            "bindings/python/tests/kernels",
        ],
        &["host"],
        &["collectives", "moe"],
        &["bindings/c", "bindings/c/cbindgen", "bindings/nccl", "bindings/python", "tests/support"],
        &["benches/harness"],
        &["."],
        &["tests/suite", "tests/layers", "tests/sanitized", "benches/runner", "examples/*"],
    ],
    modules: &[
        (
            "symfuse_kernels",
            &[
                "abi",
                "arch",
                "types",
                "math",
                "print",
                "fault",
                "checks",
                "coop",
                "memory",
                "reduce",
                "sync",
                "kernel",
                "support",
                "all_reduce",
                "__macros",
            ],
        ),
        (
            "symfuse_simulator",
            &[
                "clock",
                "libraries",
                "links",
                "report",
                "machine",
                "check",
                "memory",
                "run",
                "thread",
                "guest",
                "simulator",
                "sanitizer",
            ],
        ),
        ("symfuse_host", &["common", "nccl", "backend", "comm", "memory", "launch"]),
    ],
    core: &["symfuse_kernels", "symfuse_host", "symfuse_builder", "symfuse"],
    customers: &["collectives/*", "moe/*", "bindings/*", "examples/*", "src/bin/*"],
    boundary: Boundary {
        module: "symfuse_host::backend",
        behind: &["cpu", "gpu"],
        // These create a back end, or take cudarc's streams and slices, which only a GPU has.
        crossed_by: &[
            "host/src/lib.rs",
            "host/src/comm/*",
            "host/src/memory/tracking.rs",
            "host/src/launch/function.rs",
        ],
    },
};

#[test]
fn imports_keep_to_the_layers() {
    let breaches = SYMFUSE.breaches(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    assert!(breaches.is_empty(), "these go against the layers in {}:\n{}", file!(), breaches.join("\n"));
}
