//! Timing a rank's calls from a start that all ranks of the process share.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use symfuse::{Communicator, Result};

use super::values::Blocking;

/// Long enough for all ranks' threads to wake from the host barrier.
const START_DELAY: Duration = Duration::from_micros(500);

pub struct Span {
    /// Until the last iteration has returned.
    pub enqueueing: Duration,
    /// Until the stream is idle.
    pub whole: Duration,
}

pub fn timed(
    comm: &Communicator,
    start: &OnceLock<Instant>,
    blocking: Blocking,
    iterations: u32,
    mut enqueue: impl FnMut(u32) -> Result<()>,
) -> Result<Span> {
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
    comm.synchronize()?;
    Ok(Span { enqueueing, whole: start.elapsed() })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use symfuse::{CollectiveOptions, Collectives, Options, ReduceOp, World};

    use super::*;

    #[test]
    fn a_blocking_iteration_ends_before_the_next_begins() {
        for blocking in [Blocking::Barrier, Blocking::Wait, Blocking::UntimedBarrier] {
            let (world, start, late_calls) =
                (World::cpu(2, &Options::new()).unwrap(), OnceLock::new(), AtomicU32::new(0));
            let iterate = |comm: &Communicator| {
                let (collectives, mut data) =
                    (Collectives::new(comm, &CollectiveOptions::new())?, comm.alloc::<u32>(8)?);
                timed(comm, &start, blocking, 3, |iteration| {
                    // Rank 0's call cannot end before rank 1 has made its own.
                    if comm.rank() == 1 {
                        thread::sleep(Duration::from_millis(20));
                        late_calls.fetch_add(1, Ordering::SeqCst);
                    }
                    assert!(late_calls.load(Ordering::SeqCst) >= iteration);
                    collectives.all_reduce_in_place(&mut data, ReduceOp::Sum)
                })
            };
            world.each(iterate).unwrap();
        }
    }
}
