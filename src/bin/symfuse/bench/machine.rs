//! Opening the ranks, once it is known that the run fits the machine.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use indicatif::HumanBytes;
use symfuse::{Communicator, Error, Launcher, Options, World};

use super::values::BackendChoice;

#[derive(Clone, clap::Args)]
pub struct Deadline {
    /// Give up after waiting this long for a rank; 0 for never [default: the library's, which $SYMFUSE_TIMEOUT sets]
    #[arg(short = 'T', long, value_name = "SECONDS")]
    timeout: Option<u32>,
}

impl Deadline {
    pub fn apply(&self, options: Options) -> Options {
        match self.timeout {
            None => options,
            Some(0) => options.timeout(Duration::MAX),
            Some(seconds) => options.timeout(Duration::from_secs(seconds.into())),
        }
    }
}

/// The memory that a run takes for each rank. Starting NCCL takes seconds, so this is checked first.
pub struct Appetite {
    /// Those that set it.
    pub flags: &'static str,
    pub buffers: u128,
    /// Inputs and results on the host.
    pub copies: u128,
    /// All ranks' inputs, which a process holds once for the check, however few of the ranks are its own.
    pub per_process: u128,
}

impl Appetite {
    fn fits(&self, bytes: u128, owner: &str, memory: u64) -> Result<()> {
        let (flags, needed) = (self.flags, HumanBytes(bytes.try_into().unwrap_or(u64::MAX)));
        ensure!(bytes <= memory.into(), "the run needs {needed} and {owner} has {}; lower {flags}", HumanBytes(memory));
        Ok(())
    }

    /// The host has `ranks` of the ranks, in `processes`.
    fn fits_the_host(&self, [ranks, processes]: [u32; 2], with_buffers: bool) -> Result<()> {
        // SAFETY: `sysconf` only reads.
        let memory = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
        let each = self.copies + if with_buffers { self.buffers } else { 0 };
        let bytes = u128::from(ranks) * each + u128::from(processes) * self.per_process;
        self.fits(bytes, "the host", memory.unsigned_abs())
    }
}

pub fn join_launcher(launcher: Launcher, appetite: Appetite, options: &Options) -> Result<World> {
    let flags = if appetite.per_process > 0 { "-e or -u, or leave out the check with -c 0" } else { "-e or -u" };
    let appetite = Appetite { flags, ..appetite };
    let neighbours = launcher.local_size.unwrap_or(launcher.local_rank.saturating_add(1));
    appetite.fits_the_host([neighbours; 2], false)?;
    // If there is no GPU for this process, joining says so.
    if let Ok(device) = launcher.device() {
        appetite.fits(appetite.buffers, "the GPU", symfuse::gpus()?[device].memory)?;
    }
    Ok(Communicator::from_launcher(options)?.into())
}

pub fn open_world(
    [ranks, gpus]: [u32; 2],
    backend: BackendChoice,
    needs_nccl: bool,
    appetite: &Appetite,
    options: &Options,
) -> Result<World> {
    appetite.fits_the_host([ranks, 1], false)?;
    let why_cpu = if backend == BackendChoice::Cpu {
        "--backend is cpu".to_owned()
    } else {
        let sharing = ranks.div_ceil(gpus);
        if sharing > 1 {
            // SAFETY: the command has started no thread yet.
            unsafe { symfuse::prepare_shared_gpu(sharing) }?;
        }
        match symfuse::gpus() {
            Err(error @ Error::NoGpu(_)) if backend == BackendChoice::Auto => error.to_string(),
            found => {
                let (found, wanted) = (found?, gpus as usize);
                ensure!(
                    wanted <= found.len(),
                    "-g asks for {gpus} GPUs and this machine has {}; use --ranks to share them",
                    found.len()
                );
                for gpu in &found[..wanted] {
                    appetite.fits(u128::from(sharing) * appetite.buffers, "the GPU", gpu.memory)?;
                }
                let devices: Vec<_> = (0..ranks).map(|rank| (rank % gpus) as usize).collect();
                return World::gpu(&devices, options).map_err(|error| match error {
                    Error::InvalidArgument(why) => anyhow::anyhow!("--ranks {ranks} with -g {gpus}: {why}"),
                    error => error.into(),
                });
            }
        }
    };
    if needs_nccl {
        bail!("--vs nccl needs a GPU ({why_cpu}); leave it out to run on the CPU back end");
    }
    appetite.fits_the_host([ranks, 1], true)?;
    Ok(World::cpu(ranks as usize, options)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_given_timeout_replaces_the_librarys_and_zero_is_none() {
        let with = |timeout| Options::new().timeout(timeout);
        let own = Duration::from_secs(77);
        for (timeout, expected) in [(None, own), (Some(0), Duration::MAX), (Some(5), Duration::from_secs(5))] {
            assert_eq!(format!("{:?}", Deadline { timeout }.apply(with(own))), format!("{:?}", with(expected)));
        }
    }
}
