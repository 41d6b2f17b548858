//! Timing and checking one size.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::Context;
use fastrand::Rng;
use symfuse::{Algorithm, CollectiveOptions, Collectives, Error, Plan, ReduceOp, Result, SymBuffer, World};

use super::Args;
use super::clock::{Span, timed};
use super::values::Average;
use crate::operation::{Combine, Kind, Operation};
use crate::reference::Scalar;

/// Checked on both sides of each output. It keeps the buffers' alignment.
const GUARD_BYTES: usize = 512;

pub struct Timing {
    /// Per call, over the ranks as `-a` says.
    pub micros: f64,
    /// The part of it that enqueueing took.
    pub cpu_micros: f64,
    pub nccl_micros: Option<f64>,
    /// Over all ranks and checked calls; `None` if there were no checks.
    pub wrong: Option<u64>,
}

/// One call's shape.
#[derive(Clone, Copy)]
pub struct Case {
    pub operation: Operation,
    /// The elements in a block.
    pub count: usize,
    pub in_place: bool,
}

impl Case {
    /// The lengths of `send` and of `recv`, which in place is the one buffer.
    fn lengths(self, ranks: usize) -> [usize; 2] {
        let [send, recv] = self.operation.kind.blocks(ranks).map(|blocks| blocks * self.count);
        [send, if self.in_place { send.max(recv) } else { recv }]
    }
}

struct Rank<T> {
    send: SymBuffer<T>,
    recv: SymBuffer<T>,
    /// Ours, then NCCL's if it is compared.
    contenders: Vec<Collectives>,
    /// This rank, and how many there are.
    place: [u32; 2],
    is_staged: bool,
    /// For adding up the figures of a launcher's processes.
    tally: Option<(Collectives, SymBuffer<u64>)>,
}

impl<T: Scalar> Rank<T> {
    fn call(&mut self, contender: usize, case: Case, first: usize) -> Result<()> {
        let [sent, received] = case.lengths(self.place[1] as usize);
        let (send, recv) = (self.send.slice(first..first + sent)?, self.recv.slice_mut(first..first + received)?);
        let (send, recv) = if self.is_staged { (send.staged(), recv.staged()) } else { (send, recv) };
        case.operation.call(&self.contenders[contender], self.place, (!case.in_place).then(|| send.into()), recv.into())
    }
}

pub struct Bench<'a, T> {
    world: &'a World,
    args: &'a Args,
    ranks: Vec<Rank<T>>,
    /// The part of the buffers that calls use.
    span: Range<usize>,
    /// Each process draws all ranks' inputs from it alike.
    rng: Rng,
}

impl<'a, T: Scalar> Bench<'a, T> {
    const GUARD: usize = GUARD_BYTES / size_of::<T>();

    pub fn new(world: &'a World, args: &'a Args) -> anyhow::Result<Self> {
        let start = Self::GUARD + args.unalign as usize;
        let span = start..start.saturating_add(args.max_bytes / size_of::<T>());
        let len = span.end.saturating_add(Self::GUARD);
        let ours = CollectiveOptions::new().algorithm(args.algo.algorithm());
        let ours = args.block_threads.into_iter().fold(ours, CollectiveOptions::block_threads);
        let ours = args.blocks.into_iter().fold(ours, CollectiveOptions::blocks);
        // As a rival, NCCL pays for none of our checks.
        let through_nccl = CollectiveOptions::new().algorithm(Algorithm::Nccl).unchecked_nccl(true);
        let nccl = args.vs.map(|_| through_nccl);
        let contenders =
            world.each(|comm| iter::once(ours).chain(nccl).map(|options| Collectives::new(comm, &options)).collect());
        let contenders = contenders.context("cannot set up the collectives of --algo, -V and --block-threads")?;
        let ranks = world.each_with(contenders, |comm, contenders| {
            let (mut send, mut recv) = (comm.alloc(len)?, comm.alloc(len)?);
            let mut rng = Rng::with_seed(comm.rank().into());
            let data: Vec<_> = iter::repeat_with(|| T::random(&mut rng)).take(len).collect();
            send.write(&data)?;
            recv.write(&data)?;
            let tally = || Ok::<_, Error>((Collectives::new(comm, &through_nccl)?, comm.alloc(1)?));
            let tally = (world.ranks().len() < comm.size() as usize).then(tally).transpose()?;
            Ok(Rank { send, recv, contenders, place: [comm.rank(), comm.size()], is_staged: args.is_staged(), tally })
        });
        let ranks = ranks.context("cannot set up the buffers of -e and -u")?;
        Ok(Self { world, args, ranks, span, rng: Rng::with_seed(0) })
    }

    /// Loads the kernels with an empty call, which also tells whether there are any.
    pub fn prepare(&mut self, operation: Operation) -> Result<()> {
        let case = Case { operation, count: 0, in_place: false };
        self.world
            .each_with(&mut self.ranks, |_, rank| {
                (0..rank.contenders.len()).try_for_each(|contender| rank.call(contender, case, 0))
            })
            .map(drop)
    }

    /// `None` where NCCL does the work.
    pub fn plan(&self, kind: Kind, count: usize) -> Option<Plan> {
        let Kind::Collective(collective) = kind else { return None };
        self.ranks[0].contenders[0].plan(collective, count * size_of::<T>())
    }

    /// The bytes of one rank's buffers, and of symfuse's own.
    pub fn memory(&self) -> [usize; 2] {
        let Rank { send, recv, contenders, .. } = &self.ranks[0];
        [(send.len() + recv.len()) * size_of::<T>(), contenders[0].scratch_bytes()]
    }

    pub fn measure(&mut self, case: Case) -> Result<Timing> {
        let [micros, cpu_micros] = self.time(0, case)?;
        let nccl_micros = self.args.vs.map(|_| self.time(1, case)).transpose()?.map(|[micros, _]| micros);
        // Across nodes these types are divided twice, which is exact only by powers of two.
        let is_rounded_twice = self.spans_nodes()
            && case.operation.combine == Combine::Op(ReduceOp::Average)
            && matches!(T::NAME, "f16" | "e4m3" | "e5m2")
            && !self.args.ranks().is_power_of_two();
        let checks = if is_rounded_twice { 0 } else { self.args.checks };
        let wrong = (0..checks).map(|_| self.check(case, case.operation)).sum::<Result<u64>>()?;
        Ok(Timing { micros, cpu_micros, nccl_micros, wrong: (checks > 0).then_some(wrong) })
    }

    fn spans_nodes(&self) -> bool {
        self.world.ranks()[0].properties().lsa_size < self.args.ranks()
    }

    /// Microseconds per call from a common start, until a rank's stream is idle and until its last call is enqueued.
    fn time(&mut self, contender: usize, case: Case) -> Result<[f64; 2]> {
        let (args, span, start) = (self.args, &self.span, OnceLock::new());
        // Successive calls step through the buffer, so that they do not find their data in the cache.
        let len = case.lengths(args.ranks() as usize).into_iter().max().unwrap_or(0);
        let step = len.max(1).next_multiple_of(Self::GUARD);
        let places = (span.len() - len) / step + 1;
        let calls = |rank: &mut Rank<T>, mut calls: Range<usize>| {
            calls.try_for_each(|call| rank.call(contender, case, span.start + call % places * step))
        };
        let each = args.calls_per_iteration as usize;
        let all = args.iterations as usize * each;
        let spans = self.world.each_with(&mut self.ranks, |comm, rank| {
            // A first call loads the kernels for its size, so one is made even with `-w 0`.
            calls(rank, 0..args.warm_ups.max(1) as usize)?;
            if args.graph_replays == 0 {
                let iteration = |at: u32| calls(rank, at as usize * each..(at as usize + 1) * each);
                return timed(comm, &start, args.blocking, args.iterations, iteration);
            }
            let mut graph = comm.capture(|| calls(rank, 0..all))?;
            // SAFETY: the rank's buffers and collectives outlive the graph, which all ranks replay alike.
            let mut replay = |_| unsafe { graph.launch() };
            (0..args.warm_ups.min(1)).try_for_each(&mut replay)?;
            timed(comm, &start, args.blocking, args.graph_replays, replay)
        })?;
        let calls = all as f64 * f64::from(args.graph_replays.max(1));
        let mut per_call = |part: fn(&Span) -> Duration| {
            let nanos = spans.iter().map(|span| part(span).as_nanos() as u64);
            self.over_ranks(&nanos.collect::<Vec<_>>()).map(|nanos| nanos / 1e3 / calls)
        };
        Ok([per_call(|span| span.whole)?, per_call(|span| span.enqueueing)?])
    }

    /// What `-a` makes of all ranks' values, of which this process has `own`.
    fn over_ranks(&mut self, own: &[u64]) -> Result<f64> {
        let values = own.iter().copied();
        let (value, op, parts) = match self.args.average {
            Average::First => (if self.world.ranks()[0].rank() == 0 { own[0] } else { 0 }, ReduceOp::Sum, 1),
            Average::Mean => (values.sum(), ReduceOp::Sum, self.args.ranks()),
            Average::Min => (values.fold(u64::MAX, u64::min), ReduceOp::Min, 1),
            Average::Max => (values.fold(0, u64::max), ReduceOp::Max, 1),
        };
        Ok(self.over_processes(value, op)? as f64 / f64::from(parts))
    }

    fn over_processes(&mut self, value: u64, op: ReduceOp) -> Result<u64> {
        let Some((collectives, tally)) = &mut self.ranks[0].tally else { return Ok(value) };
        tally.write(&[value])?;
        collectives.all_reduce_in_place(&mut *tally, op)?;
        Ok(tally.read()?[0])
    }

    /// Makes one call on fresh inputs, the way the timed ones were made, and counts the elements on
    /// all ranks that differ from what `model` gives, guards included.
    fn check(&mut self, case: Case, model: Operation) -> Result<u64> {
        let (args, ranks, first) = (self.args, self.args.ranks() as usize, self.span.start);
        let [sent, received] = case.lengths(ranks);
        // The switch and NCCL combine in no stated order, so they get values whose result does not depend on it.
        let is_exact = self.spans_nodes() && model.kind.reduces();
        let random = if args.algo.algorithm() == Algorithm::Multimem { T::random_exact } else { T::random };
        let value = move |rng: &mut Rng, is_own_turn: bool| match model.combine {
            _ if !is_exact => random(rng),
            Combine::Op(ReduceOp::Product) if !is_own_turn => T::from_f64(1.0),
            _ if !is_own_turn => T::from_f64(0.0),
            _ => T::from_f64(f64::from(rng.i8(1..=4) * [-1, 1][rng.usize(..2)])),
        };
        let mut inputs = vec![Vec::new(); ranks];
        thread::scope(|scope| {
            for (rank, input) in inputs.iter_mut().enumerate() {
                let mut rng = self.rng.fork();
                scope.spawn(move || input.extend((0..sent).map(|index| value(&mut rng, index % ranks == rank))));
            }
        });
        let guarded = first - Self::GUARD..first + received + Self::GUARD;

        let wrong = self.world.each_with(&mut self.ranks, |comm, rank| {
            let own = comm.rank() as usize;
            let starts = if case.in_place { model.kind.starts_in_place(own, ranks) } else { [0; 2] };
            let [from, to] = starts.map(|block| Self::GUARD + block * case.count);
            let (mut output, result) =
                (vec![T::from_f64(3.0); guarded.len()], model.expected(&inputs, own).unwrap_or_default());
            iter::zip(&mut output[to..], &result).for_each(|(output, right)| *output = right.poison());
            if case.in_place {
                output[from..from + sent].copy_from_slice(&inputs[own]);
            } else {
                rank.send.slice_mut(first..first + sent)?.write(&inputs[own])?;
            }
            rank.recv.slice_mut(guarded.clone())?.write(&output)?;
            output[to..to + result.len()].copy_from_slice(&result);
            drop(result);
            if args.graph_replays == 0 {
                comm.host_barrier()?;
                rank.call(0, case, first)?;
            } else {
                // SAFETY: as in `time`.
                unsafe { comm.capture(|| rank.call(0, case, first))?.launch() }?;
            }
            comm.host_barrier()?;
            Ok(count_wrong(&rank.recv.slice(guarded.clone())?.read()?, &output))
        })?;
        self.over_processes(wrong.into_iter().sum(), ReduceOp::Sum)
    }

    /// The GB/s, read plus written, of the driver's copy of `count` elements on rank 0's GPU.
    pub fn copy_rate(&mut self, count: usize) -> Result<Option<f64>> {
        const COPIES: u32 = 50;
        let Some(stream) = self.world.ranks()[0].stream() else { return Ok(None) };
        let Rank { send, recv, .. } = &mut self.ranks[0];
        let (from, mut to) = (send.cuda_view()?, recv.cuda_view_mut()?);
        let mut copy = |times: u32| {
            let start = Instant::now();
            (0..times).try_for_each(|_| stream.memcpy_dtod(&from.slice(..count), &mut to))?;
            stream.synchronize().map(|()| start.elapsed())
        };
        copy(2)?;
        Ok(Some(2.0 * (count * size_of::<T>()) as f64 * f64::from(COPIES) / copy(COPIES)?.as_secs_f64() / 1e9))
    }
}

fn count_wrong<T: Scalar>(actual: &[T], expected: &[T]) -> u64 {
    iter::zip(actual, expected).filter(|&(&actual, &expected)| !actual.matches(expected)).count() as u64
}

#[cfg(test)]
mod tests;
