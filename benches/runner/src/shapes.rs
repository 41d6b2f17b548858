//! The operations that are timed, and what each must leave in its output.

use serde::{Deserialize, Serialize};
use symfuse::Collective;

use crate::operation::Kind;
use crate::pattern::Sums;
use crate::results::Message;

pub const ROOT: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    SendRecv,
}

impl Op {
    pub const ALL: [Self; 9] = [
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
        Self::SendRecv,
    ];

    pub fn kind(self) -> Kind {
        Kind::Collective(match self {
            Self::AllReduce => Collective::AllReduce,
            Self::AllGather => Collective::AllGather,
            Self::ReduceScatter => Collective::ReduceScatter,
            Self::AllToAll => Collective::AllToAll,
            Self::Broadcast => Collective::Broadcast,
            Self::Reduce => Collective::Reduce,
            Self::Gather => Collective::Gather,
            Self::Scatter => Collective::Scatter,
            Self::SendRecv => return Kind::SendRecv,
        })
    }
}

impl Message {
    /// The elements in a block. As in nccl-tests, the size is that of the larger buffer.
    pub fn count(self) -> usize {
        let [send, recv] = self.op.kind().blocks(self.ranks as usize);
        self.bytes / self.element.bytes() / send.max(recv)
    }

    /// The elements in `send` and in `recv`.
    pub fn lengths(self) -> [usize; 2] {
        self.op.kind().blocks(self.ranks as usize).map(|blocks| blocks * self.count())
    }

    pub fn input(self, rank: u32, address: u64) -> Sums {
        Sums { address, first: 0, count: self.lengths()[0], of: rank..rank + 1 }
    }

    /// Each block that `rank` receives.
    pub fn outputs(self, rank: u32, address: u64) -> Vec<Sums> {
        let (Self { op, ranks, element, .. }, count) = (self, self.count());
        let [sent, received] = op.kind().blocks(ranks as usize);
        let block = |index: u32| Sums {
            address: address + (index as usize * count * element.bytes()) as u64,
            first: if sent > 1 { rank as usize * count } else { 0 },
            count,
            of: match op {
                Op::AllReduce | Op::ReduceScatter | Op::Reduce => 0..ranks,
                Op::AllGather | Op::AllToAll | Op::Gather => index..index + 1,
                Op::Broadcast | Op::Scatter => ROOT..ROOT + 1,
                Op::SendRecv => (rank + ranks - 1) % ranks..(rank + ranks - 1) % ranks + 1,
            },
        };
        let receives = rank == ROOT || !matches!(op, Op::Reduce | Op::Gather);
        (0..received as u32).filter(|_| receives).map(block).collect()
    }
}

#[cfg(test)]
mod tests {
    use symfuse::{CollectiveOptions, Collectives, Options, ReduceOp, World};

    use super::*;
    use crate::operation::{Combine, Operation};
    use crate::pattern::{Element, Patterns};

    #[test]
    fn each_operations_outputs_are_those_that_it_gives() {
        let world = World::cpu(4, &Options::new()).unwrap();
        let blocks = world.each(|comm| {
            let (patterns, send, mut recv) = (Patterns::new(comm)?, comm.alloc::<f32>(64)?, comm.alloc::<f32>(64)?);
            let (on, mut blocks) = (Collectives::new(comm, &CollectiveOptions::new())?, 0);
            for op in Op::ALL {
                let message = Message { op, ranks: 4, element: Element::F32, bytes: 256 };
                let ([sent, received], outputs) = (message.lengths(), message.outputs(comm.rank(), recv.address()));
                let operation = Operation { kind: op.kind(), combine: Combine::Op(ReduceOp::Sum), root: ROOT };
                // SAFETY: the buffers are this rank's, and the stream orders their uses.
                unsafe {
                    patterns.write(Element::F32, &message.input(comm.rank(), send.address()))?;
                    let (from, to) = (send.slice(..sent)?.into(), recv.slice_mut(..received)?.into());
                    operation.call(&on, [comm.rank(), 4], Some(from), to)?;
                    for output in outputs {
                        assert!(patterns.are_right(Element::F32, &output)?, "{op:?}");
                        blocks += 1;
                    }
                }
            }
            Ok(blocks)
        });
        assert_eq!(blocks.unwrap(), [18, 13, 13, 13]);
    }
}
