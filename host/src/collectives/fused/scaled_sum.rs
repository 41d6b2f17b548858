//! The checks and the launches of a reduce-scatter that scales and casts.

use symfuse_fused::THREADS;
use symfuse_fused::scaled_sum::ScaledSum;
use symfuse_kernels::{Element, bf16, f16};

use super::{Argument, sign};
use crate::collectives::moves::{Moves, parts, shared};
use crate::collectives::operand::Place;
use crate::element::ElementType;
use crate::error::require;
use crate::signature::{Description, SCALED_SUM, index_of};
use crate::{Calls, Collective, Grid, Input, Output, Plain, Result};

/// A type whose sums can be scaled and cast: `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait ScaledElement: Element<Wide = f32> + Plain + Sealed {}

pub trait Sealed {}

impl Sealed for f32 {}
impl Sealed for f16 {}
impl Sealed for bf16 {}
impl ScaledElement for f32 {}
impl ScaledElement for f16 {}
impl ScaledElement for bf16 {}

impl<'a> Calls<'_, 'a> {
    pub(super) fn scaled_sum<T: Element, U: Element>(
        &self,
        send: Input<'a, T>,
        recv: Output<'a, U>,
        scale: f32,
    ) -> Result<()> {
        let lsa = self.lsa_for_fusing(true, "use `reduce_scatter`, and scale its result")?;
        let (sent, count, own, ranks) = (send.0.len, recv.0.len, lsa.rank.properties.rank, lsa.rank.properties.size);
        require!(
            sent as u128 == count as u128 * u128::from(ranks),
            "`send` has {sent} elements and `recv` has {count}, with {ranks} ranks; `send` must have as many for each rank"
        );
        let bytes = (count * size_of::<T>()) as u64;
        let arguments = [Argument::read::<T>("`send`", send.0), Argument::written::<U>("`recv`", recv.0)];

        self.fuse(true, arguments, |places, stream| {
            let (window, [from, to]) =
                (places[0].and_then(|send| send.shared), places.map(|place| place.map_or(0, Place::local)));
            let piece = if window.is_some() { bytes.max(1) } else { lsa.staging.piece(ranks) };
            let fused = index_of(ElementType::of::<U>()).into();
            let call = Description { fused, ..Description::of(SCALED_SUM, ElementType::of::<T>(), bytes) };
            let signature = sign(call, places[0], places[1], (count * size_of::<U>()) as u64);
            let moves = Moves::local(lsa, Collective::ReduceScatter, piece.min(bytes), stream, signature);
            let grid = Grid::new(moves.plan.blocks, moves.plan.block_threads.min(THREADS));
            let function = lsa.kernels.scaled_sum(T::NAME, U::NAME).map_err(|error| moves.explain(error))?;
            function.check(&lsa.dev_comm, grid)?;
            if window.is_none() || bytes == 0 {
                moves.prepare_copy()?;
            }

            Ok(move || {
                if bytes == 0 {
                    moves.meet_peers()?;
                }
                for start in (0..bytes).step_by(piece as usize) {
                    let (length, slot) = (piece.min(bytes - start), lsa.staging.slots(0)[0]);
                    let call = ScaledSum {
                        from: window.map_or_else(|| shared(slot), Ok)?.add(u64::from(own) * piece),
                        to: to + start / size_of::<T>() as u64 * size_of::<U>() as u64,
                        count: length / size_of::<T>() as u64,
                        scale,
                        reserved: 0,
                    };
                    // SAFETY: the buffers are checked, and peers use the slot only between the kernel's barriers.
                    unsafe {
                        if window.is_none() {
                            moves.before_the_end().copy(parts(
                                (from + start, bytes),
                                (slot.local(), piece),
                                ranks,
                                length,
                                0,
                            ))?;
                        }
                        moves.launch_with(&function, grid, (call,))?;
                    }
                }
                Ok(())
            })
        })
    }
}
