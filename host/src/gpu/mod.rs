//! A rank on a GPU.

mod driver;
mod entry;
mod graph;
mod member;
mod overlap;
mod window;

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, result};
pub(crate) use driver::context_id;
pub use driver::{GpuInfo, driver_version, gpus, prepare_shared_gpu};
pub(crate) use entry::Entry;
pub(crate) use graph::Graph;
use member::{Clique, EntryKey, Member};
use overlap::Overlap;
use symfuse_kernels::abi::{FaultRecord, FaultSink};
pub(crate) use window::Lease;

use crate::error::require;
use crate::nccl::{Comm, Nccl};
use crate::ptx::uses_variables;
use crate::rendezvous::{Words, lock};
use crate::{Backend, Error, Options, Properties, Ptx, Result, UniqueId, Version};

#[derive(Clone)]
pub(crate) struct Device {
    clique: Arc<Clique>,
    index: usize,
}

impl Device {
    pub fn open_all(devices: &[usize], options: &Options) -> Result<Vec<Self>> {
        let gpus = devices.iter().map(|&device| driver::open(device)).collect::<Result<Vec<_>>>()?;
        let nccl = Nccl::load(options)?;
        let ranks_on = |device: &usize| devices.iter().filter(|&other| other == device).count() as u32;
        let (most, limit) = (devices.iter().map(ranks_on).max().unwrap_or(1), driver::MAX_RANKS_PER_GPU);
        if most > 1 {
            require!(most <= limit, "{most} ranks cannot be resident together on one GPU; the limit is {limit}");
            nccl.version.at_least(Version::new(2, 30, 3), "sharing a GPU between ranks")?;
            driver::require_sharing_environment()?;
        }
        let ordinals: Vec<_> = devices.iter().map(|&device| device as c_int).collect();
        let comms = Comm::init_all(nccl, &ordinals)?;
        let members = comms
            .into_iter()
            .zip(gpus)
            .zip(devices)
            .map(|((comm, gpu), device)| Member::new(comm, gpu, ranks_on(device), options.timeout));
        let clique = Arc::new(Clique::new(members.collect::<Result<_>>()?, true));
        Ok((0..devices.len()).map(|index| Self { clique: clique.clone(), index }).collect())
    }

    pub fn join(id: UniqueId, rank: u32, size: u32, device: usize, options: &Options) -> Result<Self> {
        let gpu = driver::open(device)?;
        let nccl = Nccl::load(options)?;
        // NCCL waits for ever for a missing rank, so the wait is left to a thread that can be abandoned.
        let ((sender, joined), timeout) = (mpsc::channel(), options.timeout);
        thread::spawn(move || {
            let bound = gpu.0.bind_to_thread().map_err(Error::from);
            let comm = bound.and_then(|()| Comm::init_rank(nccl, id, rank as c_int, size as c_int));
            let member = comm.and_then(|comm| Member::new(comm, gpu, 1, timeout));
            sender.send(member.map(|member| Clique::new(vec![member], false))).is_ok()
        });
        let late = Error::RanksLate { call: "join", waited: timeout };
        Ok(Self { clique: Arc::new(joined.recv_timeout(timeout).map_err(|_| late)??), index: 0 })
    }

    fn member(&self) -> &Member {
        &self.clique.members[self.index]
    }

    /// All ranks call it together.
    pub fn properties(&self) -> Result<Properties> {
        let member = self.member();
        let ((world, lsa), support) = member.with_comm(|comm| Ok((comm.teams(), comm.support()?)))?;
        let (device_api, multimem) = support.unwrap_or_else(|| {
            let device_api = self.can_create_dev_comm(false);
            (device_api, device_api && lsa.size() > 1 && member.info.multicast && self.can_create_dev_comm(true))
        });
        Ok(Properties {
            rank: world.rank(),
            size: world.size(),
            lsa_rank: lsa.rank(),
            lsa_size: lsa.size(),
            device_api,
            multimem,
            backend: Backend::Gpu {
                device: member.context.ordinal(),
                nccl: member.nccl.version,
                ranks_on_device: member.ranks_on_device,
            },
        })
    }

    pub fn fault_record(&self) -> Result<FaultRecord> {
        let member = self.member();
        member.aborted.get().map_or_else(|| Ok(member.sink.record()), |cause| Err(cause.clone()))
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

    pub fn stream(&self) -> Arc<CudaStream> {
        lock(&self.member().stream).clone()
    }

    pub fn check_stream(&self, stream: &CudaStream) -> Result<()> {
        const PER_THREAD: usize = 2;
        let (member, handle) = (self.member(), stream.cu_stream() as usize);
        require!(
            stream.context().cu_ctx() == member.context.cu_ctx(),
            "the stream is not of the primary context of GPU {}, where this rank runs; create it there",
            member.context.ordinal(),
        );
        require!(handle != PER_THREAD, "the per-thread stream is a different one on each thread; use `new_stream`");
        require!(
            member.ranks_on_device == 1 || handle > PER_THREAD,
            "ranks that share a GPU would wait for each other on the default stream; use `new_stream`"
        );
        Ok(())
    }

    pub fn set_stream(&self, stream: Arc<CudaStream>) -> Result<()> {
        self.check_stream(&stream)?;
        let mut current = lock(&self.member().stream);
        stream.join(&current)?;
        *current = stream;
        Ok(())
    }

    /// # Safety
    ///
    /// `address` is device memory of at least `data`'s size.
    pub unsafe fn read<T: Pod>(&self, address: u64, data: &mut [T]) -> Result<()> {
        let stream = self.stream();
        stream.context().bind_to_thread()?;
        // SAFETY: the same contract, and the copy ends before the borrow does.
        unsafe { result::memcpy_dtoh_async(data, address, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }

    /// # Safety
    ///
    /// `address` is device memory of at least `data`'s size.
    pub unsafe fn write<T: Pod>(&self, address: u64, data: &[T]) -> Result<()> {
        let stream = self.stream();
        stream.context().bind_to_thread()?;
        // SAFETY: the same contract, and the copy ends before the borrow does.
        unsafe { result::memcpy_htod_async(address, data, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }

    pub fn load(&self, ptx: Ptx, name: &'static str, bound: Option<u32>) -> Result<Arc<Entry>> {
        let member = self.member();
        let key = |owner| EntryKey { ptx: ptx.identity(), name, bound, device: member.context.ordinal(), owner };
        let mut entries = lock(&self.clique.entries);
        if let Some(entry) = entries.get(&key(None)).or(entries.get(&key(Some(self.index)))) {
            return Ok(entry.clone());
        }
        let module = ptx.extract(member.info.compute_capability, name, bound)?;
        let owner = uses_variables(&module).then_some(self.index);
        Ok(entries.entry(key(owner)).or_insert(Arc::new(Entry::load(member, module, name)?)).clone())
    }

    /// # Safety
    ///
    /// Both addresses hold `count` elements of `data_type` until the stream has done the work.
    pub unsafe fn nccl_all_reduce(&self, addresses: [u64; 2], count: usize, data_type: c_int, op: c_int) -> Result<()> {
        let member = self.member();
        member.has_run_nccl.store(true, Ordering::Relaxed);
        // NCCL's kernels start early if they can, and any other work in between prevents that.
        if !member.overlap.has_room_for(u32::MAX) {
            member.context.bind_to_thread()?;
            let spare = member.sink.address + offset_of!(FaultSink, reserved) as u64;
            // SAFETY: nothing reads the byte.
            unsafe { result::memset_d8_async(spare, 0, 1, self.stream().cu_stream()) }?;
        }
        // SAFETY: the same contract.
        self.member().with_comm(|comm| unsafe { comm.all_reduce(addresses, count, data_type, op, &self.stream()) })
    }

    /// Meets the ranks of other processes. If one is missing, the communicator is aborted.
    pub fn exchange(&self, words: Words, ranks: u32, call: &'static str) -> Result<Vec<Words>> {
        let stream = self.stream();
        let (send, recv) = (stream.clone_htod(&words)?, stream.alloc_zeros::<Words>(ranks as usize)?);
        let addresses = [send.device_ptr(&stream).0, recv.device_ptr(&stream).0];
        // SAFETY: the buffers have the right sizes, and are freed in stream order.
        self.member().with_comm(|comm| unsafe { comm.all_gather(addresses, size_of::<Words>(), &stream) })?;
        self.member().await_nccl(call)?;
        Ok(stream.clone_dtoh(&recv)?)
    }
}
