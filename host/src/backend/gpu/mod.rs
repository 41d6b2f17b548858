//! The GPU back end: CUDA for the kernels, and NCCL for the windows and the network.

mod borrowed;
mod claims;
mod clique;
mod connection;
mod cuda;
mod loading;
mod member;
mod network;
mod order;
mod sharing;
mod streams;
mod window;

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use clique::Clique;
use cuda::driver;
pub use cuda::driver::{GpuInfo, driver_version, gpus};
use cudarc::driver::CudaContext;
use member::Member;
use sharing::Sharing;
pub use sharing::prepare_shared_gpu;

use super::rank::{Device, Rank, needs_gpu};
use super::stream::Entered;
use crate::common::health::Health;
use crate::common::options::GPU_TIMEOUT;
use crate::common::threads::with_all_ranks;
use crate::nccl::comm::Comm;
use crate::nccl::library::Nccl;
use crate::{Backend, Options, Properties, Result, UniqueId, Version};

/// One rank.
#[derive(Clone)]
pub(crate) struct Gpu {
    clique: Arc<Clique>,
    index: usize,
}

impl Gpu {
    /// The way to what only a GPU has, such as cudarc's streams.
    pub fn of<'a>(rank: &'a Rank, feature: &str) -> Result<&'a Self> {
        Self::if_any(rank).ok_or_else(|| needs_gpu(feature))
    }

    pub fn if_any(rank: &Rank) -> Option<&Self> {
        (&*rank.device as &dyn Any).downcast_ref()
    }

    pub fn open_all(devices: &[usize], options: &Options) -> Result<Vec<Self>> {
        options.check().and(driver_version())?;
        let _context = Entered::anywhere()?;
        let gpus = devices.iter().map(|&device| driver::open(device)).collect::<Result<Vec<_>>>()?;
        let nccl = Nccl::load(options)?;
        sharing::check_devices(nccl, devices)?;
        let ordinals: Vec<_> = devices.iter().map(|&device| device as c_int).collect();
        Self::together(Comm::init_all(nccl, &ordinals)?, gpus, options)
    }

    pub fn open_one(id: UniqueId, rank: u32, size: u32, device: usize, options: &Options) -> Result<Self> {
        let (timeout, gpu, nccl) = (options.timeout_or(GPU_TIMEOUT)?, driver::open(device)?, Nccl::load(options)?);
        let options = options.clone();
        with_all_ranks(timeout, "join", move || {
            gpu.0.bind_to_thread()?;
            let comm = Comm::init_rank(nccl, id, rank as c_int, size as c_int)?;
            Ok(Self::together(vec![comm], vec![gpu], &options)?.remove(0))
        })
    }

    /// The ranks of one communicator that are in this process.
    fn together(comms: Vec<Comm>, gpus: Vec<(Arc<CudaContext>, GpuInfo)>, options: &Options) -> Result<Vec<Self>> {
        let members = comms.into_iter().zip(gpus).map(|(comm, gpu)| Member::new(comm, gpu, options));
        let clique = Arc::new(Clique::new(members.collect::<Result<_>>()?)?);
        Ok((0..clique.members.len()).map(|index| Self { clique: clique.clone(), index }).collect())
    }

    fn member(&self) -> &Member {
        &self.clique.members[self.index]
    }

    fn sharing(&self) -> &Sharing {
        &self.clique.sharing[self.index]
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        &self.member().context
    }

    fn nccl_version(&self) -> Version {
        self.member().connection.nccl.version
    }

    pub fn nccl_comm(&self) -> Result<*mut c_void> {
        self.member().with_comm(|comm| Ok(comm.handle))
    }

    /// Splits the communicator if it spans nodes, and tells whether this node has the device API and multimem.
    fn open_node(&self, &Properties { rank, size, lsa_size, .. }: &Properties) -> Result<(bool, bool)> {
        let member = self.member();
        if lsa_size < size {
            member.connection.extend(|comm| comm.split_by_node(rank, lsa_size))?;
        }
        Ok(member.with_comm(Comm::support)?.unwrap_or_else(|| {
            let device_api = self.can_create_dev_comm(false);
            (device_api, device_api && lsa_size > 1 && member.info.multicast && self.can_create_dev_comm(true))
        }))
    }
}

impl Device for Gpu {
    fn properties(&self) -> Result<Properties> {
        let (member, ranks_on_device) = (self.member(), self.sharing().ranks());
        let (world, lsa) = member.with_comm(|comm| Ok(comm.teams()))?;
        // The team is empty if NCCL could not start its device API.
        let lsa = if lsa.size() == 0 { world } else { lsa };
        Ok(Properties {
            rank: world.rank(),
            size: world.size(),
            lsa_rank: lsa.rank(),
            lsa_size: lsa.size(),
            device_api: false,
            multimem: false,
            multiprocessors: member.info.multiprocessors / ranks_on_device,
            small_grid: self.sharing().overlap.small_grid,
            backend: Backend::Gpu { device: member.context.ordinal(), nccl: self.nccl_version(), ranks_on_device },
        })
    }

    fn join(&self, rank: &Rank, options: &Options) -> Result<Properties> {
        let (set_up, known) = (rank.set_up("join"), rank.properties);
        let lsa_size = set_up.agree("the size of a node", options.node_size(known.lsa_size).map(u64::from))? as u32;
        let properties = Properties { lsa_rank: known.rank % lsa_size, lsa_size, ..known };
        if lsa_size < known.size && self.member().is_borrowed {
            self.duplicate(set_up, known.rank)?;
        }
        // Set-up calls need all ranks, so what one node lacks, none has.
        let support = self.open_node(&properties).map(|(api, multimem)| u64::from(api) + u64::from(api && multimem));
        let least = set_up.gather(support)?.into_iter().min().unwrap_or(0);
        if rank.rendezvous.is_none() {
            sharing::require_own_context(set_up, self.context().ordinal())?;
        }
        Ok(Properties { device_api: least > 0, multimem: least > 1, ..properties })
    }

    fn health(&self) -> &Health {
        &self.member().health
    }

    fn state_address(&self) -> u64 {
        self.member().state.address
    }
}
