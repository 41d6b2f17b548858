//! Which algorithm and grid a call gets. The choice depends only on what all ranks share.

pub mod file;
pub mod measured;

use symfuse_host::Grid;

use symfuse_kernels::{DenseMailbox, Shots};

use crate::{Algorithm, BufferKind, Collective, CollectiveOptions};

const KIB: u64 = 1 << 10;

/// The largest messages for each algorithm.
struct Row {
    /// It holds for up to this many ranks.
    ranks: u32,
    one_shot: u64,
    /// Replaces [`TWO_SHOTS`] where all ranks are on one GPU, whose barriers are quicker.
    one_gpu_two_shots: u64,
    /// For one dense shot, and for two.
    dense: [u64; 2],
    /// Replaces the last where all ranks are on one GPU, on symmetric buffers and on plain ones.
    one_gpu_dense: [u64; 2],
    /// Where all ranks are on one GPU, more threads per block overload its memory and slow a pull down.
    one_gpu_threads: u32,
}

#[rustfmt::skip]
const TABLE: [Row; 4] = [
    Row { ranks: 2, one_shot: 128 * KIB, one_gpu_two_shots: 256 * KIB, dense: [512 * KIB, 1024 * KIB], one_gpu_dense: [1024 * KIB, 2048 * KIB], one_gpu_threads: 256 },
    Row { ranks: 4, one_shot: 64 * KIB, one_gpu_two_shots: 256 * KIB, dense: [128 * KIB, 1024 * KIB], one_gpu_dense: [512 * KIB, 2048 * KIB], one_gpu_threads: 256 },
    Row { ranks: 8, one_shot: 16 * KIB, one_gpu_two_shots: 128 * KIB, dense: [32 * KIB, 2048 * KIB], one_gpu_dense: [256 * KIB, 512 * KIB], one_gpu_threads: 160 },
    Row { ranks: u32::MAX, one_shot: 4 * KIB, one_gpu_two_shots: 128 * KIB, dense: [0; 2], one_gpu_dense: [0; 2], one_gpu_threads: 256 },
];

/// Up to this, packets that are half stamps are quicker than the dense kernels' general code.
const SPARSE: u64 = 32 * KIB;
/// The largest message for two shots. Beyond it the packets' doubled bytes cost more than a pull's trips.
const TWO_SHOTS: u64 = 512 * KIB;
/// A pull that the root does alone is slower, so there two shots last at least this far.
const ROOTED_TWO_SHOTS: u64 = 256 * KIB;
/// Where all ranks are on one GPU, a broadcast among more than two is quicker through the rings up to this.
const RING_BROADCAST: u64 = 8 << 20;
/// Where all ranks are on one GPU, NCCL reduces plain buffers to a root as quickly from about here on.
const PLAIN_REDUCE_LEAD: u64 = 4 << 20;
/// Between GPUs, the links' rate decides for a larger message, and NCCL may have the switch.
const LEAD_BETWEEN_GPUS: u64 = 8 << 20;
/// The most threads per block that leave the kernels all the registers they want.
pub const FULL_BLOCK: u32 = 512;
/// A call is spread over more blocks before they get more threads than this.
const SMALL_BLOCK: u32 = 128;
pub const WARP: u32 = 32;

/// What one call of a collective launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The algorithm, which is never [`Algorithm::Lsa`].
    pub algorithm: Algorithm,
    /// The blocks on each rank.
    pub blocks: u32,
    /// The threads in each block.
    pub block_threads: u32,
}

/// What all ranks have agreed on.
#[derive(Clone, Copy)]
pub struct Limits {
    pub ranks: u32,
    pub on_one_gpu: bool,
    pub blocks: u32,
    /// A push is quickest on a grid that lets the next kernel start early.
    pub push_blocks: u32,
    /// The fewest that any rank has to itself.
    pub multiprocessors: u32,
    /// Otherwise plain buffers are staged.
    pub has_rings: bool,
    /// Whether the call can go through dense mailboxes, if it is an all-reduce.
    pub can_be_dense: bool,
}

impl Plan {
    pub(crate) fn pushes(self) -> bool {
        self.algorithm.shots().is_some()
    }

    pub(crate) fn grid(self) -> Grid {
        Grid::new(self.blocks, self.block_threads)
    }
}

/// `bytes` are those of one chunk.
pub fn plan(options: &CollectiveOptions, limits: Limits, collective: Collective, kind: BufferKind, bytes: u64) -> Plan {
    use Algorithm::*;
    let row = &TABLE[TABLE.partition_point(|row| row.ranks < limits.ranks)];
    let can_be_dense = limits.can_be_dense && collective == Collective::AllReduce;
    let algorithm = match options.algorithm {
        Lsa => by_size(row, Limits { can_be_dense, ..limits }, collective, kind, bytes),
        chosen => chosen,
    };
    let algorithm = match algorithm {
        DenseOneShot | DenseTwoShot if can_be_dense => algorithm,
        TwoShot | DenseTwoShot if collective.has_two_shots() => TwoShot,
        TwoShot | DenseTwoShot | DenseOneShot => OneShot,
        Pull if kind == BufferKind::Plain && limits.has_rings => Ring,
        other => other,
    };
    let (blocks, block_threads) = grid(options, limits, row, collective, algorithm, bytes);
    // A warp of these works as one.
    let lanes = if algorithm == Ring || algorithm.is_dense() { WARP } else { 1 };
    Plan { algorithm, blocks, block_threads: block_threads.next_multiple_of(lanes) }
}

/// Whether the built-in choice is expected to be quicker than NCCL's call on the same buffers.
pub fn beats_nccl(limits: Limits, collective: Collective, kind: BufferKind, bytes: u64) -> bool {
    if limits.on_one_gpu {
        return (collective, kind) != (Collective::Reduce, BufferKind::Plain) || bytes <= PLAIN_REDUCE_LEAD;
    }
    let [sent, received] = collective.chunks(limits.ranks);
    bytes <= LEAD_BETWEEN_GPUS / u64::from(sent.max(received))
}

fn by_size(row: &Row, limits: Limits, collective: Collective, kind: BufferKind, bytes: u64) -> Algorithm {
    let [dense_one_shot, dense_two_shots] = row.dense;
    // The dense kernels have short code for whole rows on these teams.
    let is_usual = matches!(limits.ranks, 2 | 4 | 8)
        && bytes > 0
        && bytes.is_multiple_of(DenseMailbox::tile_bytes(Shots::One, 1).into());
    if limits.can_be_dense && (is_usual || bytes > SPARSE) {
        return match if limits.on_one_gpu { row.one_gpu_dense[kind as usize] } else { dense_two_shots } {
            _ if bytes <= dense_one_shot => Algorithm::DenseOneShot,
            most if bytes <= most => Algorithm::DenseTwoShot,
            _ => Algorithm::Pull,
        };
    }
    let two_shots = if limits.on_one_gpu { row.one_gpu_two_shots } else { TWO_SHOTS };
    // Pushing a chunk for or from each rank is half a two-shot all-reduce of them all.
    let one_shot = if collective.has_two_shots() { row.one_shot } else { 2 * two_shots / u64::from(limits.ranks) };
    let is_shared_out = limits.ranks > 2;
    let two_shots = match collective {
        Collective::AllReduce => two_shots,
        Collective::Reduce if is_shared_out && kind == BufferKind::Plain => TWO_SHOTS,
        _ => two_shots.max(ROOTED_TWO_SHOTS),
    };
    let prefers_ring = collective == Collective::Broadcast && is_shared_out && limits.on_one_gpu && limits.has_rings;
    match bytes {
        _ if bytes <= one_shot => Algorithm::OneShot,
        _ if bytes <= two_shots && collective.has_two_shots() => Algorithm::TwoShot,
        _ if prefers_ring && bytes <= RING_BROADCAST => Algorithm::Ring,
        _ => Algorithm::Pull,
    }
}

/// The blocks, and the threads in each.
fn grid(
    options: &CollectiveOptions,
    limits: Limits,
    row: &Row,
    collective: Collective,
    algorithm: Algorithm,
    bytes: u64,
) -> (u32, u32) {
    let ranks = u64::from(limits.ranks);
    // Enough threads for each to take one step.
    let (useful, max_blocks, max_threads) = match (algorithm, collective) {
        (Algorithm::OneShot, _) => (bytes.div_ceil(8), limits.push_blocks, FULL_BLOCK),
        (Algorithm::TwoShot, _) => (bytes.div_ceil(8 * ranks), limits.push_blocks, FULL_BLOCK),
        (Algorithm::DenseOneShot | Algorithm::DenseTwoShot, _) => {
            let tile = DenseMailbox::tile_bytes(algorithm.shots().unwrap_or(Shots::One), limits.ranks);
            let useful = bytes.div_ceil(tile.into()).saturating_mul(WARP.into());
            let is_small = useful <= u64::from(limits.push_blocks * FULL_BLOCK);
            (useful, if is_small { limits.push_blocks } else { limits.blocks }, FULL_BLOCK)
        }
        (Algorithm::Ring, _) => {
            ((bytes / if collective.has_two_shots() { ranks } else { 1 }).div_ceil(2), limits.blocks, FULL_BLOCK)
        }
        (_, Collective::AllReduce) => (
            bytes.div_ceil(32 * ranks),
            limits.blocks,
            if limits.on_one_gpu { row.one_gpu_threads } else { FULL_BLOCK },
        ),
        (_, Collective::AllToAll | Collective::Gather | Collective::Scatter) => {
            (bytes.div_ceil(128) * ranks, limits.blocks, FULL_BLOCK)
        }
        _ => (bytes.div_ceil(32), limits.blocks, FULL_BLOCK),
    };
    let useful = u32::try_from(useful).unwrap_or(u32::MAX);
    let fewest = if algorithm.is_dense() { 2 * WARP } else { SMALL_BLOCK };
    let blocks = options.blocks.unwrap_or(useful.div_ceil(options.threads.unwrap_or(fewest)).clamp(1, max_blocks));
    (blocks, options.threads.unwrap_or(useful.div_ceil(blocks).clamp(fewest, max_threads).next_multiple_of(WARP)))
}
