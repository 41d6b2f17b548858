//! NCCL at its best. It reads its settings once, so each has a process: this command again, with a flag.
//!
//! Starting NCCL takes longer than timing it. So all start together and write a line when they are
//! ready, and then one at a time is told to go by a line on its input.

use std::env;
use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{self, Command, Stdio};

use anyhow::{Context, Result, ensure};
use symfuse::{Algorithm, World};

use super::measure::{Bench, Steps, Summed};
use crate::console;
use crate::norm::{Half, Shape};

const KERNEL: &str = "NCCL_SYM_KERNEL";
const BLOCKS: &str = "NCCL_SYM_CTAS";
const PACKET_KERNEL: &str = "AllReduce_AGxLL_R";
/// Beyond it the packet kernel is several times slower than the best.
const PACKET_BYTES: usize = 16 << 20;

/// The least microseconds for each shape, over all settings.
pub fn best_times(shapes: &[Shape], ranks_on_device: u32) -> Result<Vec<f64>> {
    let budget = (128 / ranks_on_device).min(64).to_string();
    let mut children = Vec::new();
    for kernel in [None, Some("AllReduce_RSxLD_AGxST"), Some(PACKET_KERNEL)] {
        for blocks in [None, Some("4"), Some(&*budget)] {
            let mut command = Command::new(env::current_exe()?);
            command.args(env::args_os().skip(1)).arg("--as-rival").stdin(Stdio::piped()).stdout(Stdio::piped());
            // NCCL logs to standard output unless told otherwise.
            command.env("NCCL_DEBUG_FILE", "/dev/stderr").env("NCCL_GRAPH_MIXING_SUPPORT", "0");
            command.env_remove(KERNEL).env_remove(BLOCKS);
            let mut child =
                command.envs(kernel.map(|name| (KERNEL, name))).envs(blocks.map(|count| (BLOCKS, count))).spawn()?;
            children.push((BufReader::new(child.stdout.take().context("no pipe")?), child));
        }
    }
    let settings = children.len();
    console::comment(format_args!("Starting NCCL with {settings} settings, which can take a minute"));
    for (output, _) in &mut children {
        ensure!(output.skip_until(b'\n')? > 0, "a process that times NCCL could not start");
    }
    let mut best = vec![f64::INFINITY; shapes.len()];
    for (setting, (output, mut child)) in (1..).zip(children) {
        console::comment(format_args!("Timing setting {setting} of {settings}"));
        writeln!(child.stdin.take().context("no pipe")?)?;
        let (times, status) = (serde_json::from_reader::<_, Vec<Option<f64>>>(output), child.wait()?);
        ensure!(status.success(), "a process that times NCCL ended with {status}");
        best.iter_mut().zip(times?).for_each(|(best, time)| *best = best.min(time.unwrap_or(f64::INFINITY)));
    }
    Ok(best)
}

/// One setting's part of [`best_times`]. It ends the process, which is quicker than ending NCCL.
pub fn serve<T: Half>(world: &World, shapes: &[Shape]) -> Result<()> {
    let mut bench = Bench::<T>::new(world, shapes, Algorithm::Lsa, true)?;
    // Compiling the kernel takes a while too.
    bench.load_norm(shapes)?;
    console::print("");
    if stdin().lines().next().is_none() {
        return Ok(());
    }
    let kernel = env::var(KERNEL).ok();
    let is_default = kernel.is_none() && env::var_os(BLOCKS).is_none();
    let times = shapes.iter().map(|&shape| {
        let is_tried = kernel.as_deref() != Some(PACKET_KERNEL) || size_of::<T>() * shape.len() <= PACKET_BYTES;
        let forms = [Summed::Apart, Summed::InPlace].into_iter().chain(is_default.then_some(Summed::Plain));
        let times = forms.filter(|_| is_tried).map(|summed| bench.time(Steps::Pair(summed), shape));
        Ok(times.collect::<Result<Vec<_>, _>>()?.into_iter().reduce(f64::min))
    });
    console::print(serde_json::to_string(&times.collect::<Result<Vec<_>>>()?)?);
    process::exit(0)
}
