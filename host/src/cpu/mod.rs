//! The CPU back end's stand-in for a GPU and NCCL.

mod memory;
mod post;
mod stream;

use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use memory::Extent;
use memory::{Memory, STRIDE_4G};
use post::Post;
pub use stream::Traffic;
use stream::{Body, Job, Stream};
use symfuse_kernels::abi;

use crate::buffer::Registration;
use crate::dev_comm::Resources;
use crate::error::require;
use crate::health::Health;
use crate::rank::{Lease, Rank};
use crate::sync::lock;
use crate::watchdog::{Watchdog, Watched};
use crate::{Backend, Error, Grid, Properties, Requirements, Result};

pub(crate) struct Device {
    stream: Stream,
    post: Arc<Post>,
    /// The launches so far, while a graph is being captured.
    capture: Mutex<Option<Vec<Job>>>,
    _watchdog: Arc<Watchdog>,
}

/// Captured launches.
pub(crate) struct Recording {
    stream: Stream,
    jobs: Arc<[Job]>,
}

impl Recording {
    pub fn replay(&self) -> Result<()> {
        self.stream.enqueue(self.jobs.clone())
    }
}

impl Device {
    pub fn open_all(ranks: u32, node_size: u32, timeout: Duration) -> Result<Vec<Self>> {
        let (memory, post) = (Arc::new(Memory::new(ranks)?), Arc::<Post>::default());
        let streams = (0..ranks).map(|rank| Stream::spawn(memory.clone(), rank, node_size, timeout));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        let watched = streams.iter().map(|stream| Watched::new(stream.shared.health.clone(), None, false));
        let watchdog = Arc::new(Watchdog::start(watched.collect())?);
        let device =
            |stream| Self { stream, post: post.clone(), capture: Mutex::default(), _watchdog: watchdog.clone() };
        Ok(streams.into_iter().map(device).collect())
    }

    pub fn properties(&self) -> Properties {
        let (rank, node_size) = (self.health().rank, self.stream.shared.node_size);
        Properties {
            rank,
            size: self.stream.shared.memory.ranks,
            lsa_rank: rank % node_size,
            lsa_size: node_size,
            device_api: true,
            multimem: true,
            backend: Backend::Cpu,
        }
    }

    pub fn health(&self) -> &Health {
        &self.stream.shared.health
    }

    pub fn state_address(&self) -> u64 {
        self.stream.shared.state_address()
    }

    pub fn traffic(&self) -> Traffic {
        *lock(&self.stream.shared.traffic)
    }

    pub fn is_idle(&self) -> bool {
        self.stream.is_idle()
    }

    pub fn synchronize(&self) -> Result<()> {
        require!(lock(&self.capture).is_none(), "cannot wait for the stream during `capture`; only launch there");
        self.stream.synchronize()
    }

    pub fn launch(&self, grid: Grid, body: Body) -> Result<()> {
        self.enqueue(Job::Kernel(grid, body))
    }

    /// Enqueues work that is no kernel. The stream keeps the windows alive for it.
    pub fn run(&self, chore: impl Fn(&Post, &Health) -> Result<(), String> + Send + Sync + 'static) -> Result<()> {
        let post = self.post.clone();
        self.enqueue(Job::Chore(Box::new(move |health| chore(&post, health))))
    }

    fn enqueue(&self, job: Job) -> Result<()> {
        if let Some(jobs) = &mut *lock(&self.capture) {
            jobs.push(job);
            return Ok(());
        }
        self.stream.enqueue(Arc::new([job]))
    }

    pub fn capture(&self, record: impl FnOnce() -> Result<()>) -> Result<Recording> {
        *lock(&self.capture) = Some(Vec::new());
        let recorded = record();
        let jobs = lock(&self.capture).take().unwrap_or_default();
        recorded.map(|()| Recording { stream: self.stream.clone(), jobs: jobs.into() })
    }

    /// Rank 0 allocates for all, and the others take a share in its extent.
    pub fn alloc_window(&self, rank: &Rank, bytes: u64) -> Result<Registration> {
        let memory = &self.stream.shared.memory;
        let own = (rank.properties.rank == 0).then(|| memory.allocate(bytes)).transpose();
        let start = own.as_ref().map(|own| own.as_ref().map_or(0, |extent| extent.range.start)).map_err(Clone::clone);
        let start = rank.gather("alloc", start)?[0];
        let shared = memory.live().into_iter().find(|extent| extent.range.start == start);
        let extent = rank.all_succeed("alloc", shared.ok_or(Error::RankFailed { rank: 0, call: "alloc" }))?;

        let window = abi::Window {
            flat_base: self.stream.shared.node_base() + start,
            bytes,
            stride_4g: STRIDE_4G.into(),
            multicast_offset_4k: (start >> 12) as u32,
            lsa_rank: rank.properties.lsa_rank,
            lsa_size: rank.properties.lsa_size,
        };
        Ok(Registration {
            window,
            address: window.base_of(window.lsa_rank),
            nccl_window: None,
            number: 0,
            _lease: Lease::Cpu(extent),
        })
    }

    pub fn create_resources(&self, rank: &Rank, requirements: Requirements) -> Result<Resources> {
        let ranks = self.stream.shared.node_size;
        let Registration { window, _lease, .. } =
            self.alloc_window(rank, 4 * abi::barrier_words(requirements.barriers, ranks))?;
        let multicast_base = abi::emulated_multicast_base(self.stream.shared.node_base(), STRIDE_4G, ranks as u8);
        Ok(Resources {
            window,
            barrier_offset: 0,
            multicast_base: if requirements.multimem { multicast_base } else { 0 },
            nccl_bytes: None,
            _lease,
        })
    }
}
