//! The flags that benchmarks share, and opening the ranks once it is known that the run fits the machine.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::ArgAction::Set;
use clap::value_parser;
use serde_json::{Value, json};
use symfuse::{Algorithm, Backend, Communicator, Error, Launcher, Options, World};
use symfuse_harness::size_label;

use super::values::{ALGORITHMS, Named, is_window, one_of};
use crate::console::comment;

/// Where the ranks run.
#[derive(clap::Args)]
pub struct Placement {
    /// How many GPUs to use
    #[arg(short = 'g', long = "ngpus", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=128))]
    pub gpus: u32,

    /// How many ranks, dealt out to the GPUs in turn [default: one per GPU]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=128))]
    ranks: Option<u32>,

    /// Where to run; auto takes the CPU only if there is no GPU
    #[arg(long, default_value = "auto", value_parser = ["auto", "gpu", "cpu"])]
    backend: String,

    /// With --backend cpu, also look for races
    #[arg(long)]
    check_races: bool,

    /// Give up after waiting this long for a rank; 0 for never [default: the library's, which $SYMFUSE_TIMEOUT sets]
    #[arg(short = 'T', long, value_name = "SECONDS")]
    timeout: Option<u32>,
}

#[derive(clap::Args)]
pub struct Common {
    #[command(flatten)]
    pub placement: Placement,

    /// The algorithm; lsa picks by size and kind of buffer
    #[arg(long, default_value = "lsa", value_parser = one_of(ALGORITHMS))]
    pub algo: Named<Algorithm>,

    /// Also time NCCL: its own call on the same buffers, or for the norm its best all-reduce and then the norm kernel
    #[arg(long, value_parser = ["nccl"])]
    pub vs: Option<String>,

    #[command(flatten)]
    pub json: Json,
}

#[derive(clap::Args)]
pub struct Json {
    /// Also write the results as JSON; if the file has contents, a number is added to the name
    #[arg(short = 'J', long = "output_file", value_name = "FILE")]
    pub file: Option<PathBuf>,
}

/// The kind of the buffers.
#[derive(clap::Args)]
pub struct Registration {
    /// 0 for plain buffers, or 2 for windows
    #[arg(short = 'R', long = "local_register", value_name = "0|2", default_value = "2", value_parser = is_window, action = Set)]
    windows: bool,

    /// The same as -R 0
    #[arg(long, overrides_with = "windows")]
    staged: bool,
}

impl Registration {
    pub fn is_staged(&self) -> bool {
        self.staged || !self.windows
    }
}

/// The memory that a run takes for each rank. Starting NCCL takes seconds, so this is checked first.
pub struct Footprint {
    /// Those that set it.
    pub flags: &'static str,
    pub buffers: u128,
    /// Inputs and results on the host.
    pub copies: u128,
    /// All ranks' inputs, which a process holds once for the check, however few of the ranks are its own.
    pub per_process: u128,
}

impl Footprint {
    fn fits(&self, bytes: u128, owner: &str, memory: u64) -> Result<()> {
        let [needed, had] = [bytes as f64, memory as f64].map(|bytes| size_label(bytes, Some(2)));
        ensure!(bytes <= memory.into(), "the run needs {needed} and {owner} has {had}; lower {}", self.flags);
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

impl Common {
    pub fn ranks(&self) -> u32 {
        self.placement.ranks()
    }

    pub fn open(&self, launcher: Option<Launcher>, footprint: Footprint, options: Options) -> Result<World> {
        let flags = match launcher {
            None => footprint.flags,
            Some(_) if footprint.per_process > 0 => "-e or -u, or leave out the check with -c 0",
            Some(_) => "-e or -u",
        };
        self.placement.open(launcher, Footprint { flags, ..footprint }, options, self.vs.is_some())
    }
}

impl Placement {
    pub fn ranks(&self) -> u32 {
        self.ranks.unwrap_or(self.gpus)
    }

    /// Takes the ranks from a launcher that has started `size` processes.
    pub fn adopt_launcher(&mut self, size: u32) -> Result<()> {
        ensure!(
            self.ranks.replace(size).is_none() && self.gpus == 1 && self.backend != "cpu",
            "each of the launcher's {size} processes is one rank on one GPU; leave out --ranks, -g, -t and --backend"
        );
        Ok(())
    }

    pub fn open(
        &self,
        launcher: Option<Launcher>,
        footprint: Footprint,
        options: Options,
        vs_nccl: bool,
    ) -> Result<World> {
        let (ranks, gpus, options) = (self.ranks(), self.gpus, &with_timeout(options, self.timeout));
        ensure!(ranks >= gpus, "--ranks {ranks} leaves some of the {gpus} GPUs of -g idle; lower -g");
        ensure!(!self.check_races || self.backend == "cpu", "only the simulator looks for races; add --backend cpu");
        if let Some(launcher) = launcher {
            return join(launcher, footprint, options);
        }
        footprint.fits_the_host([ranks, 1], false)?;
        let on_cpu = |why: &str| {
            ensure!(!vs_nccl, "--vs nccl needs a GPU ({why}); leave it out to run on the CPU back end");
            footprint.fits_the_host([ranks, 1], true)?;
            Ok(World::cpu(ranks as usize, &options.clone().check_races(self.check_races))?)
        };
        if self.backend == "cpu" {
            return on_cpu("--backend is cpu");
        }
        let sharing = ranks.div_ceil(gpus);
        if sharing > 1 {
            // SAFETY: the command has started no thread yet.
            unsafe { symfuse::prepare_shared_gpu(sharing) }?;
        }
        let found = match symfuse::gpus() {
            Err(error @ Error::NoGpu(_)) if self.backend == "auto" => return on_cpu(&error.to_string()),
            found => found?,
        };
        let (wanted, had) = (gpus as usize, found.len());
        ensure!(wanted <= had, "-g asks for {gpus} GPUs and this machine has {had}; use --ranks to share them");
        for gpu in &found[..wanted] {
            footprint.fits(u128::from(sharing) * footprint.buffers, "the GPU", gpu.memory)?;
        }
        let devices: Vec<_> = (0..ranks).map(|rank| (rank % gpus) as usize).collect();
        World::gpu(&devices, options).map_err(|error| match error {
            Error::InvalidArgument(why) => anyhow!("--ranks {ranks} with -g {gpus}: {why}"),
            error => error.into(),
        })
    }
}

fn with_timeout(options: Options, seconds: Option<u32>) -> Options {
    let timeout = seconds.map(|seconds| if seconds == 0 { Duration::MAX } else { Duration::from_secs(seconds.into()) });
    timeout.into_iter().fold(options, Options::timeout)
}

fn join(launcher: Launcher, footprint: Footprint, options: &Options) -> Result<World> {
    footprint.fits_the_host([launcher.local_size.unwrap_or(launcher.local_rank.saturating_add(1)); 2], false)?;
    // If there is no GPU for this process, joining says so.
    if let Ok(device) = launcher.device() {
        footprint.fits(footprint.buffers, "the GPU", symfuse::gpus()?[device].memory)?;
    }
    Ok(Communicator::from_launcher(options)?.into())
}

/// How many ranks share the first one's GPU. `None` on the CPU back end.
pub fn sharing(world: &World) -> Option<u32> {
    let Backend::Gpu { ranks_on_device, .. } = world.ranks()[0].properties().backend else { return None };
    Some(ranks_on_device)
}

/// Prints where the ranks are, and gives the same as JSON.
pub fn describe(world: &World) -> Result<Value> {
    let Backend::Gpu { nccl, ranks_on_device, .. } = world.ranks()[0].properties().backend else {
        comment("Using the CPU back end: the times are a simulation's, and say nothing of a GPU's");
        let simulated = |rank| json!({ "rank": rank, "device_info": "CPU simulation" });
        return Ok((0..world.ranks().len()).map(simulated).collect());
    };
    comment(format_args!("Using devices, with NCCL {nccl}"));
    let (gpus, mut devices) = (symfuse::gpus()?, Vec::new());
    for comm in world.ranks() {
        let Backend::Gpu { device, .. } = comm.properties().backend else { continue };
        comment(format_args!(" Rank {:2} on device {device:2} {}", comm.rank(), gpus[device].name));
        devices.push(json!({ "rank": comm.rank(), "device": device, "device_info": gpus[device].name }));
    }
    if ranks_on_device > 1 {
        comment("Ranks share a GPU, so their traffic crosses its memory and no link");
    }
    Ok(devices.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_given_timeout_replaces_the_librarys_and_zero_is_none() {
        let (with, own) = (|timeout| Options::new().timeout(timeout), Duration::from_secs(77));
        for (seconds, expected) in [(None, own), (Some(0), Duration::MAX), (Some(5), Duration::from_secs(5))] {
            assert_eq!(format!("{:?}", with_timeout(with(own), seconds)), format!("{:?}", with(expected)));
        }
    }
}
