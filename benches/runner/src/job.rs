//! What one process measures.
//!
//! Starting NCCL takes longer than most jobs. So several start together, each writes a line when it
//! is ready, and then one at a time is told to go by a line on its input.

use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{self, Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{env, fmt, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use symfuse::{Options, World};

use crate::results::Results;
use crate::setting::{Setting, VARIABLES};
use crate::{blocks, collectives, first_call};

/// NCCL's kernels have no deadline, so the job has one.
const DEADLINE: Duration = Duration::from_secs(180);

#[derive(Serialize, Deserialize)]
pub enum Job {
    Blocks,
    Linked,
    FirstCall,
    Collectives { ranks: u32, setting: Setting },
}

/// A job's process. It ends by itself if this is dropped before it has been told to go.
pub struct Started<'a> {
    pub job: &'a Job,
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Job {
    pub fn all() -> impl Iterator<Item = Self> {
        let of = |ranks| Setting::all(ranks).into_iter().map(move |setting| Self::Collectives { ranks, setting });
        [Self::Blocks, Self::Linked, Self::FirstCall].into_iter().chain(collectives::RANKS.into_iter().flat_map(of))
    }

    pub fn start(&self) -> Result<Started<'_>> {
        let mut child = Command::new(env::current_exe()?);
        child.arg("--job").arg(serde_json::to_string(self)?).stdin(Stdio::piped()).stdout(Stdio::piped());
        // NCCL logs to standard output unless told otherwise.
        child.env("NCCL_DEBUG_FILE", "/dev/stderr").env("NCCL_GRAPH_MIXING_SUPPORT", "0").env_remove("NCCL_MAX_CTAS");
        VARIABLES.into_iter().for_each(|name| _ = child.env_remove(name));
        match self {
            Self::Blocks | Self::Linked => &mut child,
            Self::FirstCall => child.env("CUDA_CACHE_DISABLE", "1"),
            Self::Collectives { setting, .. } => child.envs(setting.variables.clone()),
        };
        let mut child = child.spawn()?;
        Ok(Started { job: self, output: BufReader::new(child.stdout.take().context("no pipe")?), child })
    }

    pub fn run_here(&self) -> Result<Results> {
        let ranks = match self {
            Self::Blocks | Self::Linked => blocks::RANKS,
            Self::FirstCall => first_call::RANKS,
            Self::Collectives { ranks, .. } => *ranks,
        };
        // SAFETY: no other thread has started.
        unsafe { symfuse::prepare_shared_gpu(ranks) }?;
        thread::spawn(|| {
            thread::sleep(DEADLINE);
            eprintln!("Error: the job did not end within {DEADLINE:?}; check that nothing else uses the GPU");
            process::exit(1);
        });
        let options = Options::new().timeout(DEADLINE / 6);
        // Ending the process is quicker than ending NCCL.
        let world = &*Box::leak(Box::new(World::gpu(&vec![0; ranks as usize], &options)?));
        let mut results = Results {
            card: symfuse::gpus()?[0].name.clone(),
            nccl: symfuse::nccl_version(&options)?.to_string(),
            ..Results::default()
        };
        println!();
        ensure!(stdin().lines().next().is_some(), "the job `{self}` was called off");
        match self {
            Self::Blocks => blocks::measure(world, &blocks::LAYOUTS, &mut results)?,
            Self::Linked => blocks::measure(world, &blocks::LINKED_LAYOUTS, &mut results)?,
            Self::FirstCall => results.first_call_seconds = Some(first_call::seconds(world)?),
            Self::Collectives { setting, .. } => collectives::measure(world, setting, &mut results)?,
        }
        Ok(results)
    }
}

impl Started<'_> {
    pub fn await_ready(&mut self) -> Result<()> {
        ensure!(self.output.skip_until(b'\n')? > 0, "the job `{}` could not start", self.job);
        Ok(())
    }

    pub fn run(mut self) -> Result<Results> {
        writeln!(self.child.stdin.take().context("no pipe")?)?;
        let (results, status) = (serde_json::from_reader(self.output), self.child.wait()?);
        ensure!(status.success(), "the job `{}` ended with {status}", self.job);
        Ok(results?)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blocks => f.write_str("building blocks"),
            Self::Linked => f.write_str("linked calls"),
            Self::FirstCall => f.write_str("first call"),
            Self::Collectives { ranks, setting } => write!(f, "{ranks} ranks, {setting}"),
        }
    }
}
