//! The `symfuse` command, as a user runs it. Any GPU is hidden from it.

mod flags;
mod info;
mod launchers;
mod moe;
mod outputs;
mod running;
mod sweeps;
mod tuning;

use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use serde_json::Value;

fn command(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_symfuse"));
    // The tests themselves may run under a launcher.
    command.env_clear().envs(env::var_os("TZ").map(|zone| ("TZ", zone)));
    command.env("CUDA_VISIBLE_DEVICES", "").env("A_SECRET", "hunter2");
    command.args(arguments.split_whitespace()).current_dir(folder);
    command
}

fn symfuse(folder: &Path, arguments: &str) -> Output {
    command(folder, arguments).output().unwrap()
}

#[track_caller]
fn json_in(folder: &Path, file: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(folder.join(file)).unwrap()).unwrap()
}

#[track_caller]
fn stdout_in(folder: &Path, arguments: &str) -> String {
    let output = symfuse(folder, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn bench(flags: &str) -> String {
    stdout_in(Path::new("."), &format!("bench all-reduce --block-threads 32 -n 2 {flags}"))
}

fn rows(table: &str) -> Vec<Vec<&str>> {
    table.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_whitespace().collect()).collect()
}

fn column(table: &str, index: usize) -> Vec<&str> {
    rows(table).into_iter().map(|row| row[index]).collect()
}
