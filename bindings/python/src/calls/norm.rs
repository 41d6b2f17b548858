//! The fused RMSNorm, for types and options that are chosen at run time.

use pyo3::FromPyObject;
use symfuse_collectives::{Calls, NormElement, NormWeight, Normed, RmsNorm};
use symfuse_host::Result;
use symfuse_kernels::{bf16, f16};

use crate::calls::spans::{Span, Use};
use crate::error::renamed;
use crate::state::State;

// The output's forms, as Python numbers them.
const IN_PLACE: u8 = 0;
const UNQUANTISED: u8 = 1;
const STATIC_SCALE: u8 = 2;
const DEVICE_SCALE: u8 = 3;
const SCALE_PER_TOKEN: u8 = 4;

#[derive(Clone, Copy, FromPyObject)]
pub struct Norm(
    /// Whether it sums first, is of `bf16`, has an `f32` weight, and has a residual.
    (bool, bool, bool, bool),
    /// The output's form.
    u8,
    /// The epsilon, the weight's bias and the static scale.
    (f32, f32, f32),
);

/// The input, the residual, the weight, the output and the scales.
pub type Spans = [Span; 5];

impl Norm {
    /// # Safety
    ///
    /// See the crate's contract.
    pub unsafe fn run(self, state: &State, spans: Spans, stream: usize) -> Result<()> {
        let Self((sums, is_bf16, has_f32_weight, _), form, _) = self;
        let typed = match (is_bf16, has_f32_weight) {
            (false, false) => Self::typed::<f16, f16>,
            (false, true) => Self::typed::<f16, f32>,
            (true, false) => Self::typed::<bf16, bf16>,
            (true, true) => Self::typed::<bf16, f32>,
        };
        let are_written = [form == IN_PLACE, true, false, true, form != DEVICE_SCALE];
        // SAFETY: the same contract.
        unsafe {
            let calls = state.collectives.on_stream(state.stream(stream));
            let refuse = |cause| if sums { calls.refuse(cause) } else { cause };
            state
                .on_spans(spans, are_written.map(Use::written_if), refuse, |spans| typed(self, calls, spans))
                .map_err(renamed)
        }
    }

    unsafe fn typed<'a, T: NormElement, W: NormWeight<T>>(self, calls: Calls<'_, 'a>, spans: Spans) -> Result<()> {
        let Self((sums, _, _, has_residual), form, (epsilon, weight_bias, scale)) = self;
        let [input, residual, weight, output, scales] = spans;
        // SAFETY: see the crate's contract.
        let norm = unsafe {
            let apart = |normed: Normed<'a, T>| RmsNorm::new(input.input(), weight.input::<W>(), epsilon, normed);
            let norm = match form {
                IN_PLACE => RmsNorm::in_place(input.output(), weight.input::<W>(), epsilon),
                UNQUANTISED => apart(output.output().into()),
                STATIC_SCALE => apart(Normed::fp8(output.output(), scale)),
                DEVICE_SCALE => apart(Normed::fp8_with_device_scale(output.output(), scales.input())),
                SCALE_PER_TOKEN => apart(Normed::fp8_per_token(output.output(), scales.output())),
                _ => apart(Normed::fp8_per_group(output.output(), scales.output())),
            };
            if has_residual { norm.residual(residual.output()) } else { norm }.weight_bias(weight_bias)
        };
        if sums { calls.all_reduce_rms_norm_with(norm) } else { calls.add_rms_norm_with(norm) }
    }
}
