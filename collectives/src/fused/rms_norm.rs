//! An RMSNorm, with or without the all-reduce before it.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use symfuse_fused::rms_norm::{self, Norm, Route, SCALE_PER_TOKEN, STATIC_SCALE, UNQUANTISED};
use symfuse_host::{Buffer, Input, Output, Plain, Result, Side, Signature, require};
use symfuse_kernels::{Element, ElementType, F8E4M3, bf16, f16};

use super::norm_plan::{Layout, MAX_HIDDEN, NormPlan};
use super::{element_name, no_kernel, pieces};
use crate::calls::operations;
use crate::{Calls, Collective, FUSED_PTX};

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
    values: Buffer<'a>,
    scales: Buffer<'a>,
    format: u32,
    scale: f32,
    element: PhantomData<T>,
}

impl<'a, T: NormElement> Normed<'a, T> {
    /// Stores the result in units of `scale`.
    pub fn fp8(values: impl Into<Output<'a, F8E4M3>>, scale: f32) -> Self {
        Self::new(values.into(), STATIC_SCALE, scale)
    }

    /// Stores each token in units of its own, which go to `scales`: its largest magnitude over 448,
    /// and at least `f32::MIN_POSITIVE`.
    pub fn fp8_per_token(values: impl Into<Output<'a, F8E4M3>>, scales: impl Into<Output<'a, f32>>) -> Self {
        Self { scales: scales.into().named("scales"), format: SCALE_PER_TOKEN, ..Self::fp8(values, 1.0) }
    }

    fn new<U: Plain>(values: Output<'a, U>, format: u32, scale: f32) -> Self {
        Self { values: values.named("output"), scales: Buffer::default(), format, scale, element: PhantomData }
    }
}

impl<'a, T: NormElement, B: Into<Output<'a, T>>> From<B> for Normed<'a, T> {
    fn from(values: B) -> Self {
        Self::new(values.into(), UNQUANTISED, 1.0)
    }
}

impl<T> fmt::Debug for Normed<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Normed").finish_non_exhaustive()
    }
}

operations! {
    /// Sums all ranks' `input`, adds that to `residual`, and stores each token's RMSNorm to `output`.
    /// A token is as long as `weight`, up to 32,768 elements.
    ///
    /// The bits are those of [`all_reduce`](Self::all_reduce) and then
    /// [`add_rms_norm`](Self::add_rms_norm), and a token's do not depend on the other tokens. Only
    /// `input` is shared: the other buffers may be of either kind, and differ between ranks.
    ///
    /// It needs symfuse's own kernels and ranks in one node, and cannot be part of a [`group`](crate::group).
    fn all_reduce_rms_norm[T: NormElement](
        input: impl Into<Input<'a, T>>,
        residual: impl Into<Output<'a, T>>,
        weight: impl Into<Input<'a, T>>,
        epsilon: f32,
        output: impl Into<Normed<'a, T>>
    ) = |calls| calls.normalise(true, output.into().with(input.into(), residual.into(), weight.into()), epsilon);

    /// The steps of [`all_reduce_rms_norm`](Self::all_reduce_rms_norm) after the sum, on this rank alone.
    ///
    /// `residual` becomes `r = input + residual`, rounded to `T`. The output is
    /// `r * weight / sqrt(mean(r²) + epsilon)`, computed in `f32` and rounded once.
    ///
    /// It needs symfuse's own kernels, and cannot be part of a [`group`](crate::group). Ranks that share a
    /// GPU make the first call for each type together, as it loads the kernel.
    fn add_rms_norm[T: NormElement](
        input: impl Into<Input<'a, T>>,
        residual: impl Into<Output<'a, T>>,
        weight: impl Into<Input<'a, T>>,
        epsilon: f32,
        output: impl Into<Normed<'a, T>>
    ) = |calls| calls.normalise(false, output.into().with(input.into(), residual.into(), weight.into()), epsilon);
}

/// A call's buffers, whatever their type.
struct Operands<'a> {
    /// The input, the residual, the weight, the output and the scales.
    buffers: [Buffer<'a>; 5],
    element: ElementType,
    format: u32,
    scale: f32,
}

impl<'a, T: NormElement> Normed<'a, T> {
    fn with(self, input: Input<'a, T>, residual: Output<'a, T>, weight: Input<'a, T>) -> Operands<'a> {
        let input = input.named("input").loaded_by_peers();
        let buffers = [input, residual.named("residual"), weight.named("weight"), self.values, self.scales];
        Operands { buffers, element: T::TYPE, format: self.format, scale: self.scale }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct NormSignature {
    count: u64,
    hidden: u32,
    element: u32,
}

impl Signature for NormSignature {
    const NAME: &'static str = "all_reduce_rms_norm";

    fn describe(&self, buffers: &str) -> String {
        let element = element_name(self.element);
        format!("{}({} {element}, rows of {}{buffers})", Self::NAME, self.count, self.hidden)
    }

    fn difference(&self, other: &Self) -> &'static str {
        match (self.element == other.element, self.hidden == other.hidden) {
            (false, _) => "type",
            (_, false) => "hidden size",
            _ => "count",
        }
    }
}

/// The numbers of tokens and of elements in each.
fn shape(sides: &[Side; 5], format: u32) -> Result<(usize, u32)> {
    let [input, residual, hidden, output, scales] = sides.map(|side| side.len as usize);
    require!((1..=MAX_HIDDEN).contains(&hidden), "`weight` has {hidden} elements; a token has from 1 to {MAX_HIDDEN}");
    require!(
        input.is_multiple_of(hidden),
        "`input` has {input} elements and `weight` has {hidden}; `input` must be whole tokens of that length"
    );
    for (name, len) in [("residual", residual), ("output", output)] {
        require!(len == input, "`input` has {input} elements and `{name}` has {len}; they must match");
    }
    let tokens = input / hidden;
    require!(
        format != SCALE_PER_TOKEN || scales == tokens,
        "`scales` has {scales} elements and there are {tokens} tokens; it needs one for each"
    );
    Ok((tokens, hidden as u32))
}

impl<'a> Calls<'_, 'a> {
    fn normalise(&self, sums_first: bool, operands: Operands<'a>, epsilon: f32) -> Result<()> {
        let name = if sums_first { NormSignature::NAME } else { "add_rms_norm" };
        let lsa =
            self.lsa_for_fusing(name, sums_first, "use `all_reduce`, and `add_rms_norm` with the LSA algorithm")?;
        let (Operands { buffers, element, format, scale }, executor) = (operands, &self.collectives.executor);
        let signature =
            NormSignature { count: buffers[0].len() as u64, hidden: buffers[2].len() as u32, element: element as u32 };
        let call = executor.call(signature, buffers).on(self.stream);

        (if sums_first { call } else { call.alone() }).run(|launches, sides| {
            let (tokens, hidden) = shape(&sides, format)?;
            require!(
                epsilon.is_finite() && epsilon >= 0.0,
                "`epsilon` is {epsilon}; it must be finite and not negative"
            );
            require!(
                scale > 0.0 && scale.is_normal(),
                "the fp8 scale is {scale}; it must be a positive, normal number"
            );
            let [row_bytes, output_bytes] = [0, 3].map(|side| u64::from(hidden) * sides[side].item_bytes);
            let staging = sides[0].is_staged.then(|| executor.piece_bytes(1));
            let plan =
                if sums_first { NormPlan::fused(lsa, tokens, hidden, staging)? } else { NormPlan::local(lsa, hidden) };

            let [input, residual, weight, output, scales] = sides.map(|side| side.place.local());
            // SAFETY: that is the whole of a written buffer.
            unsafe { launches.poisons(output, tokens as u64 * output_bytes, false) };
            let output_bits = if format == UNQUANTISED { output } else { 2 * output };
            let is_aligned = (row_bytes | input | residual | weight | output_bits).is_multiple_of(16);
            let kernel = |is_aligned| rms_norm::kernel(plan.route, is_aligned, element).ok_or_else(no_kernel);
            executor.load_for_peers(kernel(!is_aligned)?, FUSED_PTX)?;
            let function = executor.load(kernel(is_aligned)?, FUSED_PTX, None)?;
            let longest = plan.piece.min(tokens).max(1);
            if plan.route == Route::Spread {
                // Its blocks wait for each other.
                launches.check(&function, plan.layout(longest as u32).grid)?;
            }

            let is_staged = sides[0].is_staged && matches!(plan.route, Route::Pull | Route::Pair);
            let piece_bytes = longest as u64 * row_bytes;
            let pieces = pieces(lsa, lsa.plan_pull(Collective::AllGather, piece_bytes), Some(piece_bytes));
            // SAFETY: the buffers have these tokens. The peers have read a piece by the time that its kernel ends.
            unsafe {
                launches.in_pieces([Side { is_staged, ..sides[0].in_chunks_of_bytes(1) }], pieces, |launches, piece| {
                    let (first, count) = (piece.start / row_bytes, (piece.len / row_bytes) as u32);
                    let Layout { grid, per_block, row_warps, per_warp, share } = plan.layout(count);
                    let norm = Norm {
                        input: piece.places[0].sym_ptr(),
                        sums: lsa.sums(),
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
                        shots: plan.shots,
                        reserved: 0,
                    };
                    launches.launch_uncompared(&function, grid, (norm,))
                })
            }
        })
    }
}
