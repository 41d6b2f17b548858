//! The GPU architectures, and what each lacks.

use std::fmt;

/// A GPU architecture. Code for sm_80 and sm_90 also runs on every later GPU.
///
/// Device code can test for a missing ability with `#[cfg(symfuse_lacks = "multimem")]`, and likewise
/// for `"fp8_multimem"`, `"bulk_copy"` and `"bf16_atomics"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// Ampere. It has no multimem or bulk copy, and converts fp8 in software.
    Sm80,
    /// Hopper. Its switch cannot add fp8.
    Sm90,
    /// The Blackwell data-centre family.
    Sm100f,
}

impl Arch {
    /// Every architecture, oldest first.
    pub const ALL: &[Self] = &[Self::Sm80, Self::Sm90, Self::Sm100f];

    /// Such as `sm_90`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sm80 => "sm_80",
            Self::Sm90 => "sm_90",
            Self::Sm100f => "sm_100f",
        }
    }

    /// That of its PTX, in the folder of a library that is loaded at run time.
    #[doc(hidden)]
    pub fn file_name(self) -> String {
        format!("{self}.ptx")
    }

    /// Whether a GPU of this compute capability can run its code.
    pub fn runs_on(self, (major, _): (u32, u32)) -> bool {
        match self {
            Self::Sm80 => major >= 8,
            Self::Sm90 => major >= 9,
            Self::Sm100f => major == 10,
        }
    }

    /// The oldest PTX version that has all the instructions used, so that old drivers can load it.
    pub(crate) fn ptx_version(self) -> &'static str {
        match self {
            Self::Sm80 => "7.8",
            Self::Sm90 => "8.2",
            Self::Sm100f => "8.8",
        }
    }

    /// The values of `symfuse_lacks` that device code is compiled with.
    pub fn lacks(self) -> &'static [&'static str] {
        match self {
            Self::Sm80 => &["fp8", "int16x2", "multimem", "fp8_multimem", "bulk_copy", "overlap", "bf16_atomics"],
            Self::Sm90 => &["fp8_multimem"],
            Self::Sm100f => &[],
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
