//! The CPU back end: simulated GPUs, and an emulated NCCL.

mod memory;
mod monitor;
mod network;
mod stream;

use std::ops::Range;
use std::sync::Arc;

use memory::{Extent, FlatRange, STRIDE, STRIDE_4G};
use monitor::Monitor;
use stream::Queue;
use symfuse_kernels::abi;
use symfuse_simulator::{Launch, Machine, Simulator};

use super::rank::{Arguments, Device, Entry, Kernels, Label, Loading, Memory, Origin, Rank, Registration, Resources};
use crate::common::health::Health;
use crate::common::options::CPU_TIMEOUT;
use crate::common::threads::lock;
use crate::common::watchdog::{Watchdog, Watched};
use crate::{Backend, Error, Grid, Options, Properties, Ptx, Requirements, Result, Stream, Traffic};

#[derive(Clone)]
pub(crate) struct Cpu {
    memory: Arc<FlatRange>,
    monitor: Arc<Monitor>,
    queue: Arc<Queue>,
    node_size: u32,
    _watchdog: Arc<Watchdog>,
}

impl Cpu {
    pub fn open_all(ranks: u32, options: &Options) -> Result<Vec<Self>> {
        let (node_size, timeout) = (options.node_size(ranks)?, options.timeout_or(CPU_TIMEOUT)?);
        let monitors = Vec::from_iter((0..ranks).map(|rank| Monitor::new(rank, timeout)));
        let (seed, checks_races) = (options.seed_or_any()?, options.checks_races);
        let ranks = monitors.iter().map(Monitor::simulated_rank).collect();
        let machine = Machine { ranks, node_size, seed, checks_races, timeout, ..Machine::default() };
        let memory = Arc::new(FlatRange::new(machine)?);
        let watched = monitors.iter().map(|monitor| Watched::new(monitor.health.clone(), None, &Options::new()));
        let watchdog = Arc::new(Watchdog::start(watched.collect())?);
        let cpu = |monitor| Self {
            memory: memory.clone(),
            monitor,
            queue: Arc::default(),
            node_size,
            _watchdog: watchdog.clone(),
        };
        Ok(monitors.into_iter().map(cpu).collect())
    }

    fn rank(&self) -> u32 {
        self.health().rank
    }

    /// Where the memory of the node's first rank starts. Kernels reach no other node's.
    fn node_base(&self) -> u64 {
        self.memory.flat_base() + u64::from(self.rank() - self.rank() % self.node_size) * STRIDE
    }

    fn window(&self, properties: &Properties, extent: &Extent) -> abi::Window {
        abi::Window {
            flat_base: self.node_base() + extent.range.start,
            bytes: extent.range.end - extent.range.start,
            stride_4g: STRIDE_4G.into(),
            multicast_offset_4k: (extent.range.start >> 12) as u32,
            lsa_rank: properties.lsa_rank,
            lsa_size: properties.lsa_size,
        }
    }

    /// Has the simulator check a copy of the host's.
    fn admit(&self, address: u64, bytes: usize, is_write: bool, origin: Origin) -> Result<()> {
        self.memory.simulator.admit(self.rank(), address, bytes as u64, is_write, origin);
        self.health().check()
    }
}

impl Device for Cpu {
    fn properties(&self) -> Result<Properties> {
        Ok(Properties {
            rank: self.rank(),
            size: self.memory.ranks,
            lsa_rank: self.rank() % self.node_size,
            lsa_size: self.node_size,
            device_api: true,
            multimem: true,
            // More blocks would only slow the ready-made kernels down.
            multiprocessors: 2,
            small_grid: 4,
            backend: Backend::Cpu,
        })
    }

    fn health(&self) -> &Health {
        &self.monitor.health
    }

    fn state_address(&self) -> u64 {
        self.monitor.state_address()
    }

    fn traffic(&self) -> Option<Traffic> {
        Some(*lock(&self.monitor.traffic))
    }

    fn simulator(&self) -> Option<&Simulator> {
        Some(&self.memory.simulator)
    }
}

impl Memory for Cpu {
    /// Rank 0 allocates for all, and the others take a share in its extent.
    fn alloc_window(&self, rank: &Rank, bytes: u64, label: Label) -> Result<Registration> {
        let (memory, set_up) = (&self.memory, rank.set_up("alloc"));
        let own = (rank.properties.rank == 0).then(|| memory.allocate(bytes, None, label)).transpose();
        let start = own.as_ref().map(|own| own.as_ref().map_or(0, |extent| extent.range.start)).map_err(Clone::clone);
        let start = set_up.gather(start)?[0];
        let shared = memory.live().into_iter().find(|extent| extent.range.start == start);
        let extent = set_up.all_succeed(shared.ok_or(Error::RankFailed { rank: 0, call: "alloc" }))?;
        let window = self.window(&rank.properties, &extent);
        let address = window.base_of(window.lsa_rank);
        Ok(Registration { window, address, nccl_window: None, number: 0, lease: Box::new(extent) })
    }

    fn alloc_plain(&self, bytes: u64, label: Label) -> Result<Registration> {
        let extent = self.memory.allocate(bytes, Some(self.rank()), label)?;
        let address = self.memory.flat_base() + u64::from(self.rank()) * STRIDE + extent.range.start;
        Ok(Registration::plain(address, bytes, Box::new(extent)))
    }

    /// All its memory is in windows already, so there is no handle to read.
    unsafe fn borrow_window(&self, rank: &Rank, addresses: Range<u64>, _: u64) -> Result<(abi::Window, u64)> {
        let extents = self.memory.live().into_iter().filter(|extent| extent.is_window);
        let windows = extents.map(|extent| self.window(&rank.properties, &extent));
        let mut windows = windows.filter(|window| window.bytes >= addresses.end - addresses.start);
        let found = windows.find(|window| window.base_of(window.lsa_rank) == addresses.start);
        let unknown = || Error::InvalidArgument("on the CPU back end a window is a buffer from `alloc`".to_owned());
        Ok((found.ok_or_else(unknown)?, 0))
    }

    fn create_resources(&self, rank: &Rank, requirements: Requirements) -> Result<Resources> {
        let (ranks, label) = (rank.properties.lsa_size, Label::internal("the barriers' state"));
        let Registration { window, lease, .. } =
            self.alloc_window(rank, 4 * abi::barrier_words(requirements.barriers, ranks), label)?;
        let multicast_base = abi::emulated_multicast_base(self.node_base(), STRIDE_4G, ranks as u8);
        let multicast_base = if requirements.multimem { multicast_base } else { 0 };
        Ok(Resources { window, barrier_offset: 0, multicast_base, nccl_bytes: None, _lease: lease })
    }

    unsafe fn read(&self, address: u64, data: &mut [u8], origin: Origin) -> Result<()> {
        self.admit(address, data.len(), false, origin)?;
        // SAFETY: the same contract.
        unsafe { (address as *const u8).copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn write(&self, address: u64, data: &[u8], origin: Origin) -> Result<()> {
        self.admit(address, data.len(), true, origin)?;
        // SAFETY: the same contract.
        unsafe { (address as *mut u8).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }
}

impl Kernels for Cpu {
    fn load(&self, _: Ptx, name: &'static str, _: Option<u32>, _: Loading) -> Result<Box<dyn Entry>> {
        Ok(Box::new((self.clone(), name)))
    }

    fn helper_threads(&self) -> u32 {
        4
    }
}

impl Entry for (Cpu, &'static str) {
    unsafe fn launch(&self, stream: Option<Stream<'_>>, grid: Grid, arguments: &dyn Arguments) -> Result<()> {
        let ((cpu, name), Grid { blocks, threads, shared_bytes, .. }) = (self, grid);
        // SAFETY: the same contract.
        let (body, parameters) = (unsafe { arguments.body() }, arguments.named_bytes());
        cpu.launch_on(stream, Launch { name, grid: blocks, block: threads, shared_bytes, parameters, body });
        Ok(())
    }
}
