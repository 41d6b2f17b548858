//! What a mixture of experts and an all-to-all both have: checked calls, a barrier, and an inbox of two banks.

use symfuse_host::{
    Args, Backend, Communicator, Error, Executor, ExecutorOptions, Function, Grid, Launches, Properties, Requirements,
    Result, SetUp, SymBuffer, require,
};
use symfuse_kernels::{Kernel, PhaseBarrier, SymPtr};

use symfuse_moe_kernels::link::Link;
use symfuse_moe_kernels::{SHARED_BYTES, SUPPORT_KERNELS, THREADS};

use crate::PTX;

/// A block for each this many spreads a short call over enough multiprocessors.
const SPREAD_BYTES: u64 = 4 << 10;
/// What half of a block's warps move in one go. Further warps would only compete with them for the schedulers.
const HALF_BLOCK_BYTES: u64 = 16 << 10;
const BANK_ALIGNMENT: u64 = 512;
/// More only slow the simulator down.
const SIMULATED_THREADS: u32 = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct GridOptions {
    pub blocks: Option<u32>,
    pub max_blocks: Option<u32>,
    pub threads: Option<u32>,
}

impl GridOptions {
    fn check(self, ranks: u32) -> Result<()> {
        for (name, blocks) in [("blocks", self.blocks), ("max_blocks", self.max_blocks)] {
            require!(blocks != Some(0), "`{name}` is 0; it must be at least 1");
        }
        let threads = self.threads.unwrap_or(THREADS);
        require!(
            (ranks..=THREADS).contains(&threads) && threads.is_multiple_of(32),
            "`block_threads` is {threads}; it must be a multiple of 32, from the {ranks} ranks up to {THREADS}"
        );
        Ok(())
    }
}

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

/// How a call's grid follows from its size, on all ranks alike.
#[derive(Clone, Copy)]
struct Sizing {
    blocks: Option<u32>,
    threads: Option<u32>,
    most_blocks: u32,
    small_grid: u32,
    ranks: u32,
}

impl Sizing {
    fn new(
        properties: &Properties,
        set_up: SetUp<'_>,
        GridOptions { blocks, max_blocks, threads }: GridOptions,
    ) -> Result<Self> {
        set_up.agree("`blocks`", Ok(blocks.unwrap_or(0).into()))?;
        set_up.agree("`block_threads`", Ok(threads.unwrap_or(0).into()))?;
        let least =
            |own: u32| set_up.gather(Ok(own.into())).map(|all| all.into_iter().min().unwrap_or(1).max(1) as u32);
        let most_blocks = least(properties.multiprocessors.min(max_blocks.unwrap_or(u32::MAX)))?;
        let threads = threads.or((properties.backend == Backend::Cpu).then_some(SIMULATED_THREADS));
        Ok(Self {
            blocks,
            threads,
            most_blocks,
            small_grid: least(properties.small_grid)?.min(most_blocks),
            ranks: properties.size,
        })
    }

    /// The blocks and their threads, for a kernel that moves `bytes`. Where ranks share a GPU a small grid starts sooner.
    fn of(self, bytes: u64) -> (u32, u32) {
        let limit =
            if bytes <= HALF_BLOCK_BYTES * u64::from(self.small_grid) { self.small_grid } else { self.most_blocks };
        let blocks = self.blocks.unwrap_or(bytes.div_ceil(SPREAD_BYTES).clamp(1, limit.into()) as u32);
        let threads = if bytes <= HALF_BLOCK_BYTES * u64::from(blocks) { THREADS / 2 } else { THREADS };
        // The barrier has a thread for each peer.
        (blocks, self.threads.unwrap_or(threads).max(self.ranks.next_multiple_of(32)))
    }
}

impl Channel {
    /// `work_bytes` is the most that a rank's kernel moves.
    pub fn new(
        comm: &Communicator,
        set_up: SetUp<'_>,
        bank_bytes: u64,
        work_bytes: u64,
        grid: GridOptions,
    ) -> Result<Self> {
        let (properties, ranks) = (comm.properties(), comm.size());
        let in_one_node = (properties.lsa_size == ranks).then_some(()).ok_or_else(|| {
            Error::Unsupported(format!(
                "rows move within one node only, and these {ranks} ranks are in nodes of {}; use a communicator of one \
                 node's ranks",
                properties.lsa_size,
            ))
        });
        set_up.all_succeed(in_one_node.and(grid.check(ranks)))?;
        let sizing = Sizing::new(properties, set_up, grid)?;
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
