//! Timing and checking one size.

use std::iter;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use symfuse::{Algorithm, AllReduce, AllReduceOptions, Communicator, Plan, ReduceOp, Result, SymBuffer, World};

use super::Args;
use crate::reference::{Scalar, reduce_at};

/// Checked on both sides of each output. It keeps the buffers' alignment.
const GUARD_BYTES: usize = 512;
/// Long enough for all ranks' threads to wake from the host barrier.
const START_DELAY: Duration = Duration::from_micros(500);

pub struct Timing {
    /// Per call, on the slowest rank.
    pub micros: f64,
    pub nccl_micros: Option<f64>,
    /// Over all ranks and checked calls; `None` if there were no checks.
    pub wrong: Option<u64>,
}

struct Rank<T> {
    send: SymBuffer<T>,
    recv: SymBuffer<T>,
    /// Ours, then NCCL's if it is compared.
    collectives: Vec<AllReduce<T>>,
    rng: Rng,
}

impl<T: Scalar> Rank<T> {
    fn call(&mut self, collective: usize, range: Range<usize>, in_place: bool) -> Result<()> {
        let (all_reduce, recv) = (&mut self.collectives[collective], self.recv.slice_mut(range.clone())?);
        if in_place { all_reduce.run_in_place(recv) } else { all_reduce.run(self.send.slice(range)?, recv) }
    }
}

pub struct Bench<'a, T> {
    world: &'a World,
    args: &'a Args,
    ranks: Vec<Rank<T>>,
    op: ReduceOp,
    /// The part of the buffers that calls use.
    span: Range<usize>,
}

impl<'a, T: Scalar> Bench<'a, T> {
    const GUARD: usize = GUARD_BYTES / size_of::<T>();

    pub fn new(world: &'a World, args: &'a Args) -> Result<Self> {
        let start = Self::GUARD + args.unalign as usize;
        let span = start..start.saturating_add(args.max_bytes / size_of::<T>());
        let len = span.end.saturating_add(Self::GUARD);
        let ranks = world.each(|comm| {
            let (mut send, mut recv) = (comm.alloc(len)?, comm.alloc(len)?);
            let mut rng = Rng::with_seed(comm.rank().into());
            let data: Vec<_> = iter::repeat_with(|| T::random(&mut rng)).take(len).collect();
            send.write(&data)?;
            recv.write(&data)?;
            Ok(Rank { send, recv, collectives: Vec::new(), rng })
        })?;
        Ok(Self { world, args, ranks, op: ReduceOp::Sum, span })
    }

    pub fn prepare(&mut self, op: ReduceOp) -> Result<()> {
        let args = self.args;
        let ours = AllReduceOptions::new().op(op).algorithm(args.algo.algorithm());
        let ours = args.block_threads.into_iter().fold(ours, AllReduceOptions::block_threads);
        let ours = args.blocks.into_iter().fold(ours, AllReduceOptions::blocks);
        let nccl = args.vs.map(|_| AllReduceOptions::new().op(op).algorithm(Algorithm::Nccl));
        self.op = op;
        self.world.each_with(&mut self.ranks, |comm, rank| {
            rank.collectives =
                iter::once(ours).chain(nccl).map(|options| AllReduce::new(comm, &options)).collect::<Result<_>>()?;
            Ok(())
        })?;
        Ok(())
    }

    pub fn plan(&self, count: usize) -> Option<Plan> {
        self.ranks[0].collectives[0].plan(count)
    }

    pub fn measure(&mut self, count: usize, in_place: bool) -> Result<Timing> {
        let micros = self.time(0, count, in_place)?;
        let nccl_micros = self.args.vs.map(|_| self.time(1, count, in_place)).transpose()?;
        let wrong = (0..self.args.checks).map(|_| self.check(count, in_place)).sum::<Result<u64>>()?;
        Ok(Timing { micros, nccl_micros, wrong: (self.args.checks > 0).then_some(wrong) })
    }

    /// Wall time from a common start until the last rank's stream is idle, per call.
    fn time(&mut self, collective: usize, count: usize, in_place: bool) -> Result<f64> {
        let (args, span, start) = (self.args, &self.span, OnceLock::new());
        // Successive calls step through the buffer, so that they do not find their data in the cache.
        let step = count.max(1).next_multiple_of(Self::GUARD);
        let places = (span.len() - count) / step + 1;
        let calls = |rank: &mut Rank<T>, calls: u32| {
            let firsts = (0..calls as usize).map(|call| span.start + call % places * step);
            firsts.into_iter().try_for_each(|first| rank.call(collective, first..first + count, in_place))
        };
        let times = self.world.each_with(&mut self.ranks, |comm, rank| {
            calls(rank, args.warm_ups)?;
            if args.graph_replays == 0 {
                return timed(comm, &start, || calls(rank, args.iterations));
            }
            let mut graph = comm.capture(|| calls(rank, args.iterations))?;
            // SAFETY: the rank's buffers and collectives outlive the graph, which all ranks replay alike.
            let mut replay = |times: u32| (0..times).try_for_each(|_| unsafe { graph.launch() });
            replay(args.warm_ups.min(1))?;
            timed(comm, &start, || replay(args.graph_replays))
        })?;
        let calls = f64::from(args.iterations) * f64::from(args.graph_replays.max(1));
        Ok(times.into_iter().max().unwrap_or_default().as_secs_f64() * 1e6 / calls)
    }

    /// Makes one call on fresh inputs, the way the timed ones were made, and counts wrong elements
    /// and overwritten guards on all ranks.
    fn check(&mut self, count: usize, in_place: bool) -> Result<u64> {
        let (args, op, size) = (self.args, self.op, self.ranks.len());
        // The switch adds in no stated order, so it gets values whose sum does not depend on it.
        let random = if args.algo.algorithm() == Algorithm::Multimem { T::random_exact } else { T::random };
        let inputs: Vec<Vec<T>> = self.world.each_with(&mut self.ranks, |_, rank| {
            Ok(iter::repeat_with(|| random(&mut rank.rng)).take(count).collect())
        })?;
        let shares = self.world.each(|comm| {
            let boundary = |rank: u32| count * rank as usize / size;
            Ok((boundary(comm.rank())..boundary(comm.rank() + 1))
                .map(|index| reduce_at(op, &inputs, index))
                .collect::<Vec<T>>())
        })?;
        let guard = vec![T::from_f64(3.0); Self::GUARD];
        let expected = [&guard[..], &shares.concat(), &guard].concat();
        let range = self.span.start..self.span.start + count;
        let guarded = range.start - Self::GUARD..range.end + Self::GUARD;

        let wrong = self.world.each_with(self.ranks.iter_mut().zip(inputs), |comm, (rank, mut input)| {
            if !in_place {
                rank.send.slice_mut(range.clone())?.write(&input)?;
                iter::zip(&mut input, &expected[Self::GUARD..]).for_each(|(output, right)| *output = right.poison());
            }
            for (part, data) in
                [(guarded.start..range.start, &guard), (range.clone(), &input), (range.end..guarded.end, &guard)]
            {
                rank.recv.slice_mut(part)?.write(data)?;
            }
            drop(input);
            if args.graph_replays == 0 {
                comm.host_barrier()?;
                rank.call(0, range.clone(), in_place)?;
            } else {
                // SAFETY: as in `time`.
                unsafe { comm.capture(|| rank.call(0, range.clone(), in_place))?.launch() }?;
            }
            comm.host_barrier()?;
            Ok(count_wrong(&rank.recv.slice(guarded.clone())?.read()?, &expected))
        })?;
        Ok(wrong.into_iter().sum())
    }

    /// The GB/s, read plus written, of the driver's copy of `count` elements on rank 0's GPU.
    pub fn copy_rate(&mut self, count: usize) -> Result<Option<f64>> {
        const COPIES: u32 = 50;
        let Rank { send, recv, .. } = &mut self.ranks[0];
        let (Some(stream), Some(send), Some(mut recv)) =
            (self.world.ranks()[0].stream(), send.cuda_view(), recv.cuda_view_mut())
        else {
            return Ok(None);
        };
        let mut copy = |times: u32| {
            let start = Instant::now();
            (0..times).try_for_each(|_| stream.memcpy_dtod(&send.slice(..count), &mut recv))?;
            stream.synchronize().map(|()| start.elapsed())
        };
        copy(2)?;
        Ok(Some(2.0 * (count * size_of::<T>()) as f64 * f64::from(COPIES) / copy(COPIES)?.as_secs_f64() / 1e9))
    }
}

fn timed(comm: &Communicator, start: &OnceLock<Instant>, enqueue: impl FnOnce() -> Result<()>) -> Result<Duration> {
    comm.host_barrier()?;
    let start = *start.get_or_init(|| Instant::now() + START_DELAY);
    while Instant::now() < start {
        std::thread::yield_now();
    }
    enqueue()?;
    comm.synchronize()?;
    Ok(start.elapsed())
}

fn count_wrong<T: Scalar>(actual: &[T], expected: &[T]) -> u64 {
    iter::zip(actual, expected).filter(|&(&actual, &expected)| !actual.matches(expected)).count() as u64
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use symfuse::Options;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        args: Args,
    }

    #[test]
    fn a_wrong_result_is_counted_on_every_rank() {
        let args = Flags::parse_from(["bench", "-b", "400", "-e", "400", "--block-threads", "32"]).args;
        let world = World::cpu(3, &Options::new()).unwrap();
        let mut bench = Bench::<f32>::new(&world, &args).unwrap();
        bench.prepare(ReduceOp::Max).unwrap();
        assert_eq!(bench.check(100, false).unwrap(), 0);
        bench.op = ReduceOp::Min;
        assert_eq!([bench.check(100, false).unwrap(), bench.check(100, true).unwrap()], [300, 300]);
    }
}
