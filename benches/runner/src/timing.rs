//! The one way in which every contender is timed.

use std::time::Instant;

use symfuse::cudarc::driver::sys::CUevent_flags;
use symfuse::{Communicator, Error, Result};

use crate::results::Micros;

const SAMPLES: usize = 9;

/// One rank's microseconds per call, in each sample.
pub type Samples = Vec<f64>;

/// Replays a graph of `calls` calls, once untimed and then between events. All ranks come here together.
///
/// # Safety
///
/// What `call` launches may be replayed until this returns.
pub unsafe fn in_graph(comm: &Communicator, calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<Samples> {
    let stream = comm.stream().ok_or_else(|| Error::Unsupported("the benchmarks need a GPU".to_owned()))?;
    let mut graph = comm.capture(|| (0..calls).try_for_each(|_| call()))?;
    let events = (0..=SAMPLES).map(|_| stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT)));
    let events = events.collect::<Result<Vec<_>, _>>()?;
    comm.host_barrier()?;
    for event in &events {
        // SAFETY: the same contract.
        unsafe { graph.launch() }?;
        event.record(&stream)?;
    }
    comm.host_barrier()?;
    events.windows(2).map(|pair| Ok(f64::from(pair[0].elapsed_ms(&pair[1])?) * 1e3 / f64::from(calls))).collect()
}

/// The time that the host spends in `call`. The stream's queue never fills.
pub fn on_host(comm: &Communicator, mut call: impl FnMut() -> Result<()>) -> Result<Samples> {
    const CALLS: u32 = 100;
    let sample = |_| {
        comm.host_barrier()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS))
    };
    (0..SAMPLES).map(sample).collect()
}

/// Takes each sample from its slowest rank.
pub fn summarise(ranks: &[Samples]) -> Micros {
    let mut slowest: Vec<_> =
        (0..SAMPLES).map(|sample| ranks.iter().map(|rank| rank[sample]).fold(0.0, f64::max)).collect();
    slowest.sort_by(f64::total_cmp);
    Micros { median: slowest[SAMPLES / 2], min: slowest[0], max: slowest[SAMPLES - 1] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sample_is_the_slowest_ranks() {
        let rising: Samples = (1..=9).map(f64::from).collect();
        let Micros { median, min, max } = summarise(&[rising.iter().rev().copied().collect(), rising]);
        assert_eq!([min, median, max], [5.0, 7.0, 9.0]);
    }
}
