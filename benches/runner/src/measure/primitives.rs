//! One call of a primitive per block of the grid, launched by rank 0 on all ranks' windows.

use anyhow::{Result, ensure};
use symfuse::kernels::{Kernel, Team};
use symfuse::{Function, Grid, SymBuffer, World};
use symfuse_benchmark_kernels::{self as kernels, CallArgs};
use symfuse_harness::timing;
use symfuse_support::cpp::{CppModule, arguments};

use super::nccl::RIVALS;
use super::pattern::{PTX, Patterns};
use crate::cases::Primitive::{self, *};
use crate::cases::{Cell, ELEMENTS, LINKED_LAYOUTS, Layout, row};
use crate::results::PrimitiveCall;

const THREADS: u32 = 512;
/// One for each element at the default unroll, the same at half of it, and the bulk copy.
const KERNELS: [&[Kernel<CallArgs>]; 3] = [
    &[kernels::sum_copy_f32, kernels::sum_copy_bf16, kernels::sum_copy_e4m3, kernels::sum_copy_i8],
    &[kernels::lean_f32, kernels::lean_bf16, kernels::lean_e4m3, kernels::lean_i8],
    &[kernels::bulk_copy],
];

struct Rank {
    patterns: Patterns,
    send: SymBuffer<u8>,
    recv: SymBuffer<u8>,
    /// In the order of [`KERNELS`].
    functions: Vec<Function<CallArgs>>,
}

fn contenders(cell: Cell) -> Vec<Primitive> {
    if LINKED_LAYOUTS.contains(&cell.layout) {
        return vec![Symfuse, SymfuseLinked, NcclDefaultUnroll];
    }
    let bulk = (cell.sources == 1 && cell.layout != Layout::Skewed).then_some(SymfuseBulk);
    [Symfuse, SymfuseHalfUnroll, NcclHalfUnroll, NcclDefaultUnroll, NcclDoubleUnroll].into_iter().chain(bulk).collect()
}

pub fn measure(world: &World, layouts: &[Layout]) -> Result<Vec<PrimitiveCall>> {
    let multiprocessors = symfuse::gpus()?[0].multiprocessors;
    // The blocks, and the bytes of each.
    let grid = |layout| match layout {
        Layout::Aligned | Layout::Skewed => (16, 8 << 20),
        Layout::FullGrid => (4 * multiprocessors, 256 << 10),
        Layout::Medium => (16, 1 << 20),
        Layout::MediumWideGrid => (256, 64 << 10),
    };
    let bytes = layouts.iter().copied().map(grid).map(|(blocks, share)| blocks as usize * share).fold(0, usize::max);
    let cpp = [CppModule::load(&world.ranks()[0], RIVALS)?, CppModule::load(&world.ranks()[0], "linked.fatbin")?];
    let ranks = world.each(|comm| {
        let (patterns, send, recv) = (Patterns::new(comm)?, comm.alloc(bytes)?, comm.alloc(bytes + 16)?);
        let functions = KERNELS.concat().into_iter().map(|kernel| comm.load(kernel, PTX)).collect::<Result<_, _>>()?;
        Ok(Rank { patterns, send, recv, functions })
    })?;

    let mut calls = Vec::new();
    for element in ELEMENTS {
        for (Rank { patterns, send, .. }, own) in ranks.iter().zip(0..) {
            // SAFETY: the buffer is the rank's, and no kernel is running.
            unsafe { patterns.write(patterns.sums(element, send.sym_ptr().local() as u64, bytes, own..own + 1)) }?;
        }
        for cell in layouts.iter().flat_map(|&layout| row(layout, element)) {
            for kernel in contenders(cell) {
                calls.push(time(world, &ranks, &cpp, cell, kernel, grid(cell.layout))?);
            }
        }
    }
    Ok(calls)
}

fn time(
    world: &World,
    ranks: &[Rank],
    [nccl, linked]: &[CppModule; 2],
    cell @ Cell { layout, element, sources, destinations }: Cell,
    kernel: Primitive,
    (blocks, share_bytes): (u32, usize),
) -> Result<PrimitiveCall> {
    let ([from, to], data_type) = ([sources, destinations].map(|size| Team::new(size, 0, 1)), element.data_type());
    let (skew, calls) = if layout == Layout::Skewed { (data_type.bytes as u64, 1) } else { (0, 4) };
    let share = if kernel == SymfuseBulk { share_bytes } else { share_bytes / data_type.bytes };
    let in_cpp = |module: &CppModule, packs: &str| module.kernel(&format!("sum_copy_{}{packs}", data_type.name));
    let (ours, in_cpp) = match kernel {
        Symfuse => (element as usize, None),
        SymfuseHalfUnroll => (ELEMENTS.len() + element as usize, None),
        SymfuseBulk => (2 * ELEMENTS.len(), None),
        SymfuseLinked => (0, Some(in_cpp(linked, "")?)),
        NcclHalfUnroll => (0, Some(in_cpp(nccl, "_2")?)),
        NcclDefaultUnroll => (0, Some(in_cpp(nccl, "_4")?)),
        NcclDoubleUnroll => (0, Some(in_cpp(nccl, "_8")?)),
    };

    let outcomes = world.each_with(ranks, |comm, Rank { patterns, send, recv, functions }| {
        let output = recv.sym_ptr().add(skew);
        let bytes = if comm.rank() < destinations { blocks as usize * share_bytes } else { 0 };
        let sums = patterns.sums(element, output.local() as u64, bytes, 0..sources);
        // SAFETY: the shares are in the buffers, and the timing's host barriers keep the ranks' kernels apart.
        unsafe {
            patterns.poison(sums)?;
            let samples = timing::in_graph(comm, calls, &mut || match &in_cpp {
                _ if comm.rank() > 0 => Ok(()),
                Some(in_cpp) => {
                    // Each is an `ncclSymPtr`.
                    let [send, recv] = [(send, 0), (recv, skew)].map(|(it, at)| [it.nccl_window().unwrap_or(0), at]);
                    in_cpp.launch(comm, blocks, THREADS, arguments!(send, from, recv, to, share))
                }
                None => {
                    let args = (send.sym_ptr(), from, output, to, share as u64);
                    functions[ours].launch(&patterns.dev_comm, Grid::new(blocks, THREADS), args)
                }
            })?;
            Ok((samples, patterns.are_right(sums)?))
        }
    })?;
    let (samples, right): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
    ensure!(!right.contains(&false), "{kernel:?} gave a wrong result in {cell:?}");
    let bytes = u64::from((sources + destinations) * blocks) * share_bytes as u64;
    Ok(PrimitiveCall { cell, kernel, bytes, micros: timing::summarise(&samples[..1]) })
}
