//! `symfuse info`.

use std::fmt::Display;
use std::io::{self, Write, stdout};

use symfuse::{Options, READY_MADE_PTX, Requirements, World};

fn row(label: &str, value: impl Display) -> io::Result<()> {
    writeln!(stdout(), "{label:<16}{value}")
}

fn answer(label: &str, outcome: symfuse::Result<impl Display>) -> io::Result<()> {
    match outcome {
        Ok(value) => row(label, value),
        Err(error) => row(label, format_args!("unavailable: {error}")),
    }
}

/// Each ability is tried, not inferred.
fn try_on(devices: &[usize], options: &Options, multimem: bool) -> symfuse::Result<&'static str> {
    let world = World::gpu(devices, options)?;
    world
        .each(|comm| Ok((comm.alloc::<u8>(1)?, comm.device_communicator(Requirements::new(1).multimem(multimem))?)))?;
    Ok("yes")
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    // SAFETY: the command has started no thread yet.
    unsafe { symfuse::prepare_shared_gpu(2) }?;
    row("symfuse", env!("CARGO_PKG_VERSION"))?;
    row("Kernels", READY_MADE_PTX.archs().collect::<Vec<_>>().join(", "))?;
    answer("CPU back end", World::cpu(1, options).map(|_| "yes, with an emulated multicast switch"))?;
    answer("NCCL", symfuse::nccl_version(options))?;
    answer("CUDA driver", symfuse::driver_version())?;

    let gpus = symfuse::gpus().unwrap_or_default();
    for (index, gpu) in gpus.iter().enumerate() {
        let (major, minor) = gpu.compute_capability;
        let (name, multiprocessors, gib) = (&gpu.name, gpu.multiprocessors, gpu.memory >> 30);
        let multicast = if gpu.multicast { "multicast" } else { "no multicast" };
        row(
            &format!("GPU {index}"),
            format_args!("{name}, sm_{major}{minor}, {multiprocessors} SMs, {gib} GiB, {multicast}"),
        )?;
    }
    let all: Vec<_> = (0..gpus.len()).collect();
    for (label, devices, multimem) in
        [("Device API", &*all, false), ("Multimem", &all, true), ("Shared GPU", &[0, 0], false)]
    {
        if gpus.is_empty() {
            row(label, "unavailable: it needs a GPU")?;
        } else {
            answer(label, try_on(devices, options, multimem))?;
        }
    }
    Ok(())
}
