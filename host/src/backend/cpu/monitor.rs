//! What a simulated rank's kernels and the simulator tell its host.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use symfuse_kernels::abi::{FaultSink, RankState, Status, WATCHED};
use symfuse_simulator::{self as simulator, Condition, Failure};

use crate::common::health::Health;
use crate::common::threads::lock;
use crate::{Error, Report, Traffic};

pub struct Monitor {
    /// A [`RankState`], which kernels write through raw addresses.
    state: [AtomicU64; size_of::<RankState>() / 8],
    pub health: Arc<Health>,
    pub traffic: Mutex<Traffic>,
}

impl Monitor {
    pub fn new(rank: u32, timeout: Duration) -> Arc<Self> {
        let health = Arc::new(Health::in_ordinary_memory(rank, timeout));
        let sink = FaultSink { failed: 0, flags: WATCHED, record: health.address() };
        let state: [u64; _] = bytemuck::must_cast(RankState { sink, ..bytemuck::Zeroable::zeroed() });
        Arc::new(Self { state: state.map(AtomicU64::new), health, traffic: Mutex::default() })
    }

    pub fn state_address(&self) -> u64 {
        self.state.as_ptr() as u64
    }

    pub fn simulated_rank(self: &Arc<Self>) -> simulator::Rank {
        let private = [(self.state_address(), size_of::<RankState>()), (self.health.address(), size_of::<Status>())];
        let private = private.map(|(start, bytes)| start..start + bytes as u64).into();
        simulator::Rank { private, fault_sink: self.state_address(), monitor: self.clone() }
    }
}

impl simulator::Monitor for Monitor {
    fn condition(&self) -> Condition {
        if self.health.has_broken() || self.health.has_left.load(Ordering::Relaxed) {
            Condition::Failed
        } else if self.health.check().is_err() {
            Condition::Aborted
        } else {
            Condition::Healthy
        }
    }

    /// As after a kernel's own fault, the later ones send nothing and wait for nobody.
    fn fail(&self, failure: Failure) {
        match failure {
            Failure::Report(report) => self.health.fail(Error::Report(report)),
            Failure::Peer(peer) => self.health.fail_for(peer),
            Failure::Other(text) => self.health.fail(Error::Simulator(text)),
        }
        let failed = self.state_address() + offset_of!(RankState, sink.failed) as u64;
        // SAFETY: the flag is in `state`, and only the simulator's thread uses it.
        unsafe { AtomicU32::from_ptr(failed as *mut u32) }.store(1, Ordering::Relaxed);
    }

    fn explain(&self, report: Report) {
        let _ = self.health.check().map(|()| self.health.report.set(Arc::new(report)));
    }

    fn count(&self, more: simulator::Traffic) {
        let mut traffic = lock(&self.traffic);
        traffic.loaded += more.loaded;
        traffic.stored += more.stored;
        traffic.trips += more.trips;
    }
}
