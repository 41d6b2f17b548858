//! One call of a building block per block of the grid, launched by rank 0 on all ranks' windows.

use anyhow::{Result, ensure};
use symfuse::kernels::{Kernel, Team};
use symfuse::{Function, Grid, SymBuffer, World};
use symfuse_benchmark_kernels::{self as kernels, CallArgs};

use crate::pattern::{Element, Patterns, Sums};
use crate::results::{BlockCall, BlockKernel, Cell, Layout, Results};
use crate::rivals::{self, CppModule, arguments};
use crate::{PTX, timing};

pub const RANKS: u32 = 8;
/// The numbers of sources and of destinations.
pub const SHAPES: [(u32, u32); 6] = [(1, 1), (2, 1), (6, 1), (8, 1), (1, 8), (8, 8)];
/// In these a buffer is more than twice the L2 cache.
pub const LAYOUTS: [Layout; 3] = [Layout::Aligned, Layout::FullGrid, Layout::Skewed];
/// In these a linked call is compared with an inlined one.
pub const LINKED_LAYOUTS: [Layout; 2] = [Layout::Medium, Layout::MediumWideGrid];
const THREADS: u32 = 512;
/// One for each element at the default unroll, the same at half of it, and the bulk copy.
const KERNELS: [Kernel<CallArgs>; 9] = [
    kernels::sum_copy_f32,
    kernels::sum_copy_bf16,
    kernels::sum_copy_e4m3,
    kernels::sum_copy_i8,
    kernels::lean_f32,
    kernels::lean_bf16,
    kernels::lean_e4m3,
    kernels::lean_i8,
    kernels::bulk_copy,
];

struct Rank {
    patterns: Patterns,
    send: SymBuffer<u8>,
    recv: SymBuffer<u8>,
    /// As in [`KERNELS`].
    functions: Vec<Function<CallArgs>>,
}

/// The blocks, and the bytes of each.
fn grid(layout: Layout, multiprocessors: u32) -> (u32, usize) {
    match layout {
        Layout::Aligned | Layout::Skewed => (16, 8 << 20),
        Layout::FullGrid => (4 * multiprocessors, 256 << 10),
        Layout::Medium => (16, 1 << 20),
        Layout::MediumWideGrid => (256, 64 << 10),
    }
}

fn contenders(cell: Cell) -> Vec<BlockKernel> {
    use BlockKernel::*;
    if LINKED_LAYOUTS.contains(&cell.layout) {
        return vec![Symfuse, SymfuseLinked, NcclDefaultUnroll];
    }
    let bulk = (cell.sources == 1 && cell.layout != Layout::Skewed).then_some(SymfuseBulk);
    [Symfuse, SymfuseHalfUnroll, NcclHalfUnroll, NcclDefaultUnroll, NcclDoubleUnroll].into_iter().chain(bulk).collect()
}

/// The cells of one element in one layout.
pub fn row(layout: Layout, element: Element) -> [Cell; 6] {
    SHAPES.map(|(sources, destinations)| Cell { layout, element, sources, destinations })
}

pub fn measure(world: &World, layouts: &[Layout], results: &mut Results) -> Result<()> {
    let multiprocessors = symfuse::gpus()?[0].multiprocessors;
    let grids = layouts.iter().map(|&layout| grid(layout, multiprocessors));
    let bytes = grids.map(|(blocks, share)| blocks as usize * share).fold(0, usize::max);

    let cpp = [rivals::load_kernels(&world.ranks()[0])?, CppModule::load(&world.ranks()[0], "linked.fatbin")?];
    let ranks = world.each(|comm| {
        Ok(Rank {
            patterns: Patterns::new(comm)?,
            send: comm.alloc(bytes)?,
            recv: comm.alloc(bytes + 16)?,
            functions: KERNELS.into_iter().map(|kernel| comm.load(kernel, PTX)).collect::<Result<_, _>>()?,
        })
    })?;

    for element in Element::ALL {
        for (rank, own) in ranks.iter().zip(0..) {
            let input = Sums {
                address: rank.send.sym_ptr().local() as u64,
                first: 0,
                count: bytes / element.bytes(),
                of: own..own + 1,
            };
            // SAFETY: the buffer is the rank's, and no kernel is running.
            unsafe { rank.patterns.write(element, &input) }?;
        }
        for cell in layouts.iter().flat_map(|&layout| row(layout, element)) {
            for kernel in contenders(cell) {
                results.blocks.push(time(world, &ranks, &cpp, cell, kernel, grid(cell.layout, multiprocessors))?);
            }
        }
    }
    Ok(())
}

fn time(
    world: &World,
    ranks: &[Rank],
    [nccl, linked]: &[CppModule; 2],
    cell: Cell,
    kernel: BlockKernel,
    (blocks, share_bytes): (u32, usize),
) -> Result<BlockCall> {
    let Cell { layout, element, sources, destinations } = cell;
    let [from, to] = [sources, destinations].map(|size| Team::new(size, 0, 1));
    let (share, skew) = (share_bytes / element.bytes(), if layout == Layout::Skewed { element.bytes() } else { 0 });
    let nccl_with = |packs: u32| nccl.kernel(&format!("sum_copy_{}_{packs}", element.name()));
    let in_cpp = match kernel {
        BlockKernel::NcclHalfUnroll => Some(nccl_with(2)?),
        BlockKernel::NcclDefaultUnroll => Some(nccl_with(4)?),
        BlockKernel::NcclDoubleUnroll => Some(nccl_with(8)?),
        BlockKernel::SymfuseLinked => Some(linked.kernel(&format!("sum_copy_{}", element.name()))?),
        _ => None,
    };
    let (ours, our_share) = match kernel {
        BlockKernel::SymfuseBulk => (KERNELS.len() - 1, share_bytes),
        BlockKernel::SymfuseHalfUnroll => (Element::ALL.len() + element as usize, share),
        _ => (element as usize, share),
    };

    let outcomes = world.each_with(ranks, |comm, Rank { patterns, send, recv, functions }| {
        let output = recv.sym_ptr().add(skew as u64);
        let count = if comm.rank() < destinations { blocks as usize * share } else { 0 };
        let sums = Sums { address: output.local() as u64, first: 0, count, of: 0..sources };
        // SAFETY: the shares are in the buffers, and the timing's host barriers keep the ranks' kernels apart.
        unsafe {
            patterns.poison(element, &sums)?;
            let samples = timing::in_graph(comm, if layout == Layout::Skewed { 1 } else { 4 }, || match &in_cpp {
                _ if comm.rank() > 0 => Ok(()),
                Some(in_cpp) => {
                    let [send, recv] = [rivals::sym_ptr(send, 0), rivals::sym_ptr(recv, skew)];
                    in_cpp.launch(comm, blocks, THREADS, arguments!(send, from, recv, to, share))
                }
                None => {
                    let args = (send.sym_ptr(), from, output, to, our_share as u64);
                    functions[ours].launch(&patterns.dev_comm, Grid::new(blocks, THREADS), args)
                }
            })?;
            Ok((samples, patterns.are_right(element, &sums)?))
        }
    })?;
    let (samples, right): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
    ensure!(!right.contains(&false), "{kernel:?} gave a wrong result in {cell:?}");
    let bytes = u64::from((sources + destinations) * blocks) * share_bytes as u64;
    Ok(BlockCall { cell, kernel, bytes, micros: timing::summarise(&samples[..1]) })
}
