//! Buffers that peers cannot reach, which each rank lays out as it likes.

use std::time::Duration;

use fastrand::Rng;
use symfuse::{
    Algorithm, Collective, CollectiveOptions, Collectives, Communicator, ElementType, Input, Output, RawCall, ReduceOp,
    Result, SymBuffer, bf16,
};
use symfuse_support::operation::{Combine, Operation};
use symfuse_support::reference::Scalar;

use crate::common::cases::awkward;
use crate::common::checker::{COLLECTIVES, small};
use crate::common::harness::{BOTH, CPU, Outcome, Suite, Target, assert_error, tests};

pub fn register(suite: &mut Suite) {
    tests!(suite, BOTH, ranks_may_differ_in_alignment_and_place, staged_raw_calls_may_overlap_by_whole_chunks);
    tests!(suite, CPU, odd_teams_and_options_work, a_window_does_not_pair_with_a_plain_buffer);
}

/// All of one rank's buffers are in `memory`, with `send` in the first half unless it is in place.
struct Rank<'a> {
    comm: &'a Communicator,
    on: Collectives,
    memory: SymBuffer<bf16>,
    count: usize,
}

impl<'a> Rank<'a> {
    fn new(comm: &'a Communicator, options: CollectiveOptions, count: usize) -> Result<Self> {
        let memory = comm.alloc(2 * (count * comm.size() as usize + 16).next_multiple_of(8))?;
        Ok(Self { comm, on: Collectives::new(comm, &options)?, memory, count })
    }

    /// The root and the ranks' layouts move on with `turn`. Raw addresses are passed as C does, with no word of being in place.
    fn check(&mut self, operation: Operation, turn: usize, is_raw: bool) -> Result<()> {
        let (Self { comm, on, memory, count }, kind) = (self, operation.kind);
        let (own, ranks, half) = (comm.rank() as usize, comm.size() as usize, memory.len() / 2);
        let (operation, place) =
            (Operation { root: (turn / 2 % ranks) as u32, ..operation }, [comm.rank(), comm.size()]);
        let (skews, in_place) = [([0, 0], false), ([0, 3], true), ([5, 2], false), ([0, 0], true)][(own + turn) % 4];
        let (in_place, [sent, received]) = (in_place && kind.works_in_place(), kind.chunks(ranks).map(|n| n * *count));
        let start = half + skews[1];
        let [from, to] =
            if in_place { kind.starts_in_place(own, ranks).map(|at| start + at * *count) } else { [skews[0], start] };

        let rng = &mut Rng::with_seed(turn as u64);
        let mut draw = |len: usize| Vec::from_iter((0..len).map(|_| awkward::<bf16>(rng)));
        let (inputs, mut image) = (Vec::from_iter((0..ranks).map(|_| draw(sent))), draw(2 * half));
        image[from..from + sent].copy_from_slice(&inputs[own]);
        memory.write(&image)?;
        if is_raw {
            let at = |index: usize| memory.address() + 2 * index as u64;
            // SAFETY: both are in `memory`, which only this stream uses.
            let (send, recv) = unsafe { (Input::<bf16>::from_raw(at(from), sent), Output::from_raw(at(to), received)) };
            operation.call(on, place, Some(send), recv)
        } else if in_place {
            operation.call(on, place, None, memory.slice_mut(start..start + sent.max(received))?.staged().into())
        } else {
            let (send, recv) = memory.slice_mut(from..to + received)?.split_at(to - from)?;
            operation.call(on, place, Some(send.as_view().slice(..sent)?.staged().into()), recv.staged().into())
        }?;
        let result = operation.expected(&inputs, own).unwrap_or_default();
        image[to..to + result.len()].copy_from_slice(&result);
        let is_same = |(a, b): (&bf16, &bf16)| a.to_bits() == b.to_bits() || kind.reduces() && a.matches(*b);
        let wrong = memory.read()?.iter().zip(&image).position(|pair| !is_same(pair));
        assert_eq!(
            wrong,
            None,
            "{operation:?} by {:?}, turn {turn}, raw {is_raw}, rank {own} of {ranks}",
            on.algorithm()
        );
        Ok(())
    }
}

fn operations() -> impl Iterator<Item = Operation> {
    let sums = COLLECTIVES.into_iter().map(|kind| kind.summing());
    sums.clone()
        .chain(sums.filter(|sum| sum.kind.reduces()).map(|sum| Operation { combine: Combine::PreMulSum, ..sum }))
}

fn ranks_may_differ_in_alignment_and_place(target: Target) -> Outcome {
    use Algorithm::*;
    // With whole tiles, only the ranks that are aligned take the quick way.
    for (ranks, algorithm, count) in [
        (3, Lsa, 37),
        (3, DenseTwoShot, 1000),
        (4, DenseOneShot, 256),
        (2, DenseTwoShot, 1024),
        (3, Pull, 2501),
        (2, Pull, 4096),
    ] {
        target.world(ranks)?.each(|comm| {
            let mut rank = Rank::new(comm, small(target, algorithm), count)?;
            for (operation, turn) in operations().flat_map(|operation| (0..4).map(move |turn| (operation, turn))) {
                [false, true].into_iter().try_for_each(|is_raw| rank.check(operation, turn, is_raw))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// With the least staging memory. On 34 ranks a warp has more peers than lanes.
fn odd_teams_and_options_work(target: Target) -> Outcome {
    use Algorithm::*;
    for (ranks, algorithm, blocks, threads, count) in [
        (1, Ring, 3, 1, 3000),
        (2, Ring, 200, 1, 700),
        (3, Ring, 1, 1000, 300),
        (5, Ring, 2, 100, 1500),
        (6, DenseOneShot, 3, 33, 700),
        (7, DenseTwoShot, 1, 1, 2000),
        (9, Ring, 1, 64, 1300),
        (34, Ring, 1, 1, 20),
    ] {
        target.world(ranks)?.each(|comm| {
            let options = CollectiveOptions::new().algorithm(algorithm).staging_bytes(ranks << 11);
            let mut rank = Rank::new(comm, options.blocks(blocks).block_threads(threads), count)?;
            (0..).zip(operations()).try_for_each(|(turn, operation)| rank.check(operation, 3 * turn, false))
        })?;
    }
    Ok(())
}

fn a_window_does_not_pair_with_a_plain_buffer(target: Target) -> Outcome {
    for (kind, algorithm) in
        COLLECTIVES.into_iter().flat_map(|kind| [Algorithm::Lsa, Algorithm::Pull].map(|by| (kind, by)))
    {
        target.new_world(2, Duration::from_secs(3600))?.each(|comm| {
            let (on, [sent, received]) = (Collectives::new(comm, &small(target, algorithm))?, kind.chunks(2));
            let (send, mut recv) = (comm.alloc::<f32>(8 * sent)?, comm.alloc::<f32>(8 * received)?);
            let (send, recv) = (send.slice(..)?, recv.slice_mut(..)?);
            let (send, recv) = if comm.rank() == 1 { (send.staged(), recv.staged()) } else { (send, recv) };
            let outcome = kind.summing().call(&on, [comm.rank(), 2], Some(send.into()), recv.into());
            assert_error(outcome.and(comm.synchronize()), &["disagree on the buffer"]);
            Ok(())
        })?;
    }
    Ok(())
}

/// All ranks but 1 pass one address twice. The larger count takes several rounds or turns.
fn staged_raw_calls_may_overlap_by_whole_chunks(target: Target) -> Outcome {
    target.world(3)?.each(|comm| {
        let (own, value) = (comm.rank() as usize, |rank: usize, index: usize| (rank << 20 | index) as u32);
        for (algorithm, count) in [Algorithm::OneShot, Algorithm::Ring].into_iter().flat_map(|it| [(it, 7), (it, 3001)])
        {
            let (on, mut data) = (Collectives::new(comm, &small(target, algorithm))?, comm.alloc::<u32>(6 * count)?);
            let results: [(_, _, &dyn Fn(usize) -> u32); 3] = [
                (Collective::AllToAll, 3, &|index| value(index / count, own * count + index % count)),
                (Collective::AllGather, 3, &|index| value(index / count, index % count)),
                (Collective::ReduceScatter, 1, &|index| (0..3).map(|rank| value(rank, own * count + index)).sum()),
            ];
            for (collective, chunks, right) in results {
                data.write(&Vec::from_iter((0..6 * count).map(|index| value(own, index))))?;
                let start = if own == 1 { 3 * count } else { 0 };
                let (send, recv) = (data.address(), data.address() + 4 * start as u64);
                let (element, op) = (ElementType::U32, ReduceOp::Sum);
                let call =
                    RawCall { collective, send, recv, count, element, op, scalar: None, root: 0, is_staged: true };
                // SAFETY: both are in `data`, which only this stream uses.
                unsafe { on.on_stream(None).raw(call) }?;
                let found = data.slice(start..start + chunks * count)?.read()?;
                assert!(
                    found.into_iter().eq((0..chunks * count).map(right)),
                    "{algorithm:?} {collective:?} of {count}"
                );
            }
        }
        comm.host_barrier()
    })?;
    Ok(())
}
