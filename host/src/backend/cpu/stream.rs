//! A simulated rank's stream: a thread that runs its launches in order.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use symfuse_kernels::abi::{FaultSink, RankState, Status, WATCHED};
use symfuse_simulator::{Launch, Machine, Simulator};

use super::memory::{Extent, FlatRange, STRIDE};
use crate::backend::rank::Body;
use crate::common::health::Health;
use crate::common::threads::{lock, spawn};
use crate::{Error, Grid, Result, Traffic};

/// A launch waits while this many launches and replays are queued, as it does for a GPU's shorter queue.
const QUEUE_LENGTH: usize = 4096;

/// Work for the stream's thread that is no kernel.
pub type Chore = Box<dyn Fn(&Health) -> Result<(), String> + Send + Sync>;

pub enum Job {
    Kernel(Grid, Body),
    Chore(Chore),
}

/// One place in the queue.
struct Work {
    jobs: Arc<[Job]>,
    /// All the memory that the jobs may touch.
    windows: Vec<Arc<Extent>>,
    /// Its drop tells of the work's end.
    _done: Option<mpsc::Sender<()>>,
}

/// What the stream's thread shares with the host.
pub struct Shared {
    /// A [`RankState`], which kernels write through raw addresses.
    state: [AtomicU64; size_of::<RankState>() / 8],
    pub health: Arc<Health>,
    pub traffic: Mutex<Traffic>,
    unfinished: AtomicUsize,
    pub memory: Arc<FlatRange>,
    pub node_size: u32,
}

impl Shared {
    pub fn state_address(&self) -> u64 {
        self.state.as_ptr() as u64
    }

    /// Where the memory of the node's first rank starts. Kernels reach no other node's.
    pub fn node_base(&self) -> u64 {
        self.memory.flat_base() + u64::from(self.health.rank - self.health.rank % self.node_size) * STRIDE
    }

    fn serve(&self, queue: Receiver<Work>) {
        let mut simulator = Simulator::default();
        for work in queue {
            let machine = self.machine(&work.windows);
            for job in &*work.jobs {
                let outcome = match job {
                    Job::Kernel(grid, body) => self.run_kernel(&mut simulator, &machine, *grid, body),
                    Job::Chore(chore) => chore(&self.health),
                };
                outcome.unwrap_or_else(|failure| self.fail(failure));
            }
            self.unfinished.fetch_sub(1, Ordering::Relaxed);
        }
    }

    fn machine(&self, windows: &[Arc<Extent>]) -> Machine {
        let private = [(self.state_address(), size_of::<RankState>()), (self.health.address(), size_of::<Status>())];
        Machine {
            rank: (self.health.rank % self.node_size).into(),
            ranks: self.node_size.into(),
            flat_base: self.node_base(),
            stride: STRIDE,
            windows: windows.iter().map(|window| window.range.clone()).collect(),
            private: private.map(|(start, bytes)| start..start + bytes as u64).into(),
            fault_sink: self.state_address(),
        }
    }

    fn run_kernel(&self, simulator: &mut Simulator, machine: &Machine, grid: Grid, body: &Body) -> Result<(), String> {
        let Grid { blocks, threads, shared_bytes, .. } = grid;
        let launch = Launch { machine, grid: blocks, block: threads, shared_bytes, body, traffic: Default::default() };
        let outcome = simulator.run(&launch);
        let mut traffic = lock(&self.traffic);
        traffic.loaded += launch.traffic.loaded.get();
        traffic.stored += launch.traffic.stored.get();
        traffic.trips += launch.traffic.trips.get();
        outcome
    }

    /// As after a kernel's own fault, the later ones send nothing and wait for nobody.
    fn fail(&self, failure: String) {
        self.health.fail(Error::Simulator(failure));
        let failed = self.state_address() + offset_of!(RankState, sink.failed) as u64;
        // SAFETY: the flag is in `state`, and only this thread's kernels use it.
        unsafe { AtomicU32::from_ptr(failed as *mut u32) }.store(1, Ordering::Relaxed);
    }
}

#[derive(Clone)]
pub struct Queue {
    queue: SyncSender<Work>,
    pub shared: Arc<Shared>,
}

impl Queue {
    /// The thread ends when the last clone is gone and the queue is empty. Each launch holds all
    /// the memory it may touch, so nobody needs to wait for that.
    pub fn spawn(memory: Arc<FlatRange>, rank: u32, node_size: u32, timeout: Duration) -> Result<Self> {
        let health = Arc::new(Health::in_ordinary_memory(rank, timeout));
        let sink = FaultSink { failed: 0, flags: WATCHED, record: health.address() };
        let state: [u64; _] = bytemuck::must_cast(RankState { sink, ..bytemuck::Zeroable::zeroed() });
        let (state, traffic, unfinished) = (state.map(AtomicU64::new), Mutex::default(), AtomicUsize::new(0));
        let shared = Arc::new(Shared { state, health, traffic, unfinished, memory, node_size });
        let ((queue, work), served) = (mpsc::sync_channel(QUEUE_LENGTH), shared.clone());
        spawn(&format!("symfuse rank {rank}"), move || served.serve(work))?;
        Ok(Self { queue, shared })
    }

    pub fn enqueue(&self, jobs: Arc<[Job]>) -> Result<()> {
        self.send(Work { jobs, windows: self.shared.memory.live(), _done: None })
    }

    pub fn is_idle(&self) -> bool {
        self.shared.unfinished.load(Ordering::Relaxed) == 0
    }

    pub fn synchronize(&self) -> Result<()> {
        let (done, wait) = mpsc::channel();
        self.send(Work { jobs: Arc::default(), windows: Vec::new(), _done: Some(done) })?;
        // The only thing that can happen to the channel is that it closes.
        let _ = wait.recv();
        Ok(())
    }

    fn send(&self, work: Work) -> Result<()> {
        self.shared.unfinished.fetch_add(1, Ordering::Relaxed);
        self.queue.send(work).map_err(|_| Error::Simulator("the rank's thread has ended".to_owned()))
    }
}
