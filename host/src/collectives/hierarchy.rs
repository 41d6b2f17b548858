//! All-reduce, reduce-scatter and all-gather across nodes: the moves within each node, and NCCL along
//! each rail, which joins the ranks that have the same place in their nodes. A rank's network thus
//! carries only its own share.
//!
//! The contract is that of [the moves](super::moves).

use std::iter;

use symfuse_kernels::bf16;
use symfuse_kernels::entries::{DIVISOR_SHIFT, FENCED, Parts, TO_ALL};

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

/// How a reduction is done in two levels. Its scalar has been applied in staging.
#[derive(Clone, Copy)]
pub(super) struct Levels {
    pub within: Reduction,
    along: Reduction,
    /// Whether the total is divided afterwards.
    pub divides: bool,
    /// The power of two by which each node's sum is divided first.
    headroom: u32,
}

impl Levels {
    /// An average of averages rounds twice, so it is only for the floats that have no range to spare. The
    /// others' sums are divided by a power of two, which keeps the total finite and rounds only a subnormal.
    pub fn of(by: Reduction, lsa: &Lsa) -> Self {
        let (by, sum) = (Reduction { scalar: None, ..by }, Reduction { op: ReduceOp::Sum, scalar: None, ..by });
        let headroom = lsa.rank.properties.size.next_power_of_two();
        let inverse = 1.0 / headroom as f32;
        let inverse = match (by.op, by.element.name) {
            (ReduceOp::Average, "f64") => f64::from(inverse).to_bits(),
            (ReduceOp::Average, "f32") => inverse.to_bits().into(),
            (ReduceOp::Average, "bf16") => bf16::from_f32(inverse).to_bits().into(),
            (ReduceOp::Average, name) if name.starts_with(['i', 'u']) => {
                return Self { within: sum, along: sum, divides: true, headroom: 1 };
            }
            _ => return Self { within: by, along: by, divides: false, headroom: 1 },
        };
        // A node of one rank only copies.
        let along = Reduction { scalar: (lsa.limits.ranks == 1).then_some(inverse), ..sum };
        Self { within: by, along, divides: true, headroom }
    }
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
            let transfer = Transfer::step(send, recv, bytes, reduction);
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
        let (levels, team, nodes) = (self.reduction.map(|by| Levels::of(by, self.lsa)), self.team(), self.lsa.nodes());
        let within = Moves { reduction: levels.map(|levels| levels.within), ..*self };
        let headroom = levels.map_or(1, |levels| levels.headroom);
        // SAFETY: see the module's contract.
        let reduce = |from, to: u64, bytes| unsafe { within.reduce(from, alone(to), bytes, headroom << DIVISOR_SHIFT) };
        // This rank's block in the first node, and the step to the next node's.
        let on_rail = |side: Side| {
            Ok::<_, crate::Error>((
                shared(side.place)?.add(u64::from(team.rank()) * side.step),
                u64::from(team.size()) * side.step,
            ))
        };
        let along_the_rail = |send: Place, recv: Place, bytes: u64| {
            let transfer = Transfer::step(send, recv, bytes, levels.map(|levels| levels.along));
            // SAFETY: see the module's contract. A rail's ranks have shares of one length.
            unsafe {
                network::collective(&self.lsa.rank, Scope::Rail, collective, &transfer, self.stream)?;
                let divides = levels.is_some_and(|levels| levels.divides);
                if divides { self.divide(recv, bytes, self.lsa.rank.properties.size, headroom) } else { Ok(()) }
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
                        reduce(from.add(node * step), spare[1].local() + node * bytes, bytes)?;
                    }
                    along_the_rail(spare[1], to.place, bytes)
                }
                _ => {
                    let share = share_of(bytes, team.rank(), team.size());
                    let (own, bytes) = (to.place.at(share.start), share.end - share.start);
                    reduce(shared(from.place)?.add(share.start), own.local(), bytes)?;
                    along_the_rail(own, own, bytes)?;
                    self.copy_to_all(own.local(), shared(own)?, bytes)
                }
            }
        }
    }
}
