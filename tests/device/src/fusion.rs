//! Kernels that use hooks, fragments, group reductions, shared memory and the board.

use bytemuck::{Pod, Zeroable};
use symfuse_kernels::*;

/// One hooked call. Source `i` starts `i * source_step` elements after `from`, and likewise the destinations.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Hooked {
    pub from: SymPtr<u8>,
    pub to: SymPtr<u8>,
    /// Counts the hooks' calls: a word for each element of each source, and then one for each result.
    pub calls: SymPtr<u32>,
    pub source_step: u64,
    pub destination_step: u64,
    pub sources: u32,
    pub destinations: u32,
    pub count: u64,
}

#[inline(always)]
unsafe fn hooked<T: Element, U: Element>(
    group: impl Coop,
    call: Hooked,
    op: impl Op<T::Wide>,
    before: impl Fn(T::Wide, u32, u64) -> T::Wide,
    after: impl Fn(T::Wide, u64) -> U::Wide,
) {
    let tally = |row: u32, index: u64| *call.calls.add(u64::from(row) * call.count + index).local() += 1;
    let counted = hooks(op)
        .before(|value, source, index| {
            tally(source, index);
            before(value, source, index)
        })
        .after(|value, index| {
            tally(call.sources, index);
            after(value, index)
        });
    let sources = strided(call.from.local().cast::<T>(), call.source_step, call.sources);
    let destinations = strided(call.to.local().cast::<U>(), call.destination_step, call.destinations);
    lsa_reduce_map_copy(group, sources, destinations, counted, call.count);
}

macro_rules! float_hooks {
    ($($name:ident: $group:expr, $from:ty => $to:ty;)*) => {kernel! {$(
        #[max_threads(256)]
        pub unsafe fn $name(_comm: DevComm, call: Hooked) {
            let before = |value: f32, source: u32, index: u64| value * (source + 1) as f32 + (index % 3) as f32;
            hooked::<$from, $to>($group, call, Sum, before, |sum, index| sum * 0.3 - (index % 5) as f32);
        }
    )*}};
}

float_hooks! {
    hooked_f32: Block::this(), f32 => f32;
    hooked_f16_to_bf16: Block::this().unroll::<4>(), f16 => bf16;
    hooked_f32_to_e4m3: Block::this().unroll::<4>(), f32 => F8E4M3;
    hooked_bf16_to_e5m2: Block::this().unroll::<2>(), bf16 => F8E5M2;
    hooked_e4m3_to_f32: Block::this().unroll::<2>(), F8E4M3 => f32;
}

/// Depends on the order and on the shape of the tree.
pub fn entangle(a: u32, b: u32) -> u32 {
    a.rotate_left(5).wrapping_mul(31) ^ b
}

kernel! {
    /// The operator panics on a zero, which no source has.
    #[max_threads(256)]
    pub unsafe fn hooked_u8_to_i64(_comm: DevComm, call: Hooked) {
        let after = |value: u8, index: u64| (i64::from(value) << 40) - index as i64;
        hooked::<u8, i64>(Block::this().unroll::<2>(), call, |a: u8, b: u8| a % b + 1, |value, _, _| value, after);
    }

    #[max_threads(512)]
    pub unsafe fn without_hooks(comm: DevComm, from: SymPtr<f32>, to: SymPtr<f32>, count: u64) {
        lsa_reduce_sum_copy(Block::this(), from.over(&comm), to.over(&comm), count);
    }

    #[max_threads(512)]
    pub unsafe fn with_unused_hooks(comm: DevComm, from: SymPtr<f32>, to: SymPtr<f32>, count: u64) {
        lsa_reduce_map_copy(Block::this(), from.over(&comm), to.over(&comm), hooks(Sum), count);
    }

    /// Each thread stores what its tile of 8, its warp, its span of up to 3 warps and its block make of their indices.
    pub unsafe fn group_reductions(_comm: DevComm, results: SymPtr<[u32; 5]>) {
        let (block, warp) = (Block::this(), Warp::this());
        let (own, span) = (block.thread_rank(), WarpSpan::new(warp.index() / 3 * 3, 3, warp.index() / 3));
        let [tile, warp] = [Tile::<8>::this().reduce(own, entangle), warp.unroll::<4>().reduce(own, entangle)];
        let span = span.reduce(own, entangle);
        let [whole, count] = block.reduce([own, 1], |a, b| [entangle(a[0], b[0]), a[1] + b[1]]);
        results.add(own.into()).local().write([tile, warp, span, whole, count]);
    }

    /// Each block reverses its own `count` words, through shared memory.
    pub unsafe fn reverse(_comm: DevComm, data: SymPtr<u32>, count: u32) {
        let block = Block::this();
        let (own, shared) = (data.add((block.index() * count).into()).local(), block.shared::<u32>());
        lsa_copy(block.unroll::<2>(), own, shared, count);
        block.sync();
        for index in (block.thread_rank()..count).step_by(block.size() as usize) {
            own.add(index as usize).write(shared.add((count - 1 - index) as usize).read());
        }
    }

    /// Sums a row over all ranks, and stores its distance from the largest sum, doubled. It takes one block.
    #[max_threads(256)]
    pub unsafe fn below_the_peak(comm: DevComm, row: SymPtr<bf16>, out: SymPtr<f32>, count: u32) -> Result<(), Timeout> {
        let block = Block::this();
        let start = block.thread_rank() * FRAGMENT_LEN as u32;
        let (own, mut barrier) = (count.saturating_sub(start), LsaBarrier::open(block, &comm, 0));
        barrier.sync()?;
        let sums = Fragment::<bf16>::reduce(row.over(&comm), start.into(), own, Sum);
        let peak = block.reduce(sums.into_iter().fold(0.0, f32::max), f32::max);
        let below = Fragment::<f32>::narrow(sums.map(|sum| peak - sum));
        (below + below).store(out.add(start.into()).local(), own);
        barrier.sync()
    }

    /// Block `i` posts to slot `i + shift`, and stores the sum of the first `slots` from `shift` on.
    pub unsafe fn board_sums(comm: DevComm, sums: SymPtr<u64>, value: u64, shift: u32, slots: u32) -> Result<(), Timeout> {
        let (block, board) = (Block::this(), Board::open(&comm));
        if block.thread_rank() == 0 {
            board.post(block.index() + shift, value * u64::from(block.index() + 1));
            let sum = (shift..shift + slots).map(|slot| board.read::<u64>(slot)).sum::<Result<u64, _>>()?;
            sums.add(block.index().into()).local().write(sum);
        }
        Ok(())
    }
}
