//! Opening the ranks, once it is known that the run fits the machine.

use anyhow::{Result, bail, ensure};
use indicatif::HumanBytes;
use symfuse::{Error, Options, World};

use super::args::BackendChoice;

/// The memory that a run takes for each rank. Starting NCCL takes seconds, so this is checked first.
pub struct Appetite {
    /// Those that set it.
    pub flags: &'static str,
    pub buffers: u128,
    /// Inputs and results on the host.
    pub copies: u128,
}

impl Appetite {
    fn fits(&self, bytes: u128, owner: &str, memory: u64) -> Result<()> {
        let (flags, needed) = (self.flags, HumanBytes(bytes.try_into().unwrap_or(u64::MAX)));
        ensure!(bytes <= memory.into(), "the run needs {needed} and {owner} has {}; lower {flags}", HumanBytes(memory));
        Ok(())
    }

    pub fn fits_the_host(&self, ranks: u32, with_buffers: bool) -> Result<()> {
        // SAFETY: `sysconf` only reads.
        let memory = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
        let each = self.copies + if with_buffers { self.buffers } else { 0 };
        self.fits(u128::from(ranks) * each, "the host", memory.unsigned_abs())
    }
}

pub fn open_world(
    [ranks, gpus]: [u32; 2],
    backend: BackendChoice,
    needs_nccl: bool,
    appetite: &Appetite,
    options: &Options,
) -> Result<World> {
    appetite.fits_the_host(ranks, false)?;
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
                    "-g is {gpus} and this machine has {}; use --ranks to share them",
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
    appetite.fits_the_host(ranks, true)?;
    Ok(World::cpu(ranks as usize, options)?)
}
