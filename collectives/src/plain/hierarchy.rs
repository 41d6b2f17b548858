//! All-reduce, reduce-scatter and all-gather across nodes: the moves within each node, and NCCL along
//! each rail, which joins the ranks that have the same place in their nodes. A rank's network thus
//! carries only its own share.
//!
//! The contract is that of [the moves](super::moves).

use symfuse_collective_kernels::DIVISOR_SHIFT;
use symfuse_host::{Place, Reduction, Result, Transfer};
use symfuse_kernels::{ElementType, FENCED, Parts, SymPtr, TO_ALL, bf16};

use super::moves::{Chunks, Moves, parts, share_of};
use crate::lsa::Lsa;
use crate::{Collective, ReduceOp};

/// How a reduction is done in two levels. Its scalar has been applied in staging.
#[derive(Clone, Copy)]
pub struct Levels {
    pub within: ReduceOp,
    along: Reduction,
    /// Whether the total is divided afterwards.
    pub divides: bool,
    /// The power of two by which each node's sum is divided first.
    headroom: u32,
}

impl Levels {
    /// An average of averages rounds twice, so it is only for the floats that have no range to spare. The
    /// others' sums are divided by a power of two, which keeps the total finite and rounds only a subnormal.
    pub fn of(Reduction { op, element, .. }: Reduction, lsa: &Lsa) -> Self {
        use ElementType::*;
        let (along, headroom) =
            (Reduction::new(ReduceOp::Sum, element), (lsa.nodes * lsa.limits.ranks).next_power_of_two());
        match (op, element) {
            (ReduceOp::Average, F64 | F32 | Bf16) => Self { within: op, along, divides: true, headroom },
            (ReduceOp::Average, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64) => {
                Self { within: ReduceOp::Sum, along, divides: true, headroom: 1 }
            }
            _ => Self { within: op, along: Reduction::new(op, element), divides: false, headroom: 1 },
        }
    }

    /// A node of one rank only copies, so there NCCL makes the headroom.
    fn along(self, ranks_in_node: u32) -> Reduction {
        let inverse = 1.0 / self.headroom as f32;
        let inverse = match self.along.element {
            ElementType::F64 => f64::from(inverse).to_bits(),
            ElementType::F32 => inverse.to_bits().into(),
            _ => bf16::from_f32(inverse).to_bits().into(),
        };
        Reduction { scalar: (ranks_in_node == 1 && self.headroom > 1).then_some(inverse), ..self.along }
    }
}

impl Moves<'_> {
    /// A side with one chunk is never staged, so its slot in `spare` is free for a chunk from each node.
    pub unsafe fn across_nodes(
        &self,
        collective: Collective,
        from: Chunks,
        to: Chunks,
        spare: [Place; 2],
        bytes: u64,
    ) -> Result<()> {
        let (levels, team, nodes) = (self.reduction.map(|by| Levels::of(by, self.lsa)), self.team(), self.lsa.nodes);
        let headroom = levels.map_or(1, |levels| levels.headroom);
        // SAFETY: see the module's contract.
        let reduce =
            |from, to, bytes| unsafe { self.reduce(from, SymPtr::local_only(to), bytes, headroom << DIVISOR_SHIFT) };
        // This rank's chunk in the first node, and the step to the next node's.
        let on_rail = |Chunks { place, step, .. }| {
            (place.sym_ptr::<u8>().add(u64::from(team.rank()) * step), u64::from(team.size()) * step)
        };
        let along_the_rail = |send: Place, recv: Place, bytes: u64| {
            let transfer = Transfer {
                scatters: collective == Collective::ReduceScatter,
                reduction: levels.map(|levels| levels.along(team.size())),
                send: Some(send.address()),
                recv: Some(recv.address()),
                bytes,
                on_rail: true,
                ..Transfer::default()
            };
            // SAFETY: see the module's contract. A rail's ranks have shares of one length.
            unsafe {
                self.launches.transfer(transfer)?;
                let divides = levels.is_some_and(|levels| levels.divides);
                if divides { self.divide(recv, bytes, nodes * team.size(), headroom) } else { Ok(()) }
            }
        };
        // SAFETY: see the module's contract.
        unsafe {
            match collective {
                Collective::AllGather => {
                    along_the_rail(from.place, spare[0], bytes)?;
                    let (to, step) = on_rail(to);
                    self.copy(Parts {
                        to,
                        ..parts((spare[0].local(), bytes), (0, step), nodes, bytes, FENCED | TO_ALL)
                    })
                }
                Collective::ReduceScatter => {
                    let (from, step) = on_rail(from);
                    for node in 0..u64::from(nodes) {
                        reduce(from.add(node * step), spare[1].local() + node * bytes, bytes)?;
                    }
                    along_the_rail(spare[1], to.place, bytes)
                }
                _ => {
                    let share = share_of(bytes, team.rank(), team.size());
                    let (own, bytes) = (to.place.at(share.start), share.end - share.start);
                    reduce(from.place.at(share.start).sym_ptr(), own.local(), bytes)?;
                    along_the_rail(own, own, bytes)?;
                    self.copy_to_all(own.local(), own.sym_ptr(), bytes)
                }
            }
        }
    }
}
