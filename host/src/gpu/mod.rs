//! A rank on a GPU.

mod borrowed;
mod capture;
mod claims;
mod clique;
mod connection;
mod driver;
mod entry;
mod graph;
mod loading;
mod member;
mod order;
mod overlap;
mod shelves;
mod streams;
mod window;

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(crate) use borrowed::Mapping;
use bytemuck::Pod;
use capture::Relaxed;
use clique::Clique;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, result, sys};
pub(crate) use driver::context_id;
pub use driver::{GpuInfo, driver_version, gpus, prepare_shared_gpu};
pub(crate) use entry::Entry;
pub(crate) use graph::Graph;
use member::Member;
pub(crate) use member::Policy;
use overlap::Overlap;
pub(crate) use streams::{Entered, Stream};
use symfuse_kernels::abi::RankState;
pub(crate) use window::Lease;

use crate::error::require;
use crate::health::Health;
use crate::nccl::{Comm, Nccl};
use crate::options::GPU_TIMEOUT;
use crate::rendezvous::Words;
use crate::sync::with_all_ranks;
use crate::{Backend, Error, Options, Properties, Result, UniqueId, Version};

#[derive(Clone)]
pub(crate) struct Device {
    clique: Arc<Clique>,
    index: usize,
}

impl Policy {
    /// Rust's: every failure is an error value.
    pub fn recoverable(options: &Options) -> Result<Self> {
        Ok(Self { timeout: options.timeout_or(GPU_TIMEOUT)?, is_fatal: false })
    }
}

impl Device {
    pub fn open_all(devices: &[usize], options: &Options) -> Result<Vec<Self>> {
        let (policy, _) = (Policy::recoverable(options)?, driver_version()?);
        let _context = Entered::anywhere()?;
        let gpus = devices.iter().map(|&device| driver::open(device)).collect::<Result<Vec<_>>>()?;
        let nccl = Nccl::load(options)?;
        check_sharing(nccl, devices)?;
        let ordinals: Vec<_> = devices.iter().map(|&device| device as c_int).collect();
        Self::together(Comm::init_all(nccl, &ordinals)?, gpus, policy)
    }

    /// The ranks of one communicator that are in this process.
    fn together(comms: Vec<Comm>, gpus: Vec<(Arc<CudaContext>, GpuInfo)>, policy: Policy) -> Result<Vec<Self>> {
        let devices: Vec<_> = gpus.iter().map(|(context, _)| context.ordinal()).collect();
        let members = comms.into_iter().zip(gpus).zip(&devices);
        let members = members.map(|((comm, gpu), &device)| Member::new(comm, gpu, ranks_on(device, &devices), policy));
        let clique = Arc::new(Clique::new(members.collect::<Result<_>>()?)?);
        Ok((0..devices.len()).map(|index| Self { clique: clique.clone(), index }).collect())
    }

    pub fn join(id: UniqueId, rank: u32, size: u32, device: usize, options: &Options) -> Result<Self> {
        let (policy, gpu, nccl) = (Policy::recoverable(options)?, driver::open(device)?, Nccl::load(options)?);
        let clique = with_all_ranks(policy.timeout, "join", move || {
            gpu.0.bind_to_thread()?;
            let comm = Comm::init_rank(nccl, id, rank as c_int, size as c_int)?;
            Clique::new(vec![Member::new(comm, gpu, 1, policy)?])
        });
        Ok(Self { clique: Arc::new(clique?), index: 0 })
    }

    fn member(&self) -> &Member {
        &self.clique.members[self.index]
    }

    /// What NCCL says before [`open_node`](Self::open_node), with no support claimed yet.
    pub fn properties(&self) -> Result<Properties> {
        let member = self.member();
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
            backend: Backend::Gpu {
                device: member.context.ordinal(),
                nccl: self.nccl_version(),
                ranks_on_device: member.ranks_on_device,
            },
        })
    }

    /// Splits the communicator if it spans nodes, and tells whether this node has the device API and
    /// multimem. All ranks call it together.
    pub fn open_node(&self, &Properties { rank, size, lsa_size, .. }: &Properties) -> Result<(bool, bool)> {
        let member = self.member();
        if lsa_size < size {
            member.connection.extend(|comm| comm.split_by_node(rank, lsa_size))?;
        }
        Ok(member.with_comm(Comm::support)?.unwrap_or_else(|| {
            let device_api = self.can_create_dev_comm(false);
            (device_api, device_api && lsa_size > 1 && member.info.multicast && self.can_create_dev_comm(true))
        }))
    }

    pub fn health(&self) -> &Health {
        &self.member().health
    }

    pub fn state_address(&self) -> u64 {
        self.member().state.address
    }

    fn nccl_version(&self) -> Version {
        self.member().connection.nccl.version
    }

    pub fn is_idle(&self) -> bool {
        let (stream, _mode) = (self.settled_stream(), Relaxed::begin());
        stream.is_ok_and(|stream| {
            // SAFETY: the stream is live. Asking after one that is being captured would end the capture.
            Stream::Cudarc(&stream).is_capturing().is_ok_and(|is_capturing| !is_capturing)
                && unsafe { sys::cuStreamQuery(stream.cu_stream()) } != sys::CUresult::CUDA_ERROR_NOT_READY
        })
    }

    pub fn synchronize(&self) -> Result<()> {
        let _mode = Relaxed::begin()?;
        self.member().await_unwatched_nccl()?;
        Ok(self.settled_stream()?.synchronize()?)
    }

    pub fn nccl_comm(&self) -> Result<*mut c_void> {
        self.member().with_comm(|comm| Ok(comm.handle))
    }

    pub fn overlap(&self) -> &Overlap {
        &self.member().overlap
    }

    pub fn release_retired(&self) {
        self.member().release_retired();
    }

    /// # Safety
    ///
    /// `address` is device memory of at least `data`'s size.
    pub unsafe fn read<T: Pod>(&self, address: u64, data: &mut [T]) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { read_on(&self.stream(), address, data) }
    }

    /// # Safety
    ///
    /// `address` is device memory of at least `data`'s size.
    pub unsafe fn write<T: Pod>(&self, address: u64, data: &[T]) -> Result<()> {
        let (stream, _mode) = (self.stream(), Relaxed::begin()?);
        stream.context().bind_to_thread()?;
        // SAFETY: the same contract, and the copy ends before the borrow does.
        unsafe { result::memcpy_htod_async(address, data, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }

    pub fn compute_capability(&self) -> (u32, u32) {
        self.member().info.compute_capability
    }

    pub fn multiprocessors_per_rank(&self) -> u32 {
        self.member().info.multiprocessors / self.member().ranks_on_device
    }

    /// Has `enqueue` put NCCL's own kernels on `stream`, or on the rank's own.
    pub fn run_nccl(
        &self,
        stream: Option<Stream<'_>>,
        enqueue: impl FnOnce(&Comm, Stream<'_>) -> Result<()>,
    ) -> Result<()> {
        let (member, own_stream) = (self.member(), self.stream());
        let stream = stream.unwrap_or(Stream::Cudarc(&own_stream));
        self.call_nccl(|comm| {
            member.connection.is_captured.fetch_or(stream.is_capturing()?, Ordering::Relaxed);
            // NCCL's kernels start early if they can, and any other work in between prevents that.
            if !member.overlap.has_room_for(u32::MAX, true) {
                let spare = member.state.address + offset_of!(RankState, spare) as u64;
                // SAFETY: nothing reads the byte.
                unsafe { result::memset_d8_async(spare, 0, 1, stream.handle()) }?;
            }
            enqueue(comm, stream)
        })
    }

    /// For calls in which NCCL may wait to connect the ranks. If the watchdog ends that, it has the cause.
    fn call_nccl(&self, calls: impl FnOnce(&Comm) -> Result<()>) -> Result<()> {
        let outcome = self.member().with_comm(|comm| self.health().in_nccl(|| calls(comm)));
        outcome.or_else(|error| self.health().check().and(Err(error)))
    }

    /// Leaves the deadline of NCCL's next kernels to [`synchronize`](Self::synchronize).
    pub fn leave_nccl_unwatched(&self) {
        self.member().has_unwatched_nccl.store(true, Ordering::Relaxed);
        self.member().has_had_unwatched_nccl.store(true, Ordering::Relaxed);
    }

    /// Waits for the rank's stream, and ends NCCL's kernels in it at the timeout.
    pub fn await_nccl(&self, call: &'static str) -> Result<()> {
        self.member().await_nccl(call)
    }

    /// Meets the ranks of other processes. If one is missing, the rank fails.
    pub fn exchange(&self, words: Words, ranks: u32, call: &'static str) -> Result<Vec<Words>> {
        // An aborted rank waits for nobody.
        if let Err(aborted @ Error::Aborted { .. }) = self.health().check() {
            return Err(aborted);
        }
        let (stream, _mode) = (self.stream(), Relaxed::begin()?);
        let (send, recv) = (stream.clone_htod(&words)?, stream.alloc_zeros::<Words>(ranks as usize)?);
        let addresses = [send.device_ptr(&stream).0, recv.device_ptr(&stream).0];
        // SAFETY: the buffers have the right sizes, and are freed in stream order.
        self.call_nccl(|comm| unsafe { comm.all_gather(addresses, size_of::<Words>(), &stream) })?;
        self.member().await_nccl(call)?;
        Ok(stream.clone_dtoh(&recv)?)
    }
}

fn ranks_on(device: usize, devices: &[usize]) -> u32 {
    devices.iter().filter(|&&other| other == device).count() as u32
}

/// Whether the kernels of one rank on each of `devices` can run side by side.
fn check_sharing(nccl: &Nccl, devices: &[usize]) -> Result<()> {
    let (most, limit) = (devices.iter().map(|&device| ranks_on(device, devices)).max(), driver::MAX_RANKS_PER_GPU);
    let Some(most @ 2..) = most else { return Ok(()) };
    require!(most <= limit, "{most} ranks cannot be resident together on one GPU; the limit is {limit}");
    nccl.version.at_least(Version::new(2, 30, 3), "sharing a GPU between ranks")?;
    driver::require_sharing_environment()
}

/// # Safety
///
/// `address` is device memory of at least `data`'s size.
unsafe fn read_on<T: Pod>(stream: &CudaStream, address: u64, data: &mut [T]) -> Result<()> {
    let _mode = Relaxed::begin()?;
    stream.context().bind_to_thread()?;
    // SAFETY: the same contract, and the copy ends before the borrow does.
    unsafe { result::memcpy_dtoh_async(data, address, stream.cu_stream()) }?;
    Ok(stream.synchronize()?)
}
