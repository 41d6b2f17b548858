//! Loading kernels, which waits for all that run on the GPU, and launching them.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use symfuse_ptx::Target;

use super::Gpu;
use super::clique::ModuleKey;
use super::cuda::driver::driver_version;
use super::cuda::module::Module;
use crate::backend::rank::{Arguments, Entry, Kernels, Loading};
use crate::common::threads::lock;
use crate::{Error, Grid, Ptx, Result, Stream, Version, require};

/// The first driver that knows targets such as `sm_100f`.
const FIRST_WITH_FAMILIES: Version = Version::new(12, 9, 0);
/// The symmetric kernels of earlier NCCLs start early, and never wait for the kernel before them.
const FIRST_NCCL_THAT_WAITS: Version = Version::new(2, 30, 7);

/// A kernel, the GPU that has it, and whether it lets the next start early.
type SharedKey = (ModuleKey, usize, bool);

/// The modules with no variables, which serve every communicator on their GPU. So a second one's need not wait for the
/// first one's kernels.
static SHARED: LazyLock<Mutex<HashMap<SharedKey, Weak<Module>>>> = LazyLock::new(Mutex::default);

impl Kernels for Gpu {
    /// It loads for all ranks on the GPU: by the time that they ask, this rank's kernel may be waiting for them.
    fn load(&self, ptx: Ptx, name: &'static str, max_threads: Option<u32>, when: Loading) -> Result<Box<dyn Entry>> {
        let (key, sharing) = (ModuleKey { ptx: ptx.identity(), name, max_threads, member: self.index }, self.sharing());
        let (device, may_start_next_early) = (self.context().ordinal(), self.nccl_version() >= FIRST_NCCL_THAT_WAITS);
        let shared_key = (ModuleKey { member: 0, ..key }, device, may_start_next_early);
        let (modules, shared) = (&self.clique.modules[&device], lock(&SHARED).get(&shared_key).and_then(Weak::upgrade));
        if let Some(module) = shared {
            // The clique keeps it until its kernels have ended.
            lock(modules).entry(key).or_insert(module);
        }
        if when == Loading::BetweenCalls {
            sharing.await_neighbours(name, || lock(modules).contains_key(&key))?;
        }
        let mut modules = lock(modules);
        if !modules.contains_key(&key) {
            let target = Target {
                compute_capability: self.member().info.compute_capability,
                knows_families: driver_version()? >= FIRST_WITH_FAMILIES,
                may_start_next_early,
                max_threads,
            };
            let text = ptx.extract(name, target).map_err(Error::Unsupported)?;
            let _held = (when == Loading::BetweenCalls).then(|| sharing.hold_neighbours(name)).transpose()?;
            let load = |member: usize| {
                let member = &self.clique.members[member];
                Module::load(&member.idle_stream, &text, name, member.state.address).map(Arc::new)
            };
            // Without variables one copy serves all. Several would push each other out of the instruction caches.
            let for_all = (!text.uses_variables).then(|| load(self.index)).transpose()?;
            lock(&SHARED).extend(for_all.as_ref().map(|module| (shared_key, Arc::downgrade(module))));
            let of = |member| Ok((ModuleKey { member, ..key }, for_all.clone().map_or_else(|| load(member), Ok)?));
            modules.extend(sharing.members().map(of).collect::<Result<Vec<_>>>()?);
        }
        Ok(Box::new(Loaded { module: modules[&key].clone(), gpu: self.clone() }))
    }

    fn loads_with_peers(&self) -> bool {
        self.sharing().ranks() > 1
    }

    fn helper_threads(&self) -> u32 {
        256
    }
}

struct Loaded {
    module: Arc<Module>,
    gpu: Gpu,
}

impl Entry for Loaded {
    fn max_threads(&self) -> Option<u32> {
        Some(self.module.max_threads)
    }

    fn max_shared_bytes(&self) -> u32 {
        self.module.max_shared_bytes
    }

    fn resident_blocks(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let on_each = self.module.blocks_per_multiprocessor(threads, shared_bytes)?;
        Ok(on_each * self.gpu.member().info.multiprocessors / self.gpu.sharing().ranks())
    }

    fn check_resident(&self, grid: Grid) -> Result<()> {
        let ((blocks, threads), ranks) = (grid.totals()?, self.gpu.sharing().ranks());
        let limit = self.resident_blocks(threads, grid.shared_bytes)?;
        if blocks <= limit { Ok(()) } else { Err(Error::NotResident { blocks, threads, ranks, limit }) }
    }

    fn check_partition(&self, stream: Option<Stream<'_>>, grid: Grid) -> Result<()> {
        let Some(multiprocessors) = self.gpu.on(stream, |stream| self.gpu.partition(stream))? else { return Ok(()) };
        let (blocks, threads) = grid.totals()?;
        let limit = self.module.blocks_per_multiprocessor(threads, grid.shared_bytes)? * multiprocessors;
        require!(
            blocks <= limit,
            "{blocks} blocks of {threads} threads cannot be resident together on the {multiprocessors} multiprocessors \
             of the stream's green context, which hold {limit}; launch at most that many, or give it more"
        );
        Ok(())
    }

    unsafe fn launch(&self, stream: Option<Stream<'_>>, grid: Grid, arguments: &dyn Arguments) -> Result<()> {
        let overlap = &self.gpu.sharing().overlap;
        let own;
        let (stream, has_room) = match stream {
            Some(stream @ Stream::Raw(_)) => {
                let blocks = grid.totals()?.0;
                (stream, overlap.has_room_for_call(blocks, || lock(&self.gpu.member().order).note_launch(blocks)))
            }
            Some(stream) => (stream, overlap.has_room_for_any()),
            None => {
                own = self.gpu.settled_stream()?;
                (Stream::from(&own), overlap.has_room_for(grid.totals()?.0, grid.barriers != Some(0)))
            }
        };
        // SAFETY: the same contract.
        arguments.with_addresses(&mut |addresses| unsafe { self.module.launch(stream, grid, has_room, addresses) })
    }
}
