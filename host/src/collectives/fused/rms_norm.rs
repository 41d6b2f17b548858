//! The checks and the launches of an RMSNorm.

use std::fmt;
use std::marker::PhantomData;

use symfuse_fused::rms_norm::{Norm, SCALE_PER_TOKEN, STATIC_SCALE, UNQUANTISED};
use symfuse_kernels::{Element, F8E4M3, bf16, f16};

use super::norm_plan::{Layout, MAX_HIDDEN, NormPlan, Route};
use super::{Argument, sign};
use crate::collectives::moves::{Moves, alone, parts};
use crate::collectives::operand::Place;
use crate::element::ElementType;
use crate::error::require;
use crate::signature::{Description, RMS_NORM};
use crate::{Backend, Calls, Collective, Input, Output, Plain, Result};

/// A type that RMSNorm works on: [`f16`](struct@f16) or [`bf16`].
pub trait NormElement: Element<Wide = f32> + Plain + Sealed {}

pub trait Sealed {}

impl Sealed for f16 {}
impl Sealed for bf16 {}
impl NormElement for f16 {}
impl NormElement for bf16 {}

/// Where an RMSNorm's result goes: any buffer of `T` that can be written, or one of the fp8 forms.
///
/// Those round the result to `T` first, as a separate step would find it, and then multiply by the
/// inverse of the scale and saturate.
pub struct Normed<'a, T> {
    values: Option<Argument<'a>>,
    scales: Option<Argument<'a>>,
    format: u32,
    scale: f32,
    element: PhantomData<T>,
}

impl<'a, T: NormElement> Normed<'a, T> {
    /// Stores the result in units of `scale`.
    pub fn fp8(values: impl Into<Output<'a, F8E4M3>>, scale: f32) -> Self {
        let values = Argument::written::<F8E4M3>("`output`", values.into().0);
        Self { values, scales: None, format: STATIC_SCALE, scale, element: PhantomData }
    }

    /// Stores each token in units of its own, which go to `scales`: its largest magnitude over 448,
    /// and at least `f32::MIN_POSITIVE`.
    pub fn fp8_per_token(values: impl Into<Output<'a, F8E4M3>>, scales: impl Into<Output<'a, f32>>) -> Self {
        let scales = Argument::written::<f32>("`scales`", scales.into().0);
        Self { scales, format: SCALE_PER_TOKEN, ..Self::fp8(values, 1.0) }
    }
}

impl<'a, T: NormElement, B: Into<Output<'a, T>>> From<B> for Normed<'a, T> {
    fn from(values: B) -> Self {
        let values = Argument::written::<T>("`output`", values.into().0);
        Self { values, scales: None, format: UNQUANTISED, scale: 1.0, element: PhantomData }
    }
}

impl<T> fmt::Debug for Normed<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Normed").finish_non_exhaustive()
    }
}

/// A call's buffers, whatever their type.
pub(crate) struct Operands<'a> {
    /// The input, the residual, the weight, the output and the scales.
    arguments: [Option<Argument<'a>>; 5],
    element: ElementType,
    format: u32,
    scale: f32,
}

impl<'a> Operands<'a> {
    pub fn new<T: Element>(
        input: Input<'a, T>,
        residual: Output<'a, T>,
        weight: Input<'a, T>,
        to: Normed<'a, T>,
    ) -> Self {
        let arguments = [
            Argument::read::<T>("`input`", input.0),
            Argument::written::<T>("`residual`", residual.0),
            Argument::read::<T>("`weight`", weight.0),
            to.values,
            to.scales,
        ];
        Self { arguments, element: ElementType::of::<T>(), format: to.format, scale: to.scale }
    }

    /// The numbers of tokens and of elements in each.
    fn shape(&self) -> Result<(usize, u32)> {
        let [input, residual, hidden, output, scales] =
            self.arguments.each_ref().map(|argument| argument.as_ref().map_or(0, |argument| argument.buffer.len));
        require!(
            (1..=MAX_HIDDEN).contains(&hidden),
            "`weight` has {hidden} elements; a token has from 1 to {MAX_HIDDEN}"
        );
        require!(
            input.is_multiple_of(hidden),
            "`input` has {input} elements and `weight` has {hidden}; `input` must be whole tokens of that length"
        );
        for (name, len) in [("residual", residual), ("output", output)] {
            require!(len == input, "`input` has {input} elements and `{name}` has {len}; they must match");
        }
        let tokens = input / hidden;
        require!(
            self.format != SCALE_PER_TOKEN || scales == tokens,
            "`scales` has {scales} elements and there are {tokens} tokens; it needs one for each"
        );
        Ok((tokens, hidden as u32))
    }
}

impl<'a> Calls<'_, 'a> {
    pub(crate) fn normalise(&self, sums_first: bool, operands: Operands<'_>, epsilon: f32) -> Result<()> {
        let lsa = self.lsa_for_fusing(sums_first, "use `all_reduce`, and `add_rms_norm` with the LSA algorithm")?;
        let ((tokens, hidden), Operands { arguments, element, format, scale }) = (operands.shape()?, operands);
        require!(epsilon.is_finite() && epsilon >= 0.0, "`epsilon` is {epsilon}; it must be finite and not negative");
        require!(scale > 0.0 && scale.is_normal(), "the fp8 scale is {scale}; it must be a positive, normal number");
        let row_bytes = 2 * u64::from(hidden);
        let output_bytes = if format == UNQUANTISED { row_bytes } else { hidden.into() };

        self.fuse(sums_first, arguments, |places, stream| {
            let is_plain = places[0].is_some_and(|input| input.shared.is_none());
            let plan =
                if sums_first { NormPlan::fused(lsa, tokens, hidden, is_plain)? } else { NormPlan::local(lsa, hidden) };
            let is_staged = is_plain && matches!(plan.route, Route::Pull | Route::Pair);
            let [input, residual, weight, output, scales] = places.map(|place| place.map_or(0, Place::local));
            let output_bits = if format == UNQUANTISED { output } else { 2 * output };
            let is_aligned = (row_bytes | input | residual | weight | output_bits).is_multiple_of(16);
            let call =
                Description { fused: hidden as u16, ..Description::of(RMS_NORM, element, tokens as u64 * row_bytes) };
            let signature = sign(call, places[0], places[3], tokens as u64 * output_bytes);
            let piece_bytes = plan.piece.min(tokens) as u64 * row_bytes;
            let moves = Moves::local(lsa, Collective::AllGather, piece_bytes, stream, signature);
            let load = |aligned| {
                lsa.kernels
                    .norm(plan.route.name(), aligned, element.name)
                    .map_err(|error| if sums_first { moves.explain(error) } else { error })
            };
            if matches!(lsa.rank.properties.backend, Backend::Gpu { ranks_on_device: 2.., .. }) {
                // A neighbour's alignment may differ, and it could not load its kernel while this one waits for it.
                load(!is_aligned)?;
            }
            let function = load(is_aligned)?;
            let only_meets = sums_first && tokens == 0;
            if is_staged || only_meets {
                moves.prepare_copy()?;
            }
            let grid = plan.layout(plan.piece.min(tokens).max(1) as u32).grid;
            function.check(&lsa.dev_comm, grid)?;
            if let Route::Spread(_) = plan.route {
                // Its blocks wait for each other.
                function.check_partition(stream, &lsa.dev_comm, grid)?;
            }

            Ok(move || {
                if only_meets {
                    moves.meet_peers()?;
                }
                for first in (0..tokens).step_by(plan.piece) {
                    let (count, first) = (plan.piece.min(tokens - first) as u32, first as u64);
                    let (from, slot) = (input + first * row_bytes, lsa.staging.slots(0)[0]);
                    let window = if is_staged {
                        slot.shared
                    } else {
                        places[0].and_then(|own| own.at(first * row_bytes).shared)
                    };
                    let Layout { grid, per_block, row_warps, per_warp, share } = plan.layout(count);
                    let norm = Norm {
                        input: window.unwrap_or(alone(from)),
                        sums: lsa.staging.sums(),
                        residual: residual + first * row_bytes,
                        weight,
                        output: output + first * output_bytes,
                        scales: scales + first * size_of::<f32>() as u64,
                        tokens: count,
                        hidden,
                        epsilon,
                        inverse_hidden: 1.0 / hidden as f32,
                        inverse_scale: 1.0 / scale,
                        format,
                        per_block,
                        row_warps,
                        per_warp,
                        share,
                        shots: plan.route.shots(),
                        reserved: 0,
                    };
                    // SAFETY: the buffers are checked and have these tokens. The peers have read the
                    // slot by the time that the kernel ends.
                    unsafe {
                        if is_staged {
                            moves.before_the_end().copy(parts(
                                (from, 0),
                                (slot.local(), 0),
                                1,
                                u64::from(count) * row_bytes,
                                0,
                            ))?;
                        }
                        moves.launch_with(&function, grid, (norm,))?;
                    }
                }
                Ok(())
            })
        })
    }
}
