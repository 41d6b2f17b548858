//! A simulated rank's stream: a thread that runs its launches in order.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use symfuse_kernels::abi::{FaultRecord, FaultSink};
use symfuse_kernels::simulator::{Launch, Machine, Simulator};

use super::memory::{Memory, STRIDE};
use crate::health::Health;
use crate::sync::lock;
use crate::{Error, Grid, Result};

/// What a rank has moved across what would be links between GPUs, barrier flags included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes loaded from other ranks.
    pub loaded: u64,
    /// Bytes stored to other ranks.
    pub stored: u64,
    /// How many one-way trips over a link its kernels waited for, one after another. A wait for a
    /// peer's store is one; loading from a peer, or a fence after storing to one, is two.
    pub trips: u64,
}

pub type Body = Arc<dyn Fn() + Send + Sync>;
/// Work for the stream's thread that is no kernel.
pub type Chore = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;
type Work = Box<dyn FnOnce(&mut Simulator) + Send>;

/// What the stream's thread tells the host.
#[derive(Default)]
pub struct Status {
    /// Kernels write these two through raw addresses.
    sink: [AtomicU64; size_of::<FaultSink>() / 8],
    record: [AtomicU64; size_of::<FaultRecord>() / 8],
    rank: u32,
    failure: OnceLock<String>,
    pub traffic: Mutex<Traffic>,
}

impl Status {
    pub fn sink_address(&self) -> u64 {
        self.sink.as_ptr() as u64
    }

    pub fn health(&self) -> Health<'_> {
        // SAFETY: the record lives as long as `self`.
        unsafe { Health::at(self.record.as_ptr().cast(), self.rank) }
    }

    /// A fault that came first is the cause of whatever failed after it.
    pub fn check_health(&self) -> Result<()> {
        self.health().check()?;
        self.failure.get().map_or(Ok(()), |failure| Err(Error::Simulator(failure.clone())))
    }
}

#[derive(Clone)]
pub struct Stream {
    queue: Sender<Work>,
    pub status: Arc<Status>,
    pub memory: Arc<Memory>,
    pub rank: u32,
    pub node_size: u32,
}

impl Stream {
    /// The thread ends when the last clone is gone and the queue is empty. Each launch holds all
    /// the memory it may touch, so nobody needs to wait for that.
    pub fn spawn(memory: Arc<Memory>, rank: u32, node_size: u32) -> Result<Self> {
        let status = Arc::new(Status { rank, ..Status::default() });
        let sink = FaultSink { failed: 0, reserved: 0, record: status.record.as_ptr() as u64 };
        for (word, value) in status.sink.iter().zip(bytemuck::must_cast::<_, [u64; 2]>(sink)) {
            word.store(value, Ordering::Relaxed);
        }
        let (queue, work) = mpsc::channel::<Work>();
        let run = move || {
            let mut simulator = Simulator::default();
            work.into_iter().for_each(|work| work(&mut simulator));
        };
        thread::Builder::new()
            .name(format!("symfuse rank {rank}"))
            .spawn(run)
            .map_err(|error| Error::Simulator(format!("cannot start a thread; use fewer ranks: {error}")))?;
        Ok(Self { queue, status, memory, rank, node_size })
    }

    /// Where the memory of the node's first rank starts. Kernels reach no other node's.
    pub fn node_base(&self) -> u64 {
        self.memory.flat_base() + u64::from(self.rank - self.rank % self.node_size) * STRIDE
    }

    pub fn launch(&self, grid: Grid, body: Body) -> Result<()> {
        let (status, windows) = (self.status.clone(), self.memory.live());
        let private = [&status.sink[..], &status.record[..]].map(<[_]>::as_ptr_range);
        let machine = Machine {
            rank: (self.rank % self.node_size).into(),
            ranks: self.node_size.into(),
            flat_base: self.node_base(),
            stride: STRIDE,
            windows: windows.iter().map(|window| window.range.clone()).collect(),
            private: private.iter().map(|range| range.start as u64..range.end as u64).collect(),
            fault_sink: status.sink_address(),
        };
        self.send(Box::new(move |simulator| {
            let _kept_alive = windows;
            if status.failure.get().is_some() {
                return;
            }
            let traffic = Default::default();
            let launch = Launch {
                machine: &machine,
                grid: grid.blocks,
                block: grid.threads,
                shared_bytes: grid.shared_bytes,
                body: &*body,
                traffic,
            };
            if let Err(failure) = simulator.run(&launch) {
                status.failure.get_or_init(|| failure);
            }
            let mut traffic = lock(&status.traffic);
            traffic.loaded += launch.traffic.loaded.get();
            traffic.stored += launch.traffic.stored.get();
            traffic.trips += launch.traffic.trips.get();
        }))
    }

    pub fn run(&self, chore: Chore) -> Result<()> {
        let (status, windows) = (self.status.clone(), self.memory.live());
        self.send(Box::new(move |_| {
            let _kept_alive = windows;
            if status.failure.get().is_none()
                && let Err(failure) = chore()
            {
                status.failure.get_or_init(|| failure);
            }
        }))
    }

    pub fn synchronize(&self) -> Result<()> {
        let (done, wait) = mpsc::channel::<()>();
        self.send(Box::new(move |_| drop(done)))?;
        // The only thing that can happen to the channel is that it closes.
        let _ = wait.recv();
        Ok(())
    }

    fn send(&self, work: Work) -> Result<()> {
        self.queue.send(work).map_err(|_| Error::Simulator("the rank's thread has ended".to_owned()))
    }
}
