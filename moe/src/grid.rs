//! How many blocks and threads a call gets.

use symfuse_host::{Backend, Properties, Result, SetUp, require};
use symfuse_moe_kernels::THREADS;

/// A block for each this many spreads a short call over enough multiprocessors.
const SPREAD_BYTES: u64 = 4 << 10;
/// What half of a block's warps move in one go. Further warps would only compete with them for the schedulers, and leave
/// the next kernel no room to start early.
const HALF_BLOCK_BYTES: u64 = 16 << 10;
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

/// How a call's grid follows from its size, on all ranks alike.
#[derive(Clone, Copy)]
pub struct Sizing {
    blocks: Option<u32>,
    threads: Option<u32>,
    most_blocks: u32,
    small_grid: u32,
    ranks: u32,
    /// The most that a block of a small grid takes.
    small_block_bytes: u64,
}

impl Sizing {
    pub fn new(
        properties: &Properties,
        set_up: SetUp<'_>,
        options: GridOptions,
        has_many_copies: bool,
    ) -> Result<Self> {
        let GridOptions { blocks, max_blocks, threads } =
            set_up.all_succeed(options.check(properties.size).map(|()| options))?;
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
            small_block_bytes: if has_many_copies { HALF_BLOCK_BYTES / 2 } else { HALF_BLOCK_BYTES },
        })
    }

    /// The blocks and their threads, for a kernel that moves `bytes`. Where ranks share a GPU a small grid starts sooner.
    pub fn of(self, bytes: u64) -> (u32, u32) {
        let limit = if bytes <= self.small_block_bytes * u64::from(self.small_grid) {
            self.small_grid
        } else {
            self.most_blocks
        };
        let blocks = self.blocks.unwrap_or(bytes.div_ceil(SPREAD_BYTES).clamp(1, limit.into()) as u32);
        let threads = if bytes <= HALF_BLOCK_BYTES * u64::from(blocks) { THREADS / 2 } else { THREADS };
        // The barrier has a thread for each peer.
        (blocks, self.threads.unwrap_or(threads).max(self.ranks.next_multiple_of(32)))
    }
}
