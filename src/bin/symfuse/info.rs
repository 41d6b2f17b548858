use std::env;
use std::fmt::Display;
use std::time::Duration;

use anyhow::Result;
use symfuse::collectives::PTX;
use symfuse::{GpuInfo, Options, World};

use crate::{console, probe};

/// A dead link shows as a wait, and nothing here has a reason to take long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

type Probe = fn(&World) -> Result<()>;

fn row(label: &str, value: impl Display) {
    console::print(format_args!("{label:<16}{value}"));
}

fn answer(label: &str, outcome: Result<impl Display, impl Display>) {
    match outcome {
        Ok(value) => row(label, value),
        Err(error) => row(label, format_args!("unavailable: {error}")),
    }
}

/// Each ability is tried, not inferred.
fn try_on(world: symfuse::Result<World>, probes: &[Probe]) -> Result<&'static str> {
    let world = world?;
    probes.iter().try_for_each(|probe| probe(&world)).map(|()| "yes")
}

pub fn run(options: Options) -> Result<()> {
    // SAFETY: the command has started no thread yet.
    unsafe { symfuse::prepare_shared_gpu(2) }?;
    let options = &if env::var_os("SYMFUSE_TIMEOUT").is_some() { options } else { options.timeout(PROBE_TIMEOUT) };
    let [pairs, switch]: [Probe; 2] = [probe::between_all_pairs, probe::through_the_switch];
    row("symfuse", env!("CARGO_PKG_VERSION"));
    row("Kernels", PTX.archs().collect::<Vec<_>>().join(", "));
    let simulated = try_on(World::cpu(2, options), &[pairs, switch]);
    answer("CPU back end", simulated.map(|yes| format!("{yes}, with an emulated multicast switch")));
    answer("NCCL", symfuse::nccl_version(options));
    answer("CUDA driver", symfuse::driver_version());

    let gpus = symfuse::gpus().unwrap_or_default();
    for (index, gpu) in gpus.iter().enumerate() {
        let GpuInfo { name, compute_capability: (major, minor), multiprocessors, memory, .. } = gpu;
        let multicast = if gpu.multicast { "multicast" } else { "no multicast" };
        let facts = format!("{name}, sm_{major}{minor}, {multiprocessors} SMs, {} GiB, {multicast}", memory >> 30);
        row(&format!("GPU {index}"), facts);
    }
    let all: Vec<_> = (0..gpus.len()).collect();
    for (label, devices, probe) in
        [("Device API", &*all, pairs), ("Multimem", &all, switch), ("Shared GPU", &[0, 0], pairs)]
    {
        if gpus.is_empty() {
            row(label, "unavailable: it needs a GPU");
        } else {
            answer(label, try_on(World::gpu(devices, options), &[probe]));
        }
    }
    Ok(())
}
