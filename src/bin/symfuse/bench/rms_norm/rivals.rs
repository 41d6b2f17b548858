//! NCCL at its best, with a process for each setting.

use anyhow::{Context, Result};
use symfuse_harness::{Setting, child};
use symfuse_support::norm::{Half, Shape};
use symfuse_support::operation::Kind;

use super::measure::{Bench, Steps};
use crate::console::comment;

fn settings(ranks_on_device: u32) -> impl Iterator<Item = Setting> {
    Setting::all(ranks_on_device).into_iter().filter(|setting| setting.ops.contains(&Kind::AllReduce))
}

/// The least microseconds for each shape, over all settings.
pub fn best_times(shapes: &[Shape], ranks_on_device: u32) -> Result<Vec<f64>> {
    let (count, jobs) = (settings(ranks_on_device).count(), settings(ranks_on_device).enumerate());
    comment("nccl is ncclAllReduce at its best setting and then that kernel");
    comment(format_args!("Starting NCCL with {count} settings, which can take a minute"));
    let children =
        child::start(jobs.map(|(job, setting)| Ok((format!("NCCL on {setting}"), child::command(job, &setting)?))))?;
    let mut best = vec![f64::INFINITY; shapes.len()];
    for (number, child) in (1..).zip(children) {
        comment(format_args!("Timing setting {number} of {count}"));
        let times: Vec<Vec<f64>> = serde_json::from_str(&child.run()?)?;
        best.iter_mut().zip(times).for_each(|(best, times)| *best = times.into_iter().fold(*best, f64::min));
    }
    Ok(best)
}

/// One setting's part of [`best_times`].
pub fn serve<T: Half>(mut bench: Bench<'_, T>, shapes: &[Shape], ranks_on_device: u32, job: usize) -> Result<()> {
    let setting = settings(ranks_on_device).nth(job).context("--job: there is no such setting")?;
    let forms = &[Steps::Apart, Steps::InPlace, Steps::Plain][..if setting.is_default() { 3 } else { 2 }];
    // Compiling the kernel takes a while too.
    bench.load_norm(shapes)?;
    let times = |&shape: &Shape| {
        forms.iter().filter(|_| setting.suits(2 * shape.len())).map(|&steps| bench.time(steps, shape)).collect()
    };
    child::serve(|| Ok(serde_json::to_string(&shapes.iter().map(times).collect::<symfuse::Result<Vec<Vec<_>>>>()?)?))
}
