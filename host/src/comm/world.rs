//! The ranks of a communicator that one process drives.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use symfuse_simulator::Simulator;

use crate::backend::cpu::Cpu;
use crate::backend::gpu::Gpu;
use crate::backend::rank::{Device, Rank};
use crate::backend::rendezvous::Rendezvous;
use crate::{Communicator, Options, Result, on_threads, require};

/// More than any NVLink domain has.
const MAX_RANKS: usize = 128;

/// The ranks of a communicator that are in this process: all of them, or one that has
/// [joined](Communicator::join) other processes.
#[derive(Debug)]
pub struct World {
    pub(super) ranks: Vec<Communicator>,
}

impl World {
    /// One rank on each of `devices`. A device may be named several times, after
    /// [`prepare_shared_gpu`](crate::prepare_shared_gpu).
    ///
    /// # Errors
    ///
    /// If the driver, a device or NCCL is missing or too old, or NCCL fails.
    #[doc(alias = "ncclCommInitAll")]
    pub fn gpu(devices: &[usize], options: &Options) -> Result<Self> {
        check_size(devices.len())?;
        Self::of(Gpu::open_all(devices, options)?, options)
    }

    /// `ranks` simulated ranks, which run the same kernel source with no GPU, and [report](crate::Report) its mistakes.
    ///
    /// # Errors
    ///
    /// If `ranks` is not from 1 to 128, or the system refuses threads or address space.
    pub fn cpu(ranks: usize, options: &Options) -> Result<Self> {
        check_size(ranks)?;
        Self::of(Cpu::open_all(ranks as u32, options)?, options)
    }

    fn of(devices: Vec<impl Device>, options: &Options) -> Result<Self> {
        let rendezvous = Arc::new(Rendezvous::new(devices.len()));
        let join = |device| Ok(Communicator { rank: Rank::new(device, Some(rendezvous.clone()), options)? });
        Ok(Self { ranks: on_threads(devices, join)? })
    }

    /// The ranks, in order.
    pub fn ranks(&self) -> &[Communicator] {
        &self.ranks
    }

    /// [Aborts](Communicator::abort) every rank.
    pub fn abort(&self) {
        self.ranks.iter().for_each(Communicator::abort);
    }

    /// The ranks, to move to threads of one's own.
    pub fn into_ranks(self) -> Vec<Communicator> {
        self.ranks
    }

    /// Runs `work` for every rank at once, each on a thread, and returns the results in rank order.
    ///
    /// # Errors
    ///
    /// A rank's error; one that names its own cause is preferred to one that names another rank.
    /// Once a rank's `work` has failed or panicked, the ranks whose kernels wait for it fail too.
    pub fn each<R: Send>(&self, work: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
        self.each_with(&self.ranks, |comm, _| work(comm))
    }

    /// Like [`each`](Self::each), and hands each rank one of `items`.
    ///
    /// # Errors
    ///
    /// As for [`each`](Self::each), and if there is not one item per rank.
    pub fn each_with<I: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(&Communicator, I) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let (items, ranks) = (items.into_iter().collect::<Vec<_>>(), self.ranks.len());
        require!(items.len() == ranks, "`each_with` got {} items for {ranks} ranks; pass one per rank", items.len());
        let (at_work, _apart) = (AtomicUsize::new(ranks), self.ranks[0].rank.device.simulator().map(Apart::begin));
        let results = on_threads(self.ranks.iter().zip(items), |(comm, item)| {
            let mut presence = Presence { comm, at_work: &at_work, has_failed: true };
            work(comm, item).inspect(|_| presence.has_failed = false)
        });
        self.ranks.iter().for_each(|comm| comm.set_absent(false));
        results
    }
}

impl From<Communicator> for World {
    fn from(rank: Communicator) -> Self {
        Self { ranks: vec![rank] }
    }
}

/// Has the simulator take each rank's host for a thread of its own.
struct Apart<'a>(&'a Simulator);

impl<'a> Apart<'a> {
    fn begin(simulator: &'a Simulator) -> Self {
        simulator.part_hosts(true);
        Self(simulator)
    }
}

impl Drop for Apart<'_> {
    fn drop(&mut self) {
        self.0.part_hosts(false);
    }
}

/// Tells a rank's peers that its work has ended, however it ends.
struct Presence<'a> {
    comm: &'a Communicator,
    at_work: &'a AtomicUsize,
    has_failed: bool,
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.comm.set_absent(true);
        self.at_work.fetch_sub(1, Ordering::Relaxed);
        let rank = &self.comm.rank;
        // The wait for a rank that has failed is no deadlock, and ends as below.
        let simulator = rank.device.simulator().filter(|_| !self.has_failed);
        simulator.inspect(|simulator| simulator.set_presence(self.comm.rank(), symfuse_simulator::Presence::Returned));
        while self.has_failed && self.at_work.load(Ordering::Relaxed) > 0 {
            // What it has enqueued may still be what they wait for.
            rank.health().has_left.store(rank.device.is_idle(), Ordering::Relaxed);
            thread::sleep(Duration::from_millis(1));
        }
        rank.health().has_left.store(false, Ordering::Relaxed);
    }
}

pub(super) fn check_size(ranks: usize) -> Result<()> {
    require!((1..=MAX_RANKS).contains(&ranks), "a world has from 1 to {MAX_RANKS} ranks, not {ranks}");
    Ok(())
}
