//! All-reduce, reduce-scatter and all-gather across nodes: the moves within each node, and NCCL along
//! each rail, which joins the ranks that have the same place in their nodes. A rank's network thus
//! carries only its own share.
//!
//! The contract is that of [the moves](super::moves).

use std::iter;

use symfuse_kernels::entries::{FENCED, Parts, TO_ALL};

use super::call::{Collective, Transfer};
use super::lsa::Lsa;
use super::moves::{Moves, Side, alone, parts, share_of, shared};
use super::network::{self, Scope};
use super::operand::Place;
use super::operator::Reduction;
use super::{CALL, ReduceOp};
use crate::Result;

pub(super) fn has_hierarchy(collective: Collective) -> bool {
    matches!(collective, Collective::AllReduce | Collective::ReduceScatter | Collective::AllGather)
}

/// The operator at both levels, and whether their result is divided afterwards. An average of
/// averages rounds twice, so it is only for the types whose sum could overflow. The scalar has been applied in staging.
pub(super) fn at_each_level(by: Reduction) -> (Reduction, bool) {
    let divides = by.op == ReduceOp::Average && !matches!(by.element.name, "f16" | "e4m3" | "e5m2");
    (Reduction { op: if divides { ReduceOp::Sum } else { by.op }, scalar: None, ..by }, divides)
}

/// NCCL connects ranks in the first call of each of its algorithms, and may wait for the GPU then. In
/// a collective, a rank that shares the GPU could be waiting there for this one's next launch.
/// So the set-up makes calls of every size that NCCL might treat differently.
pub(super) fn connect_rail(lsa: &Lsa) -> Result<()> {
    let ([send, recv], longest) = (lsa.staging.slots(0), lsa.staging.piece(lsa.nodes()));
    let sum = Reduction::of::<u8>(ReduceOp::Sum);
    let sizes = iter::successors(Some(longest), |&bytes| (bytes >= 8).then_some(bytes / 8));
    for bytes in sizes {
        for (collective, reduction) in
            [(Collective::AllReduce, Some(sum)), (Collective::ReduceScatter, Some(sum)), (Collective::AllGather, None)]
        {
            let transfer = Transfer::along_a_rail(send, recv, bytes, reduction);
            // SAFETY: a slot holds a block for each node, and all ranks are here.
            unsafe { network::collective(&lsa.rank, Scope::Rail, collective, &transfer, None) }?;
        }
    }
    lsa.rank.as_gpu().map_or(Ok(()), |gpu| gpu.await_nccl(CALL))?;
    lsa.rank.synchronize()
}

impl Moves<'_> {
    /// A side with one block is never staged, so its slot in `spare` is free for a block from each node.
    pub unsafe fn across_nodes(
        &self,
        collective: Collective,
        from: Side,
        to: Side,
        spare: [Place; 2],
        bytes: u64,
    ) -> Result<()> {
        let (reduction, divides) = self.reduction.map(at_each_level).unzip();
        let (within, team, nodes) = (Moves { reduction, ..*self }, self.team(), self.lsa.nodes());
        // This rank's block in the first node, and the step to the next node's.
        let on_rail = |side: Side| {
            Ok::<_, crate::Error>((
                shared(side.place)?.add(u64::from(team.rank()) * side.step),
                u64::from(team.size()) * side.step,
            ))
        };
        let along_the_rail = |send: Place, recv: Place, bytes: u64| {
            let transfer = Transfer::along_a_rail(send, recv, bytes, reduction);
            // SAFETY: see the module's contract. A rail's ranks have shares of one length.
            unsafe {
                network::collective(&self.lsa.rank, Scope::Rail, collective, &transfer, self.stream)?;
                if divides == Some(true) { self.divide(recv, bytes, self.lsa.rank.properties.size) } else { Ok(()) }
            }
        };
        // SAFETY: see the module's contract.
        unsafe {
            match collective {
                Collective::AllGather => {
                    along_the_rail(from.place, spare[0], bytes)?;
                    let (to, step) = on_rail(to)?;
                    self.copy(Parts {
                        to,
                        ..parts((spare[0].local(), bytes), (0, step), nodes, bytes, FENCED | TO_ALL)
                    })
                }
                Collective::ReduceScatter => {
                    let (from, step) = on_rail(from)?;
                    for node in 0..u64::from(nodes) {
                        within.reduce(from.add(node * step), alone(spare[1].local() + node * bytes), bytes, 0)?;
                    }
                    along_the_rail(spare[1], to.place, bytes)
                }
                _ => {
                    let share = share_of(bytes, team.rank(), team.size());
                    let (own, bytes) = (to.place.at(share.start), share.end - share.start);
                    within.reduce(shared(from.place)?.add(share.start), alone(own.local()), bytes, 0)?;
                    along_the_rail(own, own, bytes)?;
                    self.copy_to_all(own.local(), shared(own)?, bytes)
                }
            }
        }
    }
}
