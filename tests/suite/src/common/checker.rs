//! Makes any operation on any kind of buffer, and compares all that it wrote with the reference.

use fastrand::Rng;
use symfuse::{Algorithm, CollectiveOptions, Collectives, Communicator, ReduceOp, SymBuffer, World};
use symfuse_support::operation::{Combine, Kind, Operation};
use symfuse_support::reference::Scalar;

use crate::common::harness::Target;

pub const COLLECTIVES: [Kind; 8] = [
    Kind::AllReduce,
    Kind::Broadcast,
    Kind::Reduce,
    Kind::AllGather,
    Kind::ReduceScatter,
    Kind::AllToAll,
    Kind::Gather,
    Kind::Scatter,
];
pub const PLAIN_OPERATORS: [Combine; 4] = [
    Combine::Op(ReduceOp::Sum),
    Combine::Op(ReduceOp::Product),
    Combine::Op(ReduceOp::Min),
    Combine::Op(ReduceOp::Max),
];
const GUARD: usize = 9;

/// Which of `send` and `recv` are plain buffers: cudarc's on a GPU, and staged views on the CPU.
type Plainness = [bool; 2];

/// One rank's buffers. All ranks draw the same inputs for all ranks.
pub struct Checker<'a, T> {
    comm: &'a Communicator,
    pub collectives: Collectives,
    buffers: [SymBuffer<T>; 2],
    rng: Rng,
    value: fn(&mut Rng) -> T,
}

impl<'a, T: Scalar> Checker<'a, T> {
    pub fn new(
        comm: &'a Communicator,
        options: CollectiveOptions,
        most: usize,
        value: fn(&mut Rng) -> T,
    ) -> symfuse::Result<Self> {
        let len = most * comm.size() as usize + 2 * GUARD;
        Ok(Self {
            comm,
            collectives: Collectives::new(comm, &options)?,
            buffers: [comm.alloc(len)?, comm.alloc(len)?],
            rng: Rng::with_seed(80),
            value,
        })
    }

    /// Makes one call with chunks of `count`, and checks all that it may and may not write.
    pub fn check(
        &mut self,
        operation: Operation,
        count: usize,
        in_place: bool,
        plain: Plainness,
    ) -> symfuse::Result<()> {
        let (rank, ranks) = (self.comm.rank() as usize, self.comm.size() as usize);
        let [sent, received] = operation.kind.chunks(ranks).map(|chunks| chunks * count);
        let [from, to] = if in_place {
            operation.kind.starts_in_place(rank, ranks).map(|block| GUARD + block * count)
        } else {
            [GUARD - 1, GUARD]
        };
        let (span, value) = (if in_place { sent.max(received) } else { received }, self.value);
        let mut draw = |count: usize| (0..count).map(|_| value(&mut self.rng)).collect::<Vec<_>>();
        let (inputs, mut before) = ((0..ranks).map(|_| draw(sent)).collect::<Vec<_>>(), draw(span + 2 * GUARD));
        let result = operation.expected(&inputs, rank).unwrap_or_default();
        before[to..].iter_mut().zip(&result).for_each(|(output, right)| *output = right.poison());
        if in_place {
            before[from..from + sent].copy_from_slice(&inputs[rank]);
        }
        let mut expected = before.clone();
        expected[to..to + result.len()].copy_from_slice(&result);

        let [send, recv] = &mut self.buffers;
        recv.slice_mut(..before.len())?.write(&before)?;
        let from = if in_place { 0 } else { from };
        send.slice_mut(from..from + sent)?.write(&inputs[rank])?;
        {
            let cudarc = plain.map(|plain| plain && self.comm.stream().is_some());
            let (whole, mut whole_mut, mut view_mut);
            let view = if cudarc[0] {
                whole = send.cuda_view()?;
                Some(whole.slice(from..from + sent))
            } else {
                None
            };
            let input = match (&view, send.slice(from..from + sent)?) {
                (Some(view), _) => view.into(),
                (None, part) => if plain[0] { part.staged() } else { part }.into(),
            };
            let output = if cudarc[1] {
                whole_mut = recv.cuda_view_mut()?;
                view_mut = whole_mut.slice_mut(GUARD..GUARD + span);
                (&mut view_mut).into()
            } else {
                let part = recv.slice_mut(GUARD..GUARD + span)?;
                if plain[1] { part.staged() } else { part }.into()
            };
            operation.call(
                &self.collectives,
                [rank as u32, ranks as u32],
                Some(input).filter(|_| !in_place),
                output,
            )?;
        }
        let is_same = |actual: &T, right: &T| {
            if operation.kind.reduces() {
                actual.matches(*right)
            } else {
                bytemuck::bytes_of(actual) == bytemuck::bytes_of(right)
            }
        };
        let wrong = recv
            .slice(..before.len())?
            .read()?
            .iter()
            .zip(&expected)
            .position(|(actual, right)| !is_same(actual, right));
        assert_eq!(
            wrong, None,
            "{operation:?} of {count}, in place {in_place}, plain {plain:?}, on rank {rank} of {ranks}"
        );
        Ok(())
    }

    /// Out of place with each mix of buffers, and in place with each kind.
    pub fn check_all_forms(&mut self, operation: Operation, count: usize) -> symfuse::Result<()> {
        let apart = [[false, false], [false, true], [true, false], [true, true]].map(|plain| (false, plain));
        let in_place = [(true, [false; 2]), (true, [true; 2])].into_iter().filter(|_| operation.kind.works_in_place());
        apart
            .into_iter()
            .chain(in_place)
            .try_for_each(|(in_place, plain)| self.check(operation, count, in_place, plain))
    }
}

pub fn kinds() -> impl Iterator<Item = Kind> {
    COLLECTIVES.into_iter().chain([Kind::SendRecv])
}

/// The staging memory is so small that plain buffers take several pieces.
pub fn small(target: Target, algorithm: Algorithm) -> CollectiveOptions {
    let options = CollectiveOptions::new().algorithm(algorithm).staging_bytes(16 << 10);
    if target == Target::Cpu { options.block_threads(32) } else { options }
}

type WithBuffers<T> = (Collectives, SymBuffer<T>, SymBuffer<T>);

pub fn set_up<T: symfuse::Plain>(world: &World, len: usize) -> symfuse::Result<Vec<WithBuffers<T>>> {
    world.each(|comm| Ok((Collectives::new(comm, &CollectiveOptions::new())?, comm.alloc(len)?, comm.alloc(len)?)))
}
