//! The host's waits: when they end, and what they say meanwhile.

use std::fmt;
use std::io::{self, Write};
use std::time::Duration;

use symfuse_simulator::running_time;

/// No wait sleeps for longer, which also keeps its clock running.
pub(crate) const BETWEEN_LOOKS: Duration = Duration::from_millis(20);
/// How long after its own deadline a kernel of ours is given to end, and to name the missing rank.
pub(crate) const GRACE: Duration = Duration::from_millis(200);
/// How long teardown waits in NCCL for the ranks of other processes, or for a revoke. It then goes on in the background.
pub(crate) const CLOSING: Duration = Duration::from_secs(5);
/// A wait speaks after this long, or halfway to its deadline.
const LONG: Duration = Duration::from_secs(30);

/// Writes a line to standard error, if that can be written.
pub(crate) fn tell(message: fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("symfuse: {message}\n").as_bytes());
}

/// Says whom long waits are for, less and less often.
pub(crate) struct Notices {
    timeout: Duration,
    last: Option<Duration>,
}

impl Notices {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, last: None }
    }

    pub fn consider(&mut self, waited: Duration, waiter: impl fmt::Display, awaited: impl fmt::Display) {
        let (now, long) = (running_time(), LONG.min(self.timeout / 2));
        let has_just_spoken = self.last.is_some_and(|last| now.saturating_sub(last) < long.max(waited / 2));
        if has_just_spoken || !(long..self.timeout).contains(&waited) {
            return;
        }
        self.last = Some(now);
        let end = match self.timeout {
            timeout if timeout.as_nanos() >= u64::MAX.into() => "it has no deadline".to_owned(),
            timeout => format!("it gives up after {timeout:?}"),
        };
        tell(format_args!("{waiter} has waited {waited:.1?} for {awaited}; {end}"));
    }
}

/// One wait. Time in which the whole process is stopped does not count.
pub(crate) struct Wait {
    start: Duration,
    notices: Notices,
}

impl Wait {
    pub fn new(timeout: Duration) -> Self {
        Self { start: running_time(), notices: Notices::new(timeout) }
    }

    pub fn waited(&self) -> Duration {
        running_time().saturating_sub(self.start)
    }

    pub fn is_over(&mut self, waiter: impl fmt::Display, awaited: impl fmt::Display) -> bool {
        let waited = self.waited();
        self.notices.consider(waited, waiter, awaited);
        waited >= self.notices.timeout
    }
}
