//! A thread that watches one process's ranks of a communicator, so that nothing depends on the program's asking.
//!
//! It says whom a long wait is for, ends a wait for a rank that has failed, gives NCCL's kernels their
//! deadline, and tells the cause of a fatal fault. It reads host memory only.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use symfuse_simulator::running_time;

use crate::common::health::{Health, LongWait};
use crate::common::threads::spawn;
use crate::common::wait::{BETWEEN_LOOKS, GRACE, Notices, tell};
use crate::{Error, Options, Result};

/// How often a wait for a failed rank is seen before it is ended. Its kernel may find a better cause meanwhile.
const HOPELESS_LOOKS: u32 = 8;

/// Ends a rank's work in NCCL for a cause, and waits for nothing.
pub(crate) type StopNccl = Box<dyn Fn(Error) + Send>;

/// One rank, and what was last seen of it.
pub(crate) struct Watched {
    health: Arc<Health>,
    stop_nccl: Option<StopNccl>,
    must_report: bool,
    abort_switch: Option<Arc<AtomicBool>>,
    notices: Notices,
    last_wait: LongWait,
    hopeless_looks: u32,
    /// On the stream and on the host: the number of the call, and when it was first seen.
    nccl_calls: [(u32, Duration); 2],
}

impl Watched {
    /// On the CPU back end the emulated NCCL ends its own waits.
    pub fn new(health: Arc<Health>, stop_nccl: Option<StopNccl>, options: &Options) -> Self {
        let (notices, last_wait) = (Notices::new(health.timeout), health.long_wait());
        Self {
            health,
            stop_nccl,
            must_report: options.is_fatal,
            abort_switch: options.abort_switch.clone(),
            notices,
            last_wait,
            hopeless_looks: 0,
            nccl_calls: [(0, Duration::ZERO); 2],
        }
    }

    fn look(&mut self, all: &[Arc<Health>]) {
        let (own, in_nccl, wait) = (self.health.rank, self.time_in_nccl(), self.health.long_wait());
        if self.abort_switch.as_ref().is_some_and(|switch| switch.load(Ordering::Relaxed)) {
            self.health.fail(Error::Aborted { rank: own });
        }
        let in_kernel = (wait != std::mem::replace(&mut self.last_wait, wait)).then_some(wait);
        match (self.health.check(), in_kernel.or(in_nccl.map(|waited| LongWait { waited, rank: None }))) {
            (Ok(()), Some(wait)) => self.follow(wait, in_kernel.is_none(), all),
            (Ok(()), None) => {}
            (Err(cause), _) => {
                if self.must_report && self.health.has_broken() {
                    tell(format_args!(
                        "rank {own} has failed, which ends its CUDA context: {cause}. A program that asks for \
                         failures before it uses a result, and recovers, sets `recoverable`: in C's symfuseConfig_t, or \
                         for Python's Communicator."
                    ));
                    self.must_report = false;
                    self.health.mark_reported();
                }
                in_nccl.and(self.stop_nccl.as_ref()).inspect(|stop| stop(cause));
            }
        }
    }

    fn follow(&mut self, LongWait { waited, rank }: LongWait, is_nccls: bool, all: &[Arc<Health>]) {
        let (own, timeout) = (self.health.rank, self.health.timeout);
        let mut failed =
            all.iter().filter(|peer| peer.has_broken() || peer.has_left.load(Ordering::Relaxed)).peekable();
        if failed.peek().is_none() {
            self.hopeless_looks = 0;
        } else if let Some(peer) = failed.find(|peer| rank.is_none_or(|rank| rank == peer.rank)) {
            self.hopeless_looks += 1;
            if self.hopeless_looks >= HOPELESS_LOOKS {
                return self.health.fail_for(peer.rank);
            }
        }
        let waiter = format_args!("rank {own}");
        match rank {
            _ if is_nccls && waited > timeout.saturating_add(GRACE) => {
                self.health.fail(Error::RanksLate { call: "a call through NCCL", waited: timeout });
            }
            _ if is_nccls => self.notices.consider(waited, waiter, "the other ranks, in a call through NCCL"),
            Some(rank) => self.notices.consider(waited, waiter, format_args!("rank {rank}")),
            None => self.notices.consider(waited, waiter, "the other ranks"),
        }
    }

    /// How long the same call has been running, if it was seen before.
    fn time_in_nccl(&mut self) -> Option<Duration> {
        let (now, calls) = (running_time(), self.health.nccl_calls());
        let times = self.nccl_calls.iter_mut().zip(calls).map(|(seen, call)| {
            if seen.0 != call {
                *seen = (call, now);
            }
            (call != 0 && seen.1 < now).then(|| now - seen.1)
        });
        times.max().flatten().filter(|_| self.stop_nccl.is_some())
    }
}

/// Its thread has ended when the drop returns.
pub(crate) struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    pub fn start(mut ranks: Vec<Watched>) -> Result<Self> {
        let (owner, dropped) = mpsc::channel();
        let all: Vec<_> = ranks.iter().map(|rank| rank.health.clone()).collect();
        let thread = spawn("symfuse watchdog", move || {
            while dropped.recv_timeout(BETWEEN_LOOKS) == Err(RecvTimeoutError::Timeout) {
                ranks.iter_mut().for_each(|rank| rank.look(&all));
            }
        })?;
        Ok(Self(Some((owner, thread))))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((owner, thread)) = self.0.take() {
            drop(owner);
            let _ = thread.join();
        }
    }
}
