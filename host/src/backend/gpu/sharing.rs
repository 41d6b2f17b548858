//! All that is different where several ranks of one process share a GPU.
//!
//! Their kernels wait for each other, so each rank keeps to its share of the multiprocessors. And
//! whatever waits for the whole GPU, as loading a kernel does, must not come between their launches.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;
use std::{env, thread};

use super::cuda::driver::DRIVER_STARTED;
use super::cuda::stream::PER_THREAD;
use super::member::Member;
use crate::common::health::Health;
use crate::common::threads::lock;
use crate::common::wait::Wait;
use crate::nccl::library::Nccl;
use crate::{Error, Result, SetUp, Stream, Version, require};

/// What CUDA and NCCL must read at their start for kernels of several ranks to run side by side.
const SHARING: [(&str, &str); 3] = [
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    // Loading a kernel lazily waits for the running ones, which may be waiting for it.
    ("CUDA_MODULE_LOADING", "EAGER"),
    // Streams that share a hardware queue can block each other.
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
];

/// Each rank's stream needs a hardware queue to itself, and NCCL has streams too.
const MAX_RANKS_PER_GPU: usize = 16;

/// Sets the environment variables that let up to `ranks` ranks of this process share one GPU, and
/// keeps NCCL on the loopback interface. Variables that are set already stay as they are.
///
/// Sharing needs NCCL 2.30.3 or later, and is meant for tests and benchmarks.
///
/// # Errors
///
/// If symfuse has started the CUDA driver already, which reads them only once.
///
/// # Safety
///
/// No other thread is running, as for [`std::env::set_var`]. Call it first thing in `main`.
pub unsafe fn prepare_shared_gpu(ranks: u32) -> Result<()> {
    require!(!DRIVER_STARTED.load(Ordering::Relaxed), "the CUDA driver has started; call `prepare_shared_gpu` first");
    // NCCL's own kernels must be resident together too.
    let nccl_blocks = (128 / ranks.max(1)).clamp(1, 64).to_string();
    let for_nccl = [("NCCL_MAX_CTAS", &*nccl_blocks), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
    for (name, value) in SHARING.into_iter().chain(for_nccl).filter(|(name, _)| env::var_os(name).is_none()) {
        // SAFETY: no other thread is running.
        unsafe { env::set_var(name, value) };
    }
    Ok(())
}

/// Whether the kernels of one rank on each of `devices` can run side by side.
pub(super) fn check_devices(nccl: &Nccl, devices: &[usize]) -> Result<()> {
    let most = devices.iter().map(|device| devices.iter().filter(|&other| other == device).count()).max();
    let Some(most @ 2..) = most else { return Ok(()) };
    require!(
        most <= MAX_RANKS_PER_GPU,
        "{most} ranks cannot be resident together on one GPU; the limit is {MAX_RANKS_PER_GPU}"
    );
    nccl.version.at_least(Version::new(2, 30, 3), "sharing a GPU between ranks")?;
    for (name, value) in SHARING {
        require!(
            env::var_os(name).is_some_and(|set| set == value),
            "ranks can share a GPU only with {name}={value}; set it before CUDA starts, as `prepare_shared_gpu` does"
        );
    }
    Ok(())
}

/// Ranks in one context must know of each other, so those that were created one by one may not share one.
pub(super) fn require_own_context(set_up: SetUp<'_>, device: usize) -> Result<()> {
    static PROCESS: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..) ^ u64::from(std::process::id()) << 32);
    let contexts = set_up.gather(Ok(PROCESS.wrapping_add(device as u64)))?;
    require!(
        HashSet::<&u64>::from_iter(&contexts).len() == contexts.len(),
        "several ranks of one process joined on one GPU; create such ranks with `World::gpu` or `World::wrap`, or in C \
         with symfuseCommCreateAll"
    );
    Ok(())
}

/// How far the host has come with a rank's calls.
struct Progress {
    member: usize,
    health: Arc<Health>,
    begun: Mutex<u64>,
    enqueued: AtomicU64,
    /// The last call and [stage](Sharing::end_stage) of it that is enqueued.
    stage: AtomicU64,
}

/// One rank's share of its GPU.
pub(super) struct Sharing {
    own: Arc<Progress>,
    /// The GPU's ranks, this one included.
    neighbours: Vec<Arc<Progress>>,
    pub overlap: Overlap,
    /// The kinds and stages of its calls through NCCL so far.
    stages_seen: Mutex<HashSet<(u32, u64)>>,
}

impl Sharing {
    pub fn of_each(members: &[Member]) -> Vec<Self> {
        let progress = Vec::from_iter(members.iter().enumerate().map(|(index, member)| {
            let (begun, enqueued, stage) = Default::default();
            Arc::new(Progress { member: index, health: member.health.clone(), begun, enqueued, stage })
        }));
        let of = |(Member { context, info, .. }, own): (&Member, &Arc<Progress>)| {
            let is_here = |other: &&Arc<Progress>| members[other.member].context.ordinal() == context.ordinal();
            let neighbours = Vec::from_iter(progress.iter().filter(is_here).cloned());
            Self {
                own: own.clone(),
                overlap: Overlap::new(info.multiprocessors, neighbours.len() as u32),
                neighbours,
                stages_seen: Mutex::default(),
            }
        };
        members.iter().zip(&progress).map(of).collect()
    }

    pub fn ranks(&self) -> u32 {
        self.neighbours.len() as u32
    }

    pub fn members(&self) -> impl Iterator<Item = usize> {
        self.neighbours.iter().map(|neighbour| neighbour.member)
    }

    pub fn check_stream(&self, stream: Stream<'_>) -> Result<()> {
        require!(
            self.ranks() == 1 || stream.handle() as usize > PER_THREAD,
            "ranks that share a GPU would wait for each other on the default stream; give each a non-blocking one"
        );
        Ok(())
    }

    pub fn begin_call(&self) {
        *lock(&self.own.begun) += 1;
    }

    pub fn end_call(&self) {
        self.own.enqueued.fetch_add(1, Ordering::Release);
    }

    /// The number of the call that it enqueues next.
    pub fn next_call(&self) -> u64 {
        self.own.enqueued.load(Ordering::Acquire)
    }

    /// Waits until the neighbours have enqueued the calls that this rank's kernels wait for, or until `name` `is_loaded`.
    pub fn await_neighbours(&self, name: &str, is_loaded: impl Fn() -> bool) -> Result<()> {
        let (health, mut wait) = (&self.own.health, Wait::new(self.own.health.timeout));
        let is_behind = |other: &&Arc<Progress>| other.enqueued.load(Ordering::Acquire) < self.next_call();
        while !is_loaded()
            && let Some(behind) = self.neighbours.iter().find(is_behind).map(|behind| &behind.health)
        {
            let rank = behind.rank;
            if behind.has_broken() || behind.has_left.load(Ordering::Relaxed) {
                health.fail_for(rank);
            }
            health.check()?;
            require!(
                !wait.is_over(format_args!("loading `{name}`"), format_args!("rank {rank}")),
                "a kernel cannot be loaded while rank {rank}, on the same GPU, is behind with its calls; \
                 make each call for all ranks before the next, or put them in a `group`"
            );
            thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }

    /// Keeps them from beginning this rank's next call. One that has begun it without loading `name`
    /// is in another call, and its kernel would hold the loading up until its deadline.
    pub fn hold_neighbours(&self, name: &str) -> Result<Vec<MutexGuard<'_, u64>>> {
        let own = *lock(&self.own.begun);
        let held = self.neighbours.iter().map(|neighbour| {
            Some(lock(&neighbour.begun)).filter(|begun| **begun <= own).ok_or_else(|| {
                let rank = neighbour.health.rank;
                Error::RanksDisagree(format!(
                    "this call needs the kernel `{name}` and that of rank {rank} did not; all ranks must make the same calls"
                ))
            })
        });
        held.collect()
    }

    /// NCCL's first launch of a kernel may wait for the GPU, with the driver's lock held. So no kernel of an
    /// earlier or a later stage may be waiting for a neighbour's launch then. The watchdog gives the deadline.
    pub fn end_stage(&self, stage: u64, kind: u32, stream: Stream<'_>) -> Result<()> {
        const MOST_REMEMBERED: usize = 1 << 12;
        let (own, mut seen) = (self.next_call() << 2 | stage, lock(&self.stages_seen));
        self.own.stage.store(own, Ordering::Release);
        if seen.len() >= MOST_REMEMBERED {
            seen.clear();
        }
        if self.ranks() > 1 && seen.insert((kind, stage)) && !stream.is_capturing()? {
            while self.neighbours.iter().any(|neighbour| neighbour.stage.load(Ordering::Acquire) < own) {
                self.own.health.check()?;
                thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(())
    }
}

/// Which launches may start before the stream's earlier kernels have ended.
///
/// A kernel that starts early holds its place while it waits, and two kernels of one rank must not crowd
/// out a neighbour's, for which the first of them is waiting. So only a small grid lets the next kernel
/// start at once, and only another small grid takes that up.
pub(super) struct Overlap {
    /// The most blocks of which a rank has room for two grids.
    pub small_grid: u32,
    follows_small_grid: AtomicBool,
}

impl Overlap {
    pub fn new(multiprocessors: u32, ranks_on_device: u32) -> Self {
        let small_grid = if ranks_on_device == 1 { u32::MAX } else { multiprocessors / ranks_on_device / 2 };
        Self { small_grid, follows_small_grid: AtomicBool::new(false) }
    }

    /// Notes the next launch on the rank's stream, and tells whether it would be safe to start it early.
    /// Whatever follows a kernel that waits for no peer can crowd out nothing that it needs.
    pub fn has_room_for(&self, blocks: u32, waits_for_peers: bool) -> bool {
        let is_small = blocks <= self.small_grid;
        !self.follows_small_grid.swap(is_small && waits_for_peers, Ordering::Relaxed) || is_small
    }

    /// The same for a call on the program's stream, right behind one whose last grid had `blocks_before`. Behind any other
    /// kernel, which may allow no early start, asking for one costs a fifth of a microsecond.
    pub fn has_room_for_call(&self, blocks: u32, blocks_before: impl FnOnce() -> Option<u32>) -> bool {
        self.has_room_for_any()
            || blocks_before().is_some_and(|before| blocks <= self.small_grid || before > self.small_grid)
    }

    /// The same for a graph or another stream, whose neighbouring kernels are not known.
    pub fn has_room_for_any(&self) -> bool {
        self.follows_small_grid.store(true, Ordering::Relaxed);
        self.small_grid == u32::MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_a_shared_gpu_a_large_grid_never_starts_behind_a_small_one() {
        let grids = [8, 8, 9, 16, 1, 16];
        let shared = Overlap::new(132, 8);
        assert_eq!(grids.map(|blocks| shared.has_room_for(blocks, true)), [true, true, false, true, true, false]);
        assert!(!shared.has_room_for_any());
        assert!(!shared.has_room_for(16, true));
        assert_eq!([8, 9].map(|blocks| shared.has_room_for_call(blocks, || Some(8))), [true, false]);
        assert_eq!([8, 9].map(|blocks| shared.has_room_for_call(blocks, || Some(9))), [true, true]);
        assert!(!shared.has_room_for_call(8, || None));
        assert!(shared.has_room_for(1, false) && shared.has_room_for(16, true));
        let alone = Overlap::new(132, 1);
        assert_eq!(grids.map(|blocks| alone.has_room_for(blocks * 100, true)), [true; 6]);
        assert!(alone.has_room_for_any());
    }
}
