//! The clocks. All ranks come to each together.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use symfuse_host::cudarc::driver::result::memcpy_dtod_async;
use symfuse_host::cudarc::driver::sys::CUevent_flags;
use symfuse_host::{Communicator, Result};
use symfuse_support::cpp::gpu_stream;

/// Long enough for all ranks' threads to wake from the host barrier.
const START_DELAY: Duration = Duration::from_micros(500);
const SAMPLES: usize = 9;

pub type Call<'a> = &'a mut dyn FnMut() -> Result<()>;

/// What a rank does after each iteration.
#[derive(Clone, Copy)]
pub enum Blocking {
    Never,
    /// Waits for the stream, and then for all ranks.
    Barrier,
    /// Waits for the stream.
    Wait,
    /// As `Barrier`, with the clock stopped while it waits for the ranks.
    UntimedBarrier,
}

/// The time from a start that all ranks of the process share until the stream is idle, as nccl-tests takes it, and
/// until the last iteration has returned.
pub fn wall_clock(
    comm: &Communicator,
    start: &OnceLock<Instant>,
    blocking: Blocking,
    iterations: u32,
    enqueue: &mut dyn FnMut(u32) -> Result<()>,
) -> Result<[Duration; 2]> {
    comm.host_barrier()?;
    let mut start = *start.get_or_init(|| Instant::now() + START_DELAY);
    while Instant::now() < start {
        thread::yield_now();
    }
    for iteration in 0..iterations {
        enqueue(iteration)?;
        match blocking {
            Blocking::Never => {}
            Blocking::Wait => comm.synchronize()?,
            Blocking::Barrier => comm.host_barrier()?,
            Blocking::UntimedBarrier => {
                comm.synchronize()?;
                let stopped = Instant::now();
                comm.host_barrier()?;
                start += stopped.elapsed();
            }
        }
    }
    let enqueueing = start.elapsed();
    comm.synchronize().map(|()| [start.elapsed(), enqueueing])
}

/// Microseconds per call in each replay of a graph of `calls` calls, between events, after an untimed one.
///
/// # Safety
///
/// What `call` launches may be replayed until this returns.
pub unsafe fn in_graph(comm: &Communicator, calls: u32, call: Call<'_>) -> Result<Vec<f64>> {
    let stream = gpu_stream(comm)?;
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

/// Samples of the microseconds that the host spends in `call`. The stream's queue never fills.
pub fn on_host(comm: &Communicator, call: Call<'_>) -> Result<Vec<f64>> {
    const CALLS: u32 = 100;
    let sample = |_| {
        comm.host_barrier()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(CALLS))
    };
    (0..SAMPLES).map(sample).collect()
}

/// Enqueues the driver's copy, which is the ceiling for ranks that share a GPU.
///
/// # Safety
///
/// Both addresses hold `bytes` of this rank's until the copy ends.
pub unsafe fn copy(comm: &Communicator, [from, to]: [u64; 2], bytes: usize) -> Result<()> {
    let stream = gpu_stream(comm)?;
    stream.context().bind_to_thread()?;
    // SAFETY: the same contract.
    Ok(unsafe { memcpy_dtod_async(to, from, bytes, stream.cu_stream()) }?)
}

/// Microseconds per call, over the samples.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Micros {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

/// Takes each sample from its slowest rank. The ranks have the same number, and at least one.
pub fn summarise(ranks: &[Vec<f64>]) -> Micros {
    let slowest = |sample: usize| ranks.iter().map(|rank| rank[sample]).fold(0.0, f64::max);
    let mut samples: Vec<_> = (0..ranks[0].len()).map(slowest).collect();
    samples.sort_by(f64::total_cmp);
    Micros { median: samples[samples.len() / 2], min: samples[0], max: samples[samples.len() - 1] }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use symfuse_collectives::{CollectiveOptions, Collectives};
    use symfuse_host::{Options, ReduceOp, World};

    use super::*;

    #[test]
    fn a_blocking_iteration_ends_before_the_next_begins() {
        for blocking in [Blocking::Barrier, Blocking::Wait, Blocking::UntimedBarrier] {
            let (start, late_calls) = (OnceLock::new(), AtomicU32::new(0));
            let iterate = |comm: &Communicator| {
                let (on, mut data) = (Collectives::new(comm, &CollectiveOptions::new())?, comm.alloc::<u32>(8)?);
                wall_clock(comm, &start, blocking, 3, &mut |iteration| {
                    // Rank 0's call cannot end before rank 1 has made its own.
                    if comm.rank() == 1 {
                        thread::sleep(Duration::from_millis(20));
                        late_calls.fetch_add(1, Ordering::SeqCst);
                    }
                    assert!(late_calls.load(Ordering::SeqCst) >= iteration);
                    on.all_reduce_in_place(&mut data, ReduceOp::Sum)
                })
            };
            World::cpu(2, &Options::new()).unwrap().each(iterate).unwrap();
        }
    }

    #[test]
    fn each_sample_is_the_slowest_ranks() {
        let rising: Vec<_> = (1..=9).map(f64::from).collect();
        let Micros { median, min, max } = summarise(&[rising.iter().rev().copied().collect(), rising]);
        assert_eq!([min, median, max], [5.0, 7.0, 9.0]);
    }
}
