//! The settings of a communicator.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::require;
use crate::{Error, Result};

/// PyTorch's, which leaves a rank time to compile or to load a model.
pub(crate) const GPU_TIMEOUT: Duration = Duration::from_secs(600);
pub(crate) const CPU_TIMEOUT: Duration = Duration::from_secs(120);

/// The settings of a communicator.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    timeout: Option<Duration>,
    pub(crate) nccl_library: Option<PathBuf>,
    ranks_per_node: Option<u32>,
    pub(crate) is_fatal: bool,
    /// Set for a rank in place of NCCL.
    pub(crate) abort_switch: Option<Arc<AtomicBool>>,
    pub(crate) shares_abort_flag: bool,
    pub(crate) checks_races: bool,
    seed: Option<u64>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            timeout: None,
            nccl_library: None,
            ranks_per_node: None,
            is_fatal: false,
            abort_switch: None,
            shares_abort_flag: false,
            checks_races: true,
            seed: None,
        }
    }

    /// How long a kernel or a set-up call waits for another rank. [`Duration::MAX`] is no deadline.
    ///
    /// By default it is what `SYMFUSE_TIMEOUT` says, such as `900`, `15min` or `none`. Without that it
    /// is ten minutes on GPUs, and two on the CPU back end.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The NCCL library to load. By default it is the file that `SYMFUSE_NCCL` names, or else
    /// `libnccl.so.2` on the usual search path.
    pub fn nccl_library(self, path: impl Into<PathBuf>) -> Self {
        Self { nccl_library: Some(path.into()), ..self }
    }

    /// Treats each run of this many ranks as a node, whose memory the others cannot reach. It tests
    /// code for several nodes on one, or on the CPU back end. By default nodes are NCCL's LSA teams.
    pub fn ranks_per_node(self, ranks: u32) -> Self {
        Self { ranks_per_node: Some(ranks), ..self }
    }

    /// Whether a [checked call](crate::Executor) that fails on a GPU also writes its cause to standard error
    /// and ends the CUDA context. That suits a program that only synchronises, and never asks symfuse.
    pub fn fatal_failures(self, is_fatal: bool) -> Self {
        Self { is_fatal, ..self }
    }

    /// For a library that [wraps](crate::Communicator::wrap) a communicator to make a program's calls in NCCL's place.
    ///
    /// - The rank takes the communicator over, and ends it. [`add_window`](crate::Communicator::add_window) takes the
    ///   windows of any that has the same ranks, such as the one that it was split from.
    /// - A raw buffer may be any memory that the GPU can reach, and a wrong address ends the CUDA context.
    /// - A call between `ncclGroupStart` and `ncclGroupEnd` is enqueued at once, rather than refused.
    /// - Set-up and teardown wait for the rank's own calls, and not for the whole GPU.
    /// - Setting `abort_switch` [aborts](crate::Communicator::abort) the rank, even one that is still being set up.
    ///
    /// # Safety
    ///
    /// The rank makes only checked calls, on raw buffers and streams.
    pub unsafe fn in_place_of_nccl(self, abort_switch: Arc<AtomicBool>) -> Self {
        Self { abort_switch: Some(abort_switch), ..self }
    }

    /// Says that a communicator [in place of NCCL](Self::in_place_of_nccl) was split under `splitShare`. Aborting it
    /// would cut short the kernels of all that share with it, so the rank only ever destroys it.
    pub fn shares_abort_flag(self, shares_abort_flag: bool) -> Self {
        Self { shares_abort_flag, ..self }
    }

    /// Reads the environment's variables, as creating a rank on a GPU does.
    ///
    /// # Errors
    ///
    /// If one that applies cannot be read.
    pub fn check(&self) -> Result<()> {
        self.timeout_or(GPU_TIMEOUT).map(drop)
    }

    pub(crate) fn is_in_place_of_nccl(&self) -> bool {
        self.abort_switch.is_some()
    }

    /// Whether the CPU back end looks for races, as it does by default. Without that it is quicker and takes less
    /// memory, and still reports accesses out of bounds and deadlocks.
    pub fn check_races(self, checks_races: bool) -> Self {
        Self { checks_races, ..self }
    }

    /// What the CPU back end shuffles its blocks and threads from. By default it is what `SYMFUSE_SEED` says, or
    /// else random. A [report](crate::Report) prints it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    pub(crate) fn seed_or_any(&self) -> Result<u64> {
        let from_environment = || match env::var_os("SYMFUSE_SEED").unwrap_or_default().to_string_lossy().trim() {
            "" => Ok(fastrand::u32(..).into()),
            text => text.parse().map_err(|_| {
                Error::InvalidArgument(format!("SYMFUSE_SEED is `{text}`; give the whole number that a report printed"))
            }),
        };
        self.seed.map_or_else(from_environment, Ok)
    }

    pub(crate) fn timeout_or(&self, default: Duration) -> Result<Duration> {
        let from_environment = || parse_timeout(&env::var_os("SYMFUSE_TIMEOUT").unwrap_or_default().to_string_lossy());
        self.timeout.map_or_else(|| Ok(from_environment()?.unwrap_or(default)), Ok)
    }

    /// The size of a node, where runs of `reach` ranks can reach each other's memory.
    pub(crate) fn node_size(&self, reach: u32) -> Result<u32> {
        let ranks = self.ranks_per_node.unwrap_or(reach);
        require!(
            reach.is_multiple_of(ranks),
            "`ranks_per_node` is {ranks}; it must divide the {reach} ranks that can reach each other's memory"
        );
        Ok(ranks)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

/// `None` if it is blank.
fn parse_timeout(text: &str) -> Result<Option<Duration>> {
    let timeout = match text.trim().to_lowercase().as_str() {
        "" => return Ok(None),
        "none" | "inf" => Some(Duration::MAX),
        text => match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(text).ok(),
        },
    };
    let timeout = timeout.ok_or_else(|| {
        Error::InvalidArgument(format!(
            "SYMFUSE_TIMEOUT is `{text}`; give seconds, a time such as `15min`, or `none` for no deadline"
        ))
    })?;
    Ok(Some(if timeout.is_zero() { Duration::MAX } else { timeout }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_as_people_type_it() {
        for (text, millis) in
            [("900", 900_000), (" 0.5\r", 500), ("15min", 900_000), ("15M", 900_000), ("1h 2s", 3_602_000)]
        {
            assert_eq!(parse_timeout(text).unwrap(), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["0", "0s", "None", "inf"] {
            assert_eq!(parse_timeout(text).unwrap(), Some(Duration::MAX), "{text}");
        }
        assert_eq!(parse_timeout("").unwrap(), None);
        for text in ["-1", "1,5", "soon", "nan"] {
            assert!(parse_timeout(text).unwrap_err().to_string().contains(&format!("SYMFUSE_TIMEOUT is `{text}`")));
        }
    }
}
