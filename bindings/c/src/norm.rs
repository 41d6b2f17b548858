//! The fused RMSNorm. The contract of every call is the header's.

use std::ffi::c_void;

use symfuse_collectives::{Calls, NormElement, NormWeight, Normed, RmsNorm};
use symfuse_host::cudarc::driver::sys::CUstream;
use symfuse_host::{Error, Input, Output, Result, Stream};
use symfuse_kernels::{bf16, f16};

use crate::codes::{DataType, DataTypeCode};
use crate::comm::{Comm, rank};
use crate::group;
use crate::norm_options::{Choices, Form, NormOptions};
use crate::status::{Status, report};

/// The elements that share a scale in symfuseNormFp8PerGroup.
const SCALE_GROUP: usize = 128;

/// Sums all ranks' `input`, adds that to `residual`, and stores each token's RMSNorm to `output`, within one node.
/// `weight` has `hidden` elements, up to 32,768, and the others that many for each token. None may overlap another
/// that is written. The type is symfuseFloat16 or symfuseBfloat16. Only `input` gains from being in a window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduceRmsNorm(
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    output: *mut c_void,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let norm =
        Norm { input, residual: Some(residual), weight, output: Some(output), tokens, hidden, epsilon, data_type };
    // SAFETY: the header's contract.
    unsafe { norm.run("symfuseAllReduceRmsNorm", || Ok(Choices::of(Form::Unquantised)), comm, stream) }
}

/// The same, with an e4m3 `output` in units of `scale`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduceRmsNormFp8(
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    output: *mut c_void,
    scale: f32,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let norm =
        Norm { input, residual: Some(residual), weight, output: Some(output), tokens, hidden, epsilon, data_type };
    // SAFETY: the header's contract.
    unsafe { norm.run("symfuseAllReduceRmsNormFp8", || Ok(Choices::of(Form::Fp8(scale))), comm, stream) }
}

/// The same, with each token in units of its own, which go to `scales`: its largest magnitude over 448.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduceRmsNormFp8PerToken(
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    output: *mut c_void,
    scales: *mut f32,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let norm =
        Norm { input, residual: Some(residual), weight, output: Some(output), tokens, hidden, epsilon, data_type };
    // SAFETY: the header's contract.
    unsafe { norm.run("symfuseAllReduceRmsNormFp8PerToken", || Ok(Choices::of(Form::PerToken(scales))), comm, stream) }
}

/// symfuseAllReduceRmsNorm with `options`, which may be null, and in which ranks may differ. A null `residual` is none:
/// the norm is then of the sum. An unquantised `output` may be `input`; if that is in a window, on all ranks or none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseAllReduceRmsNormWith(
    input: *const c_void,
    residual: *mut c_void,
    weight: *const c_void,
    output: *mut c_void,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
    options: *const NormOptions,
    comm: Comm,
    stream: CUstream,
) -> Status {
    let (residual, output) = ((!residual.is_null()).then_some(residual), (input != output).then_some(output));
    let norm = Norm { input, residual, weight, output, tokens, hidden, epsilon, data_type };
    // SAFETY: the header's contract.
    unsafe { norm.run("symfuseAllReduceRmsNormWith", || NormOptions::read(options), comm, stream) }
}

struct Norm {
    input: *const c_void,
    residual: Option<*mut c_void>,
    weight: *const c_void,
    /// `None` is `input`.
    output: Option<*mut c_void>,
    tokens: usize,
    hidden: usize,
    epsilon: f32,
    data_type: DataType,
}

impl Norm {
    unsafe fn run(self, name: &str, choices: impl FnOnce() -> Result<Choices>, comm: Comm, stream: CUstream) -> Status {
        const F16: DataType = DataTypeCode::Float16 as DataType;
        const BF16: DataType = DataTypeCode::Bfloat16 as DataType;
        // SAFETY: see the module's contract.
        unsafe {
            report(name, || {
                let calls = rank(comm).inspect_err(group::spoil)?.collectives.on_stream(Some(Stream::from_raw(stream)));
                let Choices { form, weight_bias, has_f32_weight, is_summed } =
                    choices().map_err(|error| calls.refuse(error))?;
                let refuse = |error| if is_summed { error } else { calls.refuse(error) };
                group::keep_out("a norm").map_err(refuse)?;
                let typed = match (self.data_type, has_f32_weight) {
                    (F16, false) => Self::typed::<f16, f16>,
                    (F16, true) => Self::typed::<f16, f32>,
                    (BF16, false) => Self::typed::<bf16, bf16>,
                    (BF16, true) => Self::typed::<bf16, f32>,
                    (code, _) => {
                        let why = format!("`dataType` is {code}; an RMSNorm takes f16 or bf16");
                        return Err(refuse(Error::InvalidArgument(why)));
                    }
                };
                typed(self, calls, form.map_err(refuse)?, weight_bias, is_summed)
            })
        }
    }

    unsafe fn typed<T: NormElement, W: NormWeight<T>>(
        self,
        calls: Calls,
        form: Form,
        weight_bias: f32,
        is_summed: bool,
    ) -> Result<()> {
        let Self { input, tokens, hidden, epsilon, .. } = self;
        let (len, output) = (tokens.saturating_mul(hidden), self.output.map_or(input as u64, |output| output as u64));
        // SAFETY: see the module's contract.
        unsafe {
            let (weight, fp8) = (Input::<W>::from_raw(self.weight as u64, hidden), Output::from_raw(output, len));
            let normed: Normed<'_, T> = match form {
                Form::Unquantised => Output::from_raw(output, len).into(),
                Form::Fp8(scale) => Normed::fp8(fp8, scale),
                Form::DeviceScale(scale) => Normed::fp8_with_device_scale(fp8, Input::from_raw(scale as u64, 1)),
                Form::PerToken(scales) => Normed::fp8_per_token(fp8, Output::from_raw(scales as u64, tokens)),
                Form::PerGroup(scales) => {
                    let groups = tokens.saturating_mul(hidden.div_ceil(SCALE_GROUP));
                    Normed::fp8_per_group(fp8, Output::from_raw(scales as u64, groups))
                }
            };
            let mut norm = match (self.output, form) {
                (None, Form::Unquantised) => RmsNorm::in_place(Output::from_raw(output, len), weight, epsilon),
                _ => RmsNorm::new(Input::from_raw(input as u64, len), weight, epsilon, normed),
            };
            if let Some(residual) = self.residual {
                norm = norm.residual(Output::from_raw(residual as u64, len));
            }
            norm = norm.weight_bias(weight_bias);
            if is_summed { calls.add_rms_norm_with(norm) } else { calls.all_reduce_rms_norm_with(norm) }
        }
    }
}
