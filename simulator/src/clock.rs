//! The clock by which waits end.

use core::sync::atomic::{AtomicU64, Ordering};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Whoever waits reads the clock far more often than this.
const LONGEST_STEP: Duration = Duration::from_millis(100);

/// The time for which this process has had a wait running. It stands still while the whole process
/// does, in a debugger or after Ctrl-Z, which is no rank's fault.
pub fn running_time() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    static LAST_READING: AtomicU64 = AtomicU64::new(0);
    static TOTAL: AtomicU64 = AtomicU64::new(0);

    let now = START.elapsed().as_nanos() as u64;
    let step = now.saturating_sub(LAST_READING.fetch_max(now, Ordering::Relaxed)).min(LONGEST_STEP.as_nanos() as u64);
    Duration::from_nanos(TOTAL.fetch_add(step, Ordering::Relaxed) + step)
}
