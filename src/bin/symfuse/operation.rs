//! An operation that is chosen at run time: how to call it, and what it must give.

use std::iter;

use symfuse::{Collective, Collectives, Input, Output, PreMulSum, ReduceOp, Result, group};

use crate::reference::{Scalar, reduce_at};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Collective(Collective),
    /// Each rank sends to the next.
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

impl Kind {
    /// How many blocks `send` and `recv` have.
    pub fn blocks(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::Collective(Collective::AllGather | Collective::Gather) => [1, ranks],
            Self::Collective(Collective::ReduceScatter | Collective::Scatter) => [ranks, 1],
            Self::Collective(Collective::AllToAll) => [ranks, ranks],
            _ => [1, 1],
        }
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::Collective(Collective::AllReduce | Collective::Reduce | Collective::ReduceScatter))
    }

    pub fn has_root(self) -> bool {
        matches!(
            self,
            Self::Collective(Collective::Broadcast | Collective::Reduce | Collective::Gather | Collective::Scatter)
        )
    }

    pub fn works_in_place(self) -> bool {
        !matches!(self, Self::SendRecv | Self::Collective(Collective::AllToAll))
    }

    /// In place, where `send` and `recv` start in the one buffer, in blocks.
    pub fn starts_in_place(self, rank: usize, ranks: usize) -> [usize; 2] {
        let blocks = self.blocks(ranks);
        [0, 1].map(|side| if blocks[side] < blocks[1 - side] { rank } else { 0 })
    }
}

fn scalar<T: Scalar>(rank: usize) -> T {
    T::from_f64([2.0, 1.0, -1.0][rank % 3])
}

/// Evaluates `$call` with `$op` bound to the operator.
macro_rules! with_operator {
    ($combine:expr, $rank:expr, |$op:ident| $call:expr) => {
        match $combine {
            Combine::Op($op) => $call,
            Combine::PreMulSum => {
                let $op = PreMulSum(scalar::<T>($rank as usize));
                $call
            }
        }
    };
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
        let Kind::Collective(collective) = kind else {
            return group(|group| {
                send.into_iter().try_for_each(|send| group.of(on).send(send, (rank + 1) % ranks))?;
                group.of(on).recv(recv, (rank + ranks - 1) % ranks)
            });
        };
        match (collective, send) {
            (Collective::AllReduce, Some(send)) => with_operator!(combine, rank, |op| on.all_reduce(send, recv, op)),
            (Collective::AllReduce, None) => with_operator!(combine, rank, |op| on.all_reduce_in_place(recv, op)),
            (Collective::Reduce, Some(send)) => {
                with_operator!(combine, rank, |op| on.reduce(send, is_root.then_some(recv), op, root))
            }
            (Collective::Reduce, None) => with_operator!(combine, rank, |op| on.reduce_in_place(recv, op, root)),
            (Collective::ReduceScatter, Some(send)) => {
                with_operator!(combine, rank, |op| on.reduce_scatter(send, recv, op))
            }
            (Collective::ReduceScatter, None) => {
                with_operator!(combine, rank, |op| on.reduce_scatter_in_place(recv, op))
            }
            (Collective::Broadcast, Some(send)) => on.broadcast(is_root.then_some(send), recv, root),
            (Collective::Broadcast, None) => on.broadcast_in_place(recv, root),
            (Collective::AllGather, Some(send)) => on.all_gather(send, recv),
            (Collective::AllGather, None) => on.all_gather_in_place(recv),
            (Collective::Gather, Some(send)) => on.gather(send, is_root.then_some(recv), root),
            (Collective::Gather, None) => on.gather_in_place(recv, root),
            (Collective::Scatter, Some(send)) => on.scatter(is_root.then_some(send), recv, root),
            (Collective::Scatter, None) => on.scatter_in_place(recv, root),
            (Collective::AllToAll, Some(send)) => on.all_to_all(send, recv),
            _ => Err(symfuse::Error::Unsupported(format!("{collective:?} cannot work in place"))),
        }
    }

    /// What `rank` must receive, from every rank's `send`. `None` if it receives nothing.
    pub fn expected<T: Scalar>(self, inputs: &[Vec<T>], rank: usize) -> Option<Vec<T>> {
        let (ranks, root) = (inputs.len(), self.root as usize);
        let count = inputs[0].len() / self.kind.blocks(ranks)[0];
        let block = |owner: usize, index: usize| &inputs[owner][index * count..][..count];
        let reduced = |index: usize| {
            let blocks: Vec<_> = (0..ranks).map(|owner| block(owner, index)).collect();
            let element = |at: usize| match self.combine {
                Combine::Op(op) => reduce_at(op, &blocks, at),
                // One element at a time: scaled copies of all inputs on every rank would not fit the host.
                Combine::PreMulSum => {
                    let scaled =
                        |owner: usize| T::fold(ReduceOp::Product, blocks[owner][at], iter::once(scalar(owner)));
                    T::fold(ReduceOp::Sum, scaled(0), (1..ranks).map(scaled))
                }
            };
            (0..count).map(element).collect()
        };
        let joined = |index: usize| (0..ranks).flat_map(|owner| block(owner, index)).copied().collect();
        let Kind::Collective(collective) = self.kind else {
            return Some(block((rank + ranks - 1) % ranks, 0).to_vec());
        };
        Some(match collective {
            Collective::Reduce | Collective::Gather if rank != root => return None,
            Collective::AllReduce | Collective::Reduce => reduced(0),
            Collective::ReduceScatter => reduced(rank),
            Collective::Broadcast => block(root, 0).to_vec(),
            Collective::Scatter => block(root, rank).to_vec(),
            Collective::AllToAll => joined(rank),
            _ => joined(0),
        })
    }
}
