//! What a mixture of experts and an all-to-all both have: checked calls, a barrier, and an inbox of two banks.

use symfuse_host::{
    Args, Communicator, Error, Executor, ExecutorOptions, Function, Grid, Launches, Requirements, Result, SetUp,
    SymBuffer,
};
use symfuse_kernels::{Kernel, PhaseBarrier, SymPtr};

use symfuse_moe_kernels::link::Link;
use symfuse_moe_kernels::{SHARED_BYTES, SUPPORT_KERNELS};

use crate::PTX;
use crate::grid::Sizing;

const BANK_ALIGNMENT: u64 = 512;

/// Where a call's rows go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// To or from the caller's windows, with this many bytes for each rank's tokens.
    Direct(u64),
    /// Through the inbox.
    Whole,
    /// The same, with the wait in a later call.
    Split,
}

pub struct Channel {
    pub executor: Executor,
    pub rank: u32,
    pub ranks: u32,
    /// The barriers, and then the banks.
    memory: SymBuffer<u8>,
    bank_bytes: u64,
    /// The grid of every call that uses the banks.
    blocks: u32,
    threads: u32,
    sizing: Sizing,
}

impl Channel {
    /// `work_bytes` is the most that a rank's kernel moves.
    pub fn new(
        comm: &Communicator,
        set_up: SetUp<'_>,
        bank_bytes: u64,
        work_bytes: u64,
        sizing: Sizing,
    ) -> Result<Self> {
        let (properties, ranks) = (comm.properties(), comm.size());
        let in_one_node = (properties.lsa_size == ranks).then_some(()).ok_or_else(|| {
            Error::Unsupported(format!(
                "rows move within one node only, and these {ranks} ranks are in nodes of {}; use a communicator of one \
                 node's ranks",
                properties.lsa_size,
            ))
        });
        set_up.all_succeed(in_one_node)?;

        let (blocks, threads) = sizing.of(work_bytes);

        // Nothing is staged but through the inbox.
        let options = ExecutorOptions::new(Requirements::new(blocks)).checks_in_kernels(true);
        let executor = Executor::new(comm, SUPPORT_KERNELS, PTX, &options.staging_bytes((ranks as usize) << 10))?;
        let bank_bytes = bank_bytes.next_multiple_of(BANK_ALIGNMENT);
        let memory = comm.alloc((u64::from(blocks) * PhaseBarrier::bytes(ranks) + 2 * bank_bytes) as usize)?;

        Ok(Self { executor, rank: comm.rank(), ranks, memory, bank_bytes, blocks, threads, sizing })
    }

    pub fn bytes(&self) -> usize {
        self.memory.len() + self.executor.scratch_bytes()
    }

    /// A place in the first bank.
    pub fn in_bank<T>(&self, offset: u64) -> SymPtr<T> {
        self.memory.sym_ptr().add(u64::from(self.blocks) * PhaseBarrier::bytes(self.ranks) + offset).cast()
    }

    pub fn link(&self, way: Way) -> Link {
        let bank_bytes = if matches!(way, Way::Direct(_)) { 0 } else { self.bank_bytes };
        Link { barrier: self.memory.sym_ptr(), bank_bytes, is_split: (way == Way::Split).into() }
    }

    /// For a kernel that waits for its peers unless the call is split.
    pub fn grid(&self, way: Way) -> Grid {
        let (blocks, threads) =
            if let Way::Direct(bytes) = way { self.sizing.of(bytes) } else { (self.blocks, self.threads) };
        let grid = Grid::new(blocks, threads).shared_bytes(SHARED_BYTES);
        if way == Way::Split { grid.barriers(0) } else { grid }
    }

    /// For one that only reads the inbox.
    pub fn local_grid(&self) -> Grid {
        self.grid(Way::Split)
    }

    /// Loads a kernel that waits for its peers. A grid that cannot run is refused now, rather than in a call.
    pub fn load<A: Args>(&self, comm: &Communicator, kernel: Kernel<A>) -> Result<Function<A>> {
        let function = comm.load(kernel, PTX)?;
        let fits = function.check(self.executor.device_communicator(), self.grid(Way::Whole));
        comm.begin_set_up("load")?.all_succeed(fits.map(|()| function))
    }
}

/// A rank's kernels differ with its buffers' types, so only the calls are compared.
///
/// # Safety
///
/// The contract of [`symfuse_moe_kernels`].
pub unsafe fn launch<A: Args>(launches: Launches<'_>, function: &Function<A>, grid: Grid, args: A) -> Result<()> {
    launches.check(function, grid)?;
    // SAFETY: the same contract. All ranks have the same grid, and touch a peer's window only after a phase.
    unsafe { launches.launch_uncompared(function, grid, args) }
}
