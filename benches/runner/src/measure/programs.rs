//! The C API beside FlashInfer, which the programs of `benches/cpp/inference` and `benches/cpp/moe` time.

use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::Deserializer;

use crate::results::{LayerCall, RoundTrip};

pub fn inference(ranks: u32, with_rivals: bool) -> Result<Vec<LayerCall>> {
    run("inference", ranks, (!with_rivals).then_some("windows,plain"))
}

pub fn moe(ranks: u32, with_rivals: bool) -> Result<Vec<RoundTrip>> {
    run("moe", ranks, (!with_rivals).then_some("windows,plain,copy"))
}

/// Gives the lines that a program beside this one prints. `None` is all of its contenders.
fn run<T: DeserializeOwned>(program: &str, ranks: u32, contenders: Option<&str>) -> Result<Vec<T>> {
    let program = env::current_exe()?.with_file_name(program);
    let mut command = Command::new(&program);
    command.arg(ranks.to_string()).stderr(Stdio::inherit());
    if let Some(contenders) = contenders {
        command.args(["--contenders", contenders]);
    }
    let name = program.display();
    let output = command.output().with_context(|| format!("cannot run {name}, which comes with `make gpu-bundle`"))?;
    ensure!(output.status.success(), "{name} ended with {}", output.status);
    let calls: Result<_, _> = Deserializer::from_slice(&output.stdout).into_iter().collect();
    calls.with_context(|| format!("cannot read what {name} printed"))
}
