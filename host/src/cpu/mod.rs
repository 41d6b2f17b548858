//! The CPU back end's stand-in for a GPU and NCCL.

mod memory;
mod post;
mod stream;

use std::sync::{Arc, Mutex};

pub(crate) use memory::Extent;
use memory::{Memory, STRIDE_4G};
use post::Post;
pub use stream::Traffic;
use stream::{Body, Chore, Stream};
use symfuse_kernels::abi;

use crate::buffer::Registration;
use crate::dev_comm::Resources;
use crate::error::require;
use crate::health::Health;
use crate::rank::{Lease, Rank};
use crate::sync::lock;
use crate::{Backend, Error, Grid, Properties, Requirements, Result};

pub(crate) struct Device {
    stream: Stream,
    post: Arc<Post>,
    /// The launches so far, while a graph is being captured.
    capture: Mutex<Option<Vec<Job>>>,
}

/// Enqueues recorded work again.
pub(crate) type Job = Box<dyn Fn() -> Result<()> + Send + Sync>;

impl Device {
    pub fn open_all(ranks: u32, node_size: u32) -> Result<Vec<Self>> {
        let (memory, post) = (Arc::new(Memory::new(ranks)?), Arc::<Post>::default());
        (0..ranks)
            .map(|rank| {
                Ok(Self {
                    stream: Stream::spawn(memory.clone(), rank, node_size)?,
                    post: post.clone(),
                    capture: Mutex::default(),
                })
            })
            .collect()
    }

    pub fn properties(&self) -> Properties {
        let Stream { rank, node_size, .. } = self.stream;
        Properties {
            rank,
            size: self.stream.memory.ranks,
            lsa_rank: rank % node_size,
            lsa_size: node_size,
            device_api: true,
            multimem: true,
            backend: Backend::Cpu,
        }
    }

    pub fn health(&self) -> Health<'_> {
        self.stream.status.health()
    }

    pub fn check_health(&self) -> Result<()> {
        self.stream.status.check_health()
    }

    pub fn traffic(&self) -> Traffic {
        *lock(&self.stream.status.traffic)
    }

    pub fn synchronize(&self) -> Result<()> {
        require!(lock(&self.capture).is_none(), "cannot wait for the stream during `capture`; only launch there");
        self.stream.synchronize()
    }

    pub fn launch(&self, grid: Grid, body: Body) -> Result<()> {
        let stream = self.stream.clone();
        self.enqueue(Box::new(move || stream.launch(grid, body.clone())))
    }

    /// Enqueues work that is no kernel. The stream keeps the windows alive for it.
    pub fn run(&self, chore: impl Fn(&Post, Health<'_>) -> Result<(), String> + Send + Sync + 'static) -> Result<()> {
        let (stream, post) = (self.stream.clone(), self.post.clone());
        let status = stream.status.clone();
        let chore: Chore = Arc::new(move || chore(&post, status.health()));
        self.enqueue(Box::new(move || stream.run(chore.clone())))
    }

    fn enqueue(&self, job: Job) -> Result<()> {
        match &mut *lock(&self.capture) {
            Some(jobs) => jobs.push(job),
            None => job()?,
        }
        Ok(())
    }

    pub fn capture(&self, record: impl FnOnce() -> Result<()>) -> Result<Vec<Job>> {
        *lock(&self.capture) = Some(Vec::new());
        let recorded = record();
        let jobs = lock(&self.capture).take().unwrap_or_default();
        recorded.map(|()| jobs)
    }

    /// Rank 0 allocates for all, and the others take a share in its extent.
    pub fn alloc_window(&self, rank: &Rank, bytes: u64) -> Result<Registration> {
        let memory = &self.stream.memory;
        let own = (self.stream.rank == 0).then(|| memory.allocate(bytes)).transpose();
        let start = own.as_ref().map(|own| own.as_ref().map_or(0, |extent| extent.range.start)).map_err(Clone::clone);
        let start = rank.gather("alloc", start)?[0];
        let shared = memory.live().into_iter().find(|extent| extent.range.start == start);
        let extent = rank.all_succeed("alloc", shared.ok_or(Error::RankFailed { rank: 0, call: "alloc" }))?;

        let window = abi::Window {
            flat_base: self.stream.node_base() + start,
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
        let ranks = self.stream.node_size;
        let Registration { window, _lease, .. } =
            self.alloc_window(rank, 4 * abi::barrier_words(requirements.barriers, ranks))?;
        let multicast_base = abi::emulated_multicast_base(self.stream.node_base(), STRIDE_4G, ranks as u8);
        Ok(Resources {
            window,
            barrier_offset: 0,
            multicast_base: if requirements.multimem { multicast_base } else { 0 },
            fault_sink: self.stream.status.sink_address(),
            nccl_bytes: None,
            _lease,
        })
    }
}
