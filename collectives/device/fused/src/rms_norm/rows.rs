//! The entries for many tokens. A block takes whole rows, several at a time, and each of a row's
//! warps takes a run of neighbouring segments.

use core::ops::Range;

use symfuse_kernels::{
    Block, Coop, DevComm, LsaBarrier, Timeout, Warp, WarpSpan, await_earlier_kernels, let_next_kernel_start,
    lsa_reduce_sum,
};

use super::Norm;
use super::run::{Half, LANES, Run, SEGMENT, Totals};
use crate::THREADS;

/// The most segments of a row that one warp holds.
pub const SEGMENTS_PER_WARP: u32 = 8;
/// The shared memory of a block that takes whole rows: each warp has totals for its segments of two rows.
pub const ROW_SHARED_BYTES: u32 = THREADS / LANES * 2 * SEGMENTS_PER_WARP * size_of::<Totals>() as u32;

/// Each rank sums a share of the block's tokens into its own memory, from where all ranks load it.
///
/// No barrier ends it. The input is free after the second, and only this entry writes `sums`, after
/// its first has shown that the peers' earlier kernels have ended.
#[inline(always)]
pub unsafe fn pulled<T: Half, const ALIGNED: bool>(comm: &DevComm, norm: Norm) -> Result<(), Timeout> {
    let (block, team, tokens) = (Block::this(), comm.lsa_team(), own_tokens(&norm));
    let (ranks, share, warps) = (team.size().max(1), norm.share.max(1), row_warps(&norm));
    let start_of_run = |run: u32| norm.start_of_run(run, warps, norm.per_warp);
    // The blocks' first shares are on different ranks, so that all links are used.
    let first_owner = block.index() % ranks;
    let (own, runs) = ((team.rank() + ranks - first_owner) % ranks, (tokens.end - tokens.start) * warps);
    let [start, end] = [own, own + 1].map(|index| start_of_run(runs.min(index * share)));
    let input = norm.input.cast::<T>().add(u64::from(tokens.start) * u64::from(norm.hidden) + u64::from(start));
    let sums = norm.sums.cast::<T>().add(u64::from(block.index() * share * norm.per_warp * SEGMENT));
    // SAFETY: the shares are disjoint, and the barrier is between their stores and their loads.
    unsafe {
        let mut barrier = LsaBarrier::meet_peers(Block::this(), comm)?;
        lsa_reduce_sum(block, input.over(team), sums.local(), end - start);
        barrier.sync()?;
        drop(barrier);
        normalise::<T, ALIGNED, _>(
            &norm,
            tokens,
            || (),
            #[inline(always)]
            |run, start| {
                let ahead = first_owner + run / share;
                let in_share = start - start_of_run(run / share * share);
                [sums.peer(team, ahead.min(ahead.wrapping_sub(ranks))).wrapping_add(in_share as usize)]
            },
        );
    }
    Ok(())
}

/// With two ranks, loading the peer's whole input takes no more of the link than sharing the sums out.
#[inline(always)]
pub unsafe fn paired<T: Half, const ALIGNED: bool>(comm: &DevComm, norm: Norm) -> Result<(), Timeout> {
    let tokens = own_tokens(&norm);
    let input = norm.input.cast::<T>().add(u64::from(tokens.start) * u64::from(norm.hidden));
    let inputs = [0, 1].map(|rank| input.peer(comm, rank));
    // SAFETY: the blocks' tokens are disjoint, and the barriers fence the inputs off from the peer's other kernels.
    unsafe {
        let mut barrier = LsaBarrier::meet_peers(Block::this(), comm)?;
        normalise::<T, ALIGNED, _>(
            &norm,
            tokens,
            || (),
            |_, start| inputs.map(|input| input.wrapping_add(start as usize)),
        );
        barrier.sync()
    }
}

/// The input is the sum already.
#[inline(always)]
pub unsafe fn local<T: Half, const ALIGNED: bool>(comm: &DevComm, norm: Norm) -> Result<(), Timeout> {
    let tokens = own_tokens(&norm);
    let input = norm.input.cast::<T>().add(u64::from(tokens.start) * u64::from(norm.hidden)).local();
    // SAFETY: the blocks' tokens are disjoint, each thread waits before its first load, and none waits for a peer.
    unsafe {
        let wait = || {
            await_earlier_kernels(comm);
            if comm.allows_overlap() {
                let_next_kernel_start();
            }
        };
        normalise::<T, ALIGNED, _>(&norm, tokens, wait, |_, start| [input.wrapping_add(start as usize)]);
    }
    Ok(())
}

/// Shows the compiler that it is a power of two, which turns divisions into shifts.
#[inline(always)]
fn row_warps(norm: &Norm) -> u32 {
    1 << (norm.row_warps.trailing_zeros() % 8)
}

#[inline(always)]
pub fn own_tokens(norm: &Norm) -> Range<u32> {
    let start = norm.tokens.min(Block::this().index() * norm.per_block);
    start..norm.tokens.min(start + norm.per_block)
}

/// `sums_of` finds a run's sums, or two parts of them, from its index and its first element, both
/// counted from the first of `tokens`. `before_loads` runs once the first addresses are known.
#[inline(always)]
pub unsafe fn normalise<T: Half, const ALIGNED: bool, const PARTS: usize>(
    norm: &Norm,
    tokens: Range<u32>,
    before_loads: impl Fn(),
    sums_of: impl Fn(u32, u32) -> [*mut T; PARTS],
) {
    // SAFETY: the same contract.
    unsafe {
        match norm.per_warp {
            // It never is, and saying so drops the code for partial warps.
            _ if Warp::this().size() != LANES => {}
            2 => in_runs_of::<T, ALIGNED, PARTS, 2>(norm, tokens, before_loads, sums_of),
            4 => in_runs_of::<T, ALIGNED, PARTS, 4>(norm, tokens, before_loads, sums_of),
            _ => in_runs_of::<T, ALIGNED, PARTS, { SEGMENTS_PER_WARP as usize }>(norm, tokens, before_loads, sums_of),
        }
    }
}

#[inline(always)]
unsafe fn in_runs_of<T: Half, const ALIGNED: bool, const PARTS: usize, const N: usize>(
    norm: &Norm,
    tokens: Range<u32>,
    before_loads: impl Fn(),
    sums_of: impl Fn(u32, u32) -> [*mut T; PARTS],
) {
    // Shorter runs leave registers for the weight and the next row.
    let looks_ahead = N < SEGMENTS_PER_WARP as usize;
    let (warp, warps) = (Warp::this(), row_warps(norm));
    let (span_index, spans) = (warp.index() / warps, Block::this().size() / LANES / warps);
    let (span, first) = (WarpSpan::new(span_index * warps, warps, span_index), warp.index() % warps * N as u32);
    let mut run = Run::<T, ALIGNED, N>::new(norm, tokens.start + span_index, first);
    if run.token >= tokens.end {
        return;
    }
    // SAFETY: the tokens exist, and the whole span is here. Rows use two sets of totals in turn, so
    // that each needs one sync.
    unsafe {
        let (start, own) = (tokens.start, warp.index() % warps);
        let sums = |token: u32| sums_of((token - start) * warps + own, (token - start) * norm.hidden + first * SEGMENT);
        before_loads();
        let (mut loaded, mut turn) = ((run.load_parts(sums(run.token)), run.residual()), 0);
        let kept_weight = if looks_ahead { run.weight() } else { loaded.1 };
        loop {
            let (row, next) = (run.add(loaded.0, loaded.1), run.after(spans));
            if looks_ahead && next.token < tokens.end {
                loaded = (next.load_parts(sums(next.token)), next.residual());
            }
            let weight = if looks_ahead { kept_weight } else { run.weight() };
            let totals = Block::this().shared::<Totals>().add(((2 * span_index + turn) * warps) as usize * N);
            let own = run.measure(row, weight);
            if warp.thread_rank() == 0 {
                totals.add(first as usize).cast::<[Totals; N]>().write(own);
            }
            span.sync();
            run.finish(row, weight, run.gather(|segment| totals.add(segment as usize).read()));
            if next.token >= tokens.end {
                return;
            }
            if !looks_ahead {
                loaded = (next.load_parts(sums(next.token)), next.residual());
            }
            (run, turn) = (next, turn ^ 1);
        }
    }
}
