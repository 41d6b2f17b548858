//! What a mixture of experts and an all-to-all both have: checked calls, a barrier, and an inbox of two banks.

use symfuse_host::{
    Args, Backend, Communicator, Error, Executor, ExecutorOptions, Function, Grid, Launches, Requirements, Result,
    SetUp, SymBuffer, require,
};
use symfuse_kernels::{PhaseBarrier, SymPtr};
use symfuse_moe_kernels::link::Link;
use symfuse_moe_kernels::{PIECE_BYTES, SUPPORT_KERNELS, THREADS, shared_bytes};

use crate::PTX;

/// A block for each this many pieces spreads a short call over enough multiprocessors.
const PIECES_PER_BLOCK: u64 = 4;
/// More only slow the simulator down.
const SIMULATED_THREADS: u32 = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct GridOptions {
    pub blocks: Option<u32>,
    pub max_blocks: Option<u32>,
    pub threads: Option<u32>,
}

impl GridOptions {
    fn check(self) -> Result<()> {
        for (name, blocks) in [("blocks", self.blocks), ("max_blocks", self.max_blocks)] {
            require!(blocks != Some(0), "`{name}` is 0; it must be at least 1");
        }
        let threads = self.threads.unwrap_or(THREADS);
        require!(
            (1..=THREADS).contains(&threads) && threads.is_multiple_of(32),
            "`block_threads` is {threads}; it must be a multiple of 32, up to {THREADS}"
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
    has_fixed_blocks: bool,
    threads: u32,
}

fn blocks_for(bytes: u64, most: u32) -> u32 {
    bytes.div_ceil(PIECES_PER_BLOCK * u64::from(PIECE_BYTES)).clamp(1, most.into()) as u32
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
        set_up.all_succeed(in_one_node.and(grid.check()))?;
        let usual_threads = if properties.backend == Backend::Cpu { SIMULATED_THREADS } else { THREADS };
        let threads = set_up.agree("`block_threads`", Ok(grid.threads.unwrap_or(usual_threads).into()))? as u32;
        set_up.agree("`blocks`", Ok(grid.blocks.unwrap_or(0).into()))?;
        let own_limit = properties.multiprocessors.min(grid.max_blocks.unwrap_or(u32::MAX));
        let limit = set_up.gather(Ok(own_limit.into()))?.into_iter().min().unwrap_or(1).max(1) as u32;
        let blocks = grid.blocks.unwrap_or(blocks_for(work_bytes, limit));

        // Nothing is staged but through the inbox.
        let options = ExecutorOptions::new(Requirements::new(blocks)).checks_in_kernels(true);
        let executor = Executor::new(comm, SUPPORT_KERNELS, PTX, &options.staging_bytes((ranks as usize) << 10))?;
        let bank_bytes = bank_bytes.next_multiple_of(PIECE_BYTES.into());
        let memory = comm.alloc((u64::from(blocks) * PhaseBarrier::bytes(ranks) + 2 * bank_bytes) as usize)?;
        let has_fixed_blocks = grid.blocks.is_some();
        Ok(Self { executor, rank: comm.rank(), ranks, memory, bank_bytes, blocks, has_fixed_blocks, threads })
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
        let blocks = match way {
            Way::Direct(bytes) if !self.has_fixed_blocks => blocks_for(bytes, self.blocks),
            _ => self.blocks,
        };
        let grid = Grid::new(blocks, self.threads).shared_bytes(shared_bytes(self.threads));
        if way == Way::Split { grid.barriers(0) } else { grid }
    }

    /// For one that only reads the inbox.
    pub fn local_grid(&self) -> Grid {
        self.grid(Way::Split)
    }

    /// Refuses a grid that cannot run, at set-up rather than in the first call.
    pub fn check<A: Args>(&self, function: &Function<A>) -> Result<()> {
        function.check(self.executor.device_communicator(), self.grid(Way::Whole))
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
