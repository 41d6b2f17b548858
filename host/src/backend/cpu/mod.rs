//! The CPU back end: simulated GPUs, and an emulated NCCL.

mod memory;
mod network;
mod stream;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use memory::{Extent, FlatRange, STRIDE_4G};
use network::Inboxes;
use stream::{Job, Queue};
use symfuse_kernels::abi;

use super::rank::{
    Arguments, Device, Entry, Kernels, Loading, Memory, Network, Rank, Recording, Registration, Resources, Streams,
};
use crate::common::health::Health;
use crate::common::options::CPU_TIMEOUT;
use crate::common::threads::lock;
use crate::common::watchdog::{Watchdog, Watched};
use crate::{Backend, Error, Grid, Options, Properties, Ptx, Requirements, Result, Stream, Traffic, Transfer, require};

#[derive(Clone)]
pub(crate) struct Cpu {
    queue: Queue,
    inboxes: Arc<Inboxes>,
    /// The launches so far, while a graph is being captured.
    capture: Arc<Mutex<Option<Vec<Job>>>>,
    _watchdog: Arc<Watchdog>,
}

impl Cpu {
    pub fn open_all(ranks: u32, options: &Options) -> Result<Vec<Self>> {
        let (node_size, timeout) = (options.node_size(ranks)?, options.timeout_or(CPU_TIMEOUT)?);
        let (memory, inboxes) = (Arc::new(FlatRange::new(ranks)?), Arc::<Inboxes>::default());
        let queues = (0..ranks).map(|rank| Queue::spawn(memory.clone(), rank, node_size, timeout));
        let queues = queues.collect::<Result<Vec<_>>>()?;
        let watched = queues.iter().map(|queue| Watched::new(queue.shared.health.clone(), None, false));
        let watchdog = Arc::new(Watchdog::start(watched.collect())?);
        let cpu =
            |queue| Self { queue, inboxes: inboxes.clone(), capture: Arc::default(), _watchdog: watchdog.clone() };
        Ok(queues.into_iter().map(cpu).collect())
    }

    fn enqueue(&self, job: Job) -> Result<()> {
        if let Some(jobs) = &mut *lock(&self.capture) {
            jobs.push(job);
            return Ok(());
        }
        self.queue.enqueue(Arc::new([job]))
    }

    fn window(&self, properties: &Properties, extent: &Extent) -> abi::Window {
        abi::Window {
            flat_base: self.queue.shared.node_base() + extent.range.start,
            bytes: extent.range.end - extent.range.start,
            stride_4g: STRIDE_4G.into(),
            multicast_offset_4k: (extent.range.start >> 12) as u32,
            lsa_rank: properties.lsa_rank,
            lsa_size: properties.lsa_size,
        }
    }
}

impl Device for Cpu {
    fn properties(&self) -> Result<Properties> {
        let (rank, node_size) = (self.health().rank, self.queue.shared.node_size);
        Ok(Properties {
            rank,
            size: self.queue.shared.memory.ranks,
            lsa_rank: rank % node_size,
            lsa_size: node_size,
            device_api: true,
            multimem: true,
            multiprocessors: 2,
            // The simulator has room for this many whole blocks to wait for each other.
            small_grid: 4,
            backend: Backend::Cpu,
        })
    }

    fn health(&self) -> &Health {
        &self.queue.shared.health
    }

    fn state_address(&self) -> u64 {
        self.queue.shared.state_address()
    }

    fn traffic(&self) -> Option<Traffic> {
        Some(*lock(&self.queue.shared.traffic))
    }
}

impl Memory for Cpu {
    /// Rank 0 allocates for all, and the others take a share in its extent.
    fn alloc_window(&self, rank: &Rank, bytes: u64) -> Result<Registration> {
        let (memory, set_up) = (&self.queue.shared.memory, rank.set_up("alloc"));
        let own = (rank.properties.rank == 0).then(|| memory.allocate(bytes)).transpose();
        let start = own.as_ref().map(|own| own.as_ref().map_or(0, |extent| extent.range.start)).map_err(Clone::clone);
        let start = set_up.gather(start)?[0];
        let shared = memory.live().into_iter().find(|extent| extent.range.start == start);
        let extent = set_up.all_succeed(shared.ok_or(Error::RankFailed { rank: 0, call: "alloc" }))?;
        let window = self.window(&rank.properties, &extent);
        let address = window.base_of(window.lsa_rank);
        Ok(Registration { window, address, nccl_window: None, number: 0, lease: Box::new(extent) })
    }

    /// All its memory is in windows already, so there is no handle to read.
    unsafe fn borrow_window(&self, rank: &Rank, addresses: Range<u64>, _: u64) -> Result<(abi::Window, u64)> {
        let windows = self.queue.shared.memory.live().into_iter().map(|extent| self.window(&rank.properties, &extent));
        let mut windows = windows.filter(|window| window.bytes >= addresses.end - addresses.start);
        let found = windows.find(|window| window.base_of(window.lsa_rank) == addresses.start);
        let unknown = || Error::InvalidArgument("on the CPU back end a window is a buffer from `alloc`".to_owned());
        Ok((found.ok_or_else(unknown)?, 0))
    }

    fn create_resources(&self, rank: &Rank, requirements: Requirements) -> Result<Resources> {
        let (ranks, node_base) = (rank.properties.lsa_size, self.queue.shared.node_base());
        let Registration { window, lease, .. } =
            self.alloc_window(rank, 4 * abi::barrier_words(requirements.barriers, ranks))?;
        let multicast_base = abi::emulated_multicast_base(node_base, STRIDE_4G, ranks as u8);
        let multicast_base = if requirements.multimem { multicast_base } else { 0 };
        Ok(Resources { window, barrier_offset: 0, multicast_base, nccl_bytes: None, _lease: lease })
    }

    unsafe fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { (address as *const u8).copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { (address as *mut u8).copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }
}

impl Kernels for Cpu {
    fn load(&self, _: Ptx, _: &'static str, _: Option<u32>, _: Loading) -> Result<Box<dyn Entry>> {
        Ok(Box::new(self.clone()))
    }

    fn helper_threads(&self) -> u32 {
        4
    }
}

impl Entry for Cpu {
    unsafe fn launch(&self, _: Option<Stream<'_>>, grid: Grid, arguments: &dyn Arguments) -> Result<()> {
        // SAFETY: the same contract.
        self.enqueue(Job::Kernel(grid, unsafe { arguments.body() }))
    }
}

impl Recording for (Queue, Arc<[Job]>) {
    fn replay(&mut self) -> Result<()> {
        self.0.enqueue(self.1.clone())
    }
}

impl Streams for Cpu {
    fn capture(&self, record: Box<dyn FnOnce() -> Result<()> + '_>) -> Result<Box<dyn Recording>> {
        *lock(&self.capture) = Some(Vec::new());
        let recorded = record();
        let jobs: Arc<[Job]> = lock(&self.capture).take().unwrap_or_default().into();
        recorded.map(|()| Box::new((self.queue.clone(), jobs)) as _)
    }

    fn is_idle(&self) -> bool {
        self.queue.is_idle()
    }

    fn synchronize(&self) -> Result<()> {
        require!(lock(&self.capture).is_none(), "cannot wait for the stream during `capture`; only launch there");
        self.queue.synchronize()
    }
}

impl Network for Cpu {
    unsafe fn transfer(&self, transfers: &[(Transfer, Option<Stream<'_>>)]) -> Result<()> {
        let (inboxes, properties) = (self.inboxes.clone(), self.properties()?);
        let transfers = Vec::from_iter(transfers.iter().map(|&(transfer, _)| transfer));
        // SAFETY: the same contract.
        self.enqueue(Job::Chore(Box::new(move |health| unsafe { inboxes.run(&transfers, &properties, health) })))
    }
}
