//! An operation that is chosen at run time: how to call it, and what it must give.

use std::iter;
use std::ops::Range;

use symfuse_collectives::{Collective, Collectives, PreMulSum, group};
use symfuse_host::{Error, Input, Output, ReduceOp, Result};

use crate::reference::Scalar;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
pub enum Kind {
    #[value(alias = "all_reduce")]
    AllReduce,
    #[value(alias = "all_gather")]
    AllGather,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
    #[value(alias = "alltoall")]
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    // Each rank sends to the next.
    #[value(alias = "sendrecv")]
    SendRecv,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combine {
    Op(ReduceOp),
    /// With a scalar that differs between neighbouring ranks.
    PreMulSum,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub kind: Kind,
    pub combine: Combine,
    pub root: u32,
}

/// What a chunk of an output is made of: this chunk of these ranks' inputs.
pub struct Source {
    pub ranks: Range<usize>,
    pub chunk: usize,
}

impl Source {
    pub fn chunks<'a, T>(&self, inputs: &'a [Vec<T>], len: usize) -> Vec<&'a [T]> {
        inputs[self.ranks.clone()].iter().map(|input| &input[self.chunk * len..][..len]).collect()
    }
}

impl Kind {
    pub fn all() -> impl Iterator<Item = Self> {
        <Self as clap::ValueEnum>::value_variants().iter().copied()
    }

    /// A send-recv is none, and comes last.
    pub fn collective(self) -> Option<Collective> {
        use Collective::*;
        [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Gather, Scatter].get(self as usize).copied()
    }

    /// With a sum if it reduces, and rank 0 if it has a root.
    pub fn summing(self) -> Operation {
        Operation { kind: self, combine: Combine::Op(ReduceOp::Sum), root: 0 }
    }

    /// How many chunks `send` and `recv` have.
    pub fn chunks(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllGather | Self::Gather => [1, ranks],
            Self::ReduceScatter | Self::Scatter => [ranks, 1],
            Self::AllToAll => [ranks, ranks],
            _ => [1, 1],
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    pub fn works_in_place(self) -> bool {
        !matches!(self, Self::SendRecv | Self::AllToAll)
    }

    /// In place, where `send` and `recv` start in the one buffer, in chunks.
    pub fn starts_in_place(self, rank: usize, ranks: usize) -> [usize; 2] {
        let chunks = self.chunks(ranks);
        [0, 1].map(|side| if chunks[side] < chunks[1 - side] { rank } else { 0 })
    }
}

fn scalar<T: Scalar>(rank: usize) -> T {
    T::from_f64([2.0, 1.0, -1.0][rank % 3])
}

impl Operation {
    /// Only the root passes the buffers that only it needs. With no `send`, it works in place on `recv`.
    pub fn call<'a, T: Scalar>(
        self,
        on: &'a Collectives,
        [rank, ranks]: [u32; 2],
        send: Option<Input<'a, T>>,
        recv: Output<'a, T>,
    ) -> Result<()> {
        let (Self { kind, combine, root }, is_root) = (self, rank == self.root);
        macro_rules! reducing {
            (|$op:ident| $call:expr) => {
                match combine {
                    Combine::Op($op) => $call,
                    Combine::PreMulSum => {
                        let $op = PreMulSum(scalar::<T>(rank as usize));
                        $call
                    }
                }
            };
        }
        match (kind, send) {
            (Kind::AllReduce, Some(send)) => reducing!(|op| on.all_reduce(send, recv, op)),
            (Kind::AllReduce, None) => reducing!(|op| on.all_reduce_in_place(recv, op)),
            (Kind::Reduce, Some(send)) => reducing!(|op| on.reduce(send, is_root.then_some(recv), op, root)),
            (Kind::Reduce, None) => reducing!(|op| on.reduce_in_place(recv, op, root)),
            (Kind::ReduceScatter, Some(send)) => reducing!(|op| on.reduce_scatter(send, recv, op)),
            (Kind::ReduceScatter, None) => reducing!(|op| on.reduce_scatter_in_place(recv, op)),
            (Kind::Broadcast, Some(send)) => on.broadcast(is_root.then_some(send), recv, root),
            (Kind::Broadcast, None) => on.broadcast_in_place(recv, root),
            (Kind::AllGather, Some(send)) => on.all_gather(send, recv),
            (Kind::AllGather, None) => on.all_gather_in_place(recv),
            (Kind::Gather, Some(send)) => on.gather(send, is_root.then_some(recv), root),
            (Kind::Gather, None) => on.gather_in_place(recv, root),
            (Kind::Scatter, Some(send)) => on.scatter(is_root.then_some(send), recv, root),
            (Kind::Scatter, None) => on.scatter_in_place(recv, root),
            (Kind::AllToAll, Some(send)) => on.all_to_all(send, recv),
            (Kind::SendRecv, Some(send)) => group(|group| {
                group.of(on).send(send, (rank + 1) % ranks)?;
                group.of(on).recv(recv, (rank + ranks - 1) % ranks)
            }),
            _ => Err(Error::Unsupported(format!("{kind:?} cannot work in place"))),
        }
    }

    /// That of each chunk that `rank` receives.
    pub fn sources(self, rank: usize, ranks: usize) -> Vec<Source> {
        let ([sent, received], root) = (self.kind.chunks(ranks), self.root as usize);
        let only = |owner: usize| owner..owner + 1;
        let owners = |index: usize| match self.kind {
            Kind::Reduce | Kind::Gather if rank != root => None,
            kind if kind.reduces() => Some(0..ranks),
            Kind::Broadcast | Kind::Scatter => Some(only(root)),
            Kind::SendRecv => Some(only((rank + ranks - 1) % ranks)),
            _ => Some(only(index)),
        };
        (0..received).filter_map(owners).map(|ranks| Source { ranks, chunk: if sent > 1 { rank } else { 0 } }).collect()
    }

    /// An element of the output, from its `value` on each of a source's ranks.
    pub fn element<T: Scalar>(self, ranks: usize, value: impl Fn(usize) -> T) -> T {
        let scaled = |rank: usize| T::fold(ReduceOp::Product, value(rank), iter::once(scalar(rank)));
        match self.combine {
            Combine::PreMulSum if self.kind.reduces() => T::fold(ReduceOp::Sum, scaled(0), (1..ranks).map(scaled)),
            Combine::Op(op) if ranks > 1 => T::fold(op, value(0), (1..ranks).map(&value)),
            _ => value(0),
        }
    }

    /// What `rank` must receive, from every rank's `send`. `None` if it receives nothing.
    pub fn expected<T: Scalar>(self, inputs: &[Vec<T>], rank: usize) -> Option<Vec<T>> {
        let (count, sources) = (inputs[0].len() / self.kind.chunks(inputs.len())[0], self.sources(rank, inputs.len()));
        let combined = |source: &Source| {
            let chunks = source.chunks(inputs, count);
            (0..count).map(move |at| self.element(chunks.len(), |rank| chunks[rank][at]))
        };
        (!sources.is_empty()).then(|| sources.iter().flat_map(combined).collect())
    }
}
