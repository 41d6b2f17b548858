//! The options of `symfuseAllReduceRmsNormWith`, and their checks.

use symfuse_host::{Error, Result, require};

use crate::fields::{check_reserved, flag, read_sized};

/// What an RMSNorm's `output` holds. The fp8 forms are e4m3, in units of their scales.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub enum NormFormatCode {
    /// The input's type.
    NormUnquantised = 0,
    /// With one scale: `scale`, or else the one at `deviceScale`.
    NormFp8 = 1,
    /// With a scale for each token, stored to `scales`: its largest magnitude over 448, and at least FLT_MIN.
    NormFp8PerToken = 2,
    /// The same for each 128 elements of a token. `scales` has a row of (hidden + 127) / 128 for each token.
    NormFp8PerGroup = 3,
}

/// Start from SYMFUSE_NORM_OPTIONS_INITIALIZER, and leave zero what the format does not use.
pub type NormOptions = NormOptionsFields;

// Later versions may only add fields, and must accept each earlier size.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NormOptionsFields {
    pub size: usize,
    /// A symfuseNormFormatCode.
    pub format: u32,
    /// A positive, normal number.
    pub scale: f32,
    /// One float on the GPU, which the kernel reads. Unless it is a positive, normal number, all of `output` is NaN.
    pub device_scale: *const f32,
    /// On the GPU.
    pub scales: *mut f32,
    /// What is added to each weight, in float. Gemma's is 1.
    pub weight_bias: f32,
    /// 1 if `weight` is float, whatever the input's type.
    pub has_float_weight: u32,
    /// 1 if `input` is the sum already. The call is then this rank's alone, and works across nodes too.
    pub is_summed: u32,
    pub reserved: u32,
}

#[derive(Clone, Copy)]
pub enum Form {
    Unquantised,
    Fp8(f32),
    DeviceScale(*const f32),
    PerToken(*mut f32),
    PerGroup(*mut f32),
}

/// Options that have been read.
pub struct Choices {
    /// Whether the call has peers decides how it is refused, so this error waits for that.
    pub form: Result<Form>,
    pub weight_bias: f32,
    pub has_f32_weight: bool,
    pub is_summed: bool,
}

impl Choices {
    pub fn of(form: Form) -> Self {
        Self { form: Ok(form), weight_bias: 0.0, has_f32_weight: false, is_summed: false }
    }
}

impl NormOptions {
    /// # Safety
    ///
    /// `options` is null, or points to as many bytes as its first field says.
    pub unsafe fn read(options: *const Self) -> Result<Choices> {
        if options.is_null() {
            return Ok(Choices::of(Form::Unquantised));
        }
        // SAFETY: the same contract, and any bits are options.
        let options @ Self { weight_bias, has_float_weight, is_summed, .. } =
            unsafe { read_sized("options", options, "NORM_OPTIONS") }?;
        let form = options.check_flags().and_then(|()| options.form());
        Ok(Choices { form, weight_bias, has_f32_weight: has_float_weight == 1, is_summed: is_summed == 1 })
    }

    fn check_flags(self) -> Result<()> {
        flag("options->hasFloatWeight", self.has_float_weight)?;
        flag("options->isSummed", self.is_summed)?;
        check_reserved(self.reserved)
    }

    /// A scale that the format does not use is refused, as `output` may then have another type than was meant.
    fn form(self) -> Result<Form> {
        use NormFormatCode::*;

        let Self { format, scale, device_scale, scales, .. } = self;
        let code = [NormUnquantised, NormFp8, NormFp8PerToken, NormFp8PerGroup]
            .into_iter()
            .find(|&code| code as u32 == format);
        let unknown = || format!("`options->format` is {format}, which is no format; pass one such as symfuseNormFp8");
        let (form, used, reason) = match code.ok_or_else(|| Error::InvalidArgument(unknown()))? {
            NormUnquantised => (Form::Unquantised, "", "the format is symfuseNormUnquantised"),
            NormFp8 if device_scale.is_null() => (Form::Fp8(scale), "scale", "the format is symfuseNormFp8"),
            NormFp8 => (Form::DeviceScale(device_scale), "deviceScale", "the scale is the one at `deviceScale`"),
            NormFp8PerToken => (Form::PerToken(scales), "scales", "the format is symfuseNormFp8PerToken"),
            NormFp8PerGroup => (Form::PerGroup(scales), "scales", "the format is symfuseNormFp8PerGroup"),
        };
        for (name, is_set) in
            [("scale", scale != 0.0), ("deviceScale", !device_scale.is_null()), ("scales", !scales.is_null())]
        {
            require!(
                !is_set || name == used,
                "`options->{name}` is set, and is not used as {reason}; change one of them"
            );
        }
        Ok(form)
    }
}
