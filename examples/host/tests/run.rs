//! Runs the examples on the CPU back end. Each checks its own result.

use std::process::Command;

#[test]
fn the_examples_run() {
    for (program, words) in [
        (env!("CARGO_BIN_EXE_all_reduce"), "sum 28"),
        (env!("CARGO_BIN_EXE_all_but_me"), "rank 7 has 01111111"),
        (env!("CARGO_BIN_EXE_mlp"), "matches the whole layer"),
        (env!("CARGO_BIN_EXE_overlap"), "every tile has its sum"),
        (env!("CARGO_BIN_EXE_queue"), "rank 7 has its"),
    ] {
        let output = Command::new(program).output().unwrap();
        assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains(words), "{output:?}");
    }
}
