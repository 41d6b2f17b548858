//! What one process measures.

use std::process::{self, Command, Stdio};
use std::time::Duration;
use std::{env, fmt, iter, thread};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use symfuse::{Options, World};

use crate::results::Results;
use crate::{all_reduce, blocks};

/// NCCL's kernels have no deadline, so the job has one.
const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub enum Job {
    Blocks,
    AllReduce { ranks: u32, setting: Setting },
}

/// One way to tune `ncclAllReduce` on windows.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    kernel: Option<String>,
    blocks: Option<u32>,
}

const ONE_SHOT: &str = "AllReduce_AGxLL_R";

impl Setting {
    /// The one-shot kernel is several times slower than the best by 16 MiB, and would take minutes beyond.
    pub fn largest(&self) -> usize {
        if self.kernel.as_deref() == Some(ONE_SHOT) { 16 << 20 } else { all_reduce::LARGEST }
    }

    fn variables(&self) -> [(&'static str, Option<String>); 2] {
        [("NCCL_SYM_KERNEL", self.kernel.clone()), ("NCCL_SYM_CTAS", self.blocks.map(|blocks| blocks.to_string()))]
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("windows")?;
        self.variables()
            .into_iter()
            .try_for_each(|(name, value)| value.map_or(Ok(()), |value| write!(f, " {name}={value}")))
    }
}

impl Job {
    pub fn all() -> impl Iterator<Item = Self> {
        let all_reduces = all_reduce::RANKS.into_iter().flat_map(|ranks| {
            [None, Some("AllReduce_RSxLD_AGxST"), Some(ONE_SHOT)].into_iter().flat_map(move |kernel| {
                [None, Some(4), Some(all_reduce::block_budget(ranks))].map(|blocks| Self::AllReduce {
                    ranks,
                    setting: Setting { kernel: kernel.map(str::to_owned), blocks },
                })
            })
        });
        iter::once(Self::Blocks).chain(all_reduces)
    }

    pub fn run_in_child(&self) -> Result<Results> {
        let mut child = Command::new(env::current_exe()?);
        child.arg("--job").arg(serde_json::to_string(self)?).stderr(Stdio::inherit());
        // NCCL logs to standard output unless told otherwise.
        child.env("NCCL_DEBUG_FILE", "/dev/stderr").env("NCCL_GRAPH_MIXING_SUPPORT", "0").env_remove("NCCL_MAX_CTAS");
        if let Self::AllReduce { setting, .. } = self {
            for (name, value) in setting.variables() {
                child.env_remove(name).envs(value.map(|value| (name, value)));
            }
        }
        let output = child.output()?;
        ensure!(output.status.success(), "the job `{self}` ended with {}", output.status);
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    pub fn run_here(&self) -> Result<Results> {
        let ranks = if let Self::AllReduce { ranks, .. } = self { *ranks } else { blocks::RANKS };
        // SAFETY: no other thread has started.
        unsafe { symfuse::prepare_shared_gpu(ranks) }?;
        thread::spawn(|| {
            thread::sleep(DEADLINE);
            eprintln!("Error: the job did not end within {DEADLINE:?}; check that nothing else uses the GPU");
            process::exit(1);
        });
        let options = Options::new().timeout(DEADLINE / 4);
        let world = World::gpu(&vec![0; ranks as usize], &options)?;
        let mut results = Results {
            card: symfuse::gpus()?[0].name.clone(),
            nccl: symfuse::nccl_version(&options)?.to_string(),
            ..Results::default()
        };
        match self {
            Self::Blocks => blocks::measure(&world, &mut results)?,
            Self::AllReduce { setting, .. } => all_reduce::measure(&world, setting, &mut results)?,
        }
        // Ending the process is quicker than ending NCCL.
        std::mem::forget(world);
        Ok(results)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blocks => f.write_str("building blocks"),
            Self::AllReduce { ranks, setting } => write!(f, "all-reduce, {ranks} ranks, {setting}"),
        }
    }
}
