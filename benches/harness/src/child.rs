//! NCCL reads its settings once, so each job is a process: this program again, with `--job NUMBER`.
//!
//! Starting NCCL takes longer than most jobs. So several start together, each writes a line when it
//! is ready, and then one at a time is told to go by a line on its input.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::setting::{Setting, VARIABLES};

/// It ends by itself if this is dropped before it has been told to go.
pub struct Child {
    pub name: String,
    process: process::Child,
    output: BufReader<ChildStdout>,
}

pub fn command(job: usize, setting: &Setting) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).arg(format!("--job={job}")).stdin(Stdio::piped()).stdout(Stdio::piped());
    VARIABLES.into_iter().fold(&mut command, Command::env_remove).envs(setting.variables.clone());
    // NCCL logs to standard output unless told otherwise.
    command.env("NCCL_DEBUG_FILE", "/dev/stderr").env("NCCL_GRAPH_MIXING_SUPPORT", "0");
    Ok(command)
}

/// Starts the named commands, and waits until all are ready.
pub fn start(jobs: impl Iterator<Item = Result<(String, Command)>>) -> Result<Vec<Child>> {
    let mut children = Vec::new();
    for job in jobs {
        let (name, mut command) = job?;
        let mut process = command.spawn()?;
        children.push(Child { name, output: BufReader::new(process.stdout.take().context("no pipe")?), process });
    }
    for Child { name, output, .. } in &mut children {
        ensure!(output.skip_until(b'\n')? > 0, "the job `{name}` could not start");
    }
    Ok(children)
}

impl Child {
    /// What its [`serve`] gives.
    pub fn run(mut self) -> Result<String> {
        writeln!(self.process.stdin.take().context("no pipe")?)?;
        let (results, status) = (io::read_to_string(self.output), self.process.wait()?);
        ensure!(status.success(), "the job `{}` ended with {status}", self.name);
        Ok(results?)
    }
}

/// The child's side. It ends the process, which is quicker than ending NCCL.
pub fn serve(work: impl FnOnce() -> Result<String>) -> Result<()> {
    writeln!(io::stdout())?;
    if io::stdin().lines().next().is_some() {
        writeln!(io::stdout(), "{}", work()?)?;
    }
    process::exit(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_waits_for_its_turn_and_one_that_fails_is_named() {
        let job = |script: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
            Ok((script.to_owned(), shell))
        };
        let children = start(["echo; read go && echo 7", "echo; read go; exit 3"].into_iter().map(job)).unwrap();
        let outcomes: Vec<_> =
            children.into_iter().map(|child| child.run().unwrap_or_else(|e| e.to_string())).collect();
        assert_eq!(outcomes, ["7\n", "the job `echo; read go; exit 3` ended with exit status: 3"]);
        assert_eq!(start([job("true")].into_iter()).err().unwrap().to_string(), "the job `true` could not start");
    }
}
