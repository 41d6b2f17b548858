//! The PTX that a program carries, and the choice among its architectures.

use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, io, slice};

use crate::{Arch, Module};

/// The PTX of one crate of kernels, for one or more architectures.
#[derive(Clone, Copy)]
pub struct Ptx(&'static [(&'static str, &'static [u8])]);

/// The [`Ptx`] that `PtxBuilder::build(NAME)` made in this crate's build script.
#[macro_export]
macro_rules! include_ptx {
    ($name:literal) => {
        $crate::Ptx::from_packed(include!(concat!(env!("OUT_DIR"), "/", $name, ".ptx.rs")))
    };
}

/// What a kernel is to run on, and how.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The GPU's, such as `(9, 0)`.
    pub compute_capability: (u32, u32),
    /// Whether the driver knows targets such as `sm_100f`, as those for CUDA 12.9 and later do.
    pub knows_families: bool,
    /// Whether the kernel may let the next one start before it ends.
    pub may_start_next_early: bool,
    /// Replaces the kernel's launch bound, if it has one.
    pub max_threads: Option<u32>,
}

/// Compresses a text for [`Ptx::from_packed`]. PTX is wordy, and a program carries it for every architecture.
pub fn pack(text: &str) -> io::Result<Vec<u8>> {
    zstd::encode_all(text.as_bytes(), 6)
}

impl Ptx {
    /// From the names of architectures and their packed texts. [`include_ptx!`] calls this.
    #[doc(hidden)]
    pub const fn from_packed(texts: &'static [(&'static str, &'static [u8])]) -> Self {
        Self(texts)
    }

    /// The names of its architectures, such as `sm_90`.
    pub fn archs(self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|&(arch, _)| arch)
    }

    /// The PTX text for `arch`.
    pub fn text(self, arch: &str) -> Option<String> {
        let &(_, packed) = self.only(arch)?.0.first()?;
        String::from_utf8(zstd::decode_all(packed).ok()?).ok()
    }

    /// A program loads its kernels one by one from a text of many megabytes, so the last one stays unpacked.
    fn kept_text(self, arch: &str) -> Option<Arc<String>> {
        type Kept = ((usize, usize), Arc<String>);
        static LAST: Mutex<Option<Kept>> = Mutex::new(None);
        let (identity, mut last) = (self.only(arch)?.identity(), LAST.lock().unwrap_or_else(PoisonError::into_inner));
        if last.as_ref().is_none_or(|(kept, _)| *kept != identity) {
            *last = Some((identity, Arc::new(self.text(arch)?)));
        }
        last.as_ref().map(|(_, text)| text.clone())
    }

    /// The part for `arch` alone, with which a newer GPU runs an older one's code.
    pub fn only(self, arch: &str) -> Option<Self> {
        self.0.iter().find(|&&(name, _)| name == arch).map(|text| Self(slice::from_ref(text)))
    }

    /// Numbers that two values share only if they are the same texts, as a key for loaded kernels.
    #[doc(hidden)]
    pub fn identity(self) -> (usize, usize) {
        (self.0.as_ptr().addr(), self.0.len())
    }

    /// The newest text that the target can run, with `entry` as its only kernel.
    ///
    /// # Errors
    ///
    /// A message for the user, if there is no such text or it has no such kernel.
    #[doc(hidden)]
    pub fn extract(self, entry: &str, target: Target) -> Result<Module, String> {
        let can_run =
            |arch: &&Arch| arch.runs_on(target.compute_capability) && (target.knows_families || **arch != Arch::Sm100f);
        let mut texts =
            Arch::ALL.iter().rev().filter(can_run).filter_map(|arch| Some((arch, self.kept_text(arch.name())?)));
        let Some((arch, text)) = texts.next() else {
            let (major, minor) = target.compute_capability;
            let remedy = match major {
                ..8 => "symfuse needs sm_80 or later".to_owned(),
                10 if self.only("sm_100f").is_some() => "sm_100f needs a driver for CUDA 12.9".to_owned(),
                _ => format!(
                    "build with SYMFUSE_ARCHS unset or naming {major}.{minor}, and with an architecture that old \
                     among the builder's `archs`"
                ),
            };
            return Err(format!(
                "`{entry}` was built as {self:?}, which a GPU of compute capability {major}.{minor} cannot run; {remedy}"
            ));
        };
        Module::cut(&text, entry, target.max_threads, target.may_start_next_early).ok_or_else(|| {
            format!(
                "the {arch} PTX has no kernel `{entry}`; it is another crate's PTX, or {arch} lacks what the kernel \
                 needs (SYMFUSE_ARCHS can leave newer architectures out, and sm_100f needs a driver for CUDA 12.9)"
            )
        })
    }
}

impl fmt::Debug for Ptx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.archs()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn built_for(archs: &[Arch]) -> Ptx {
        let packed = |arch| &*pack(&format!(".target {arch}\n.visible .entry sum()\n{{\n}}\n")).unwrap().leak();
        Ptx::from_packed(Vec::from_iter(archs.iter().map(|&arch| (arch.name(), packed(arch)))).leak())
    }

    fn on(compute_capability: (u32, u32)) -> Target {
        Target { compute_capability, knows_families: true, may_start_next_early: true, max_threads: None }
    }

    fn chosen(ptx: Ptx, target: Target) -> String {
        ptx.extract("sum", target).unwrap().text.lines().next().unwrap().replace(".target ", "")
    }

    #[test]
    fn the_newest_runnable_architecture_is_chosen() {
        for (capability, arch) in [((8, 6), "sm_80"), ((9, 0), "sm_90"), ((10, 3), "sm_100f"), ((12, 0), "sm_90")] {
            assert_eq!(chosen(built_for(Arch::ALL), on(capability)), arch, "{capability:?}");
        }
        assert_eq!(chosen(built_for(Arch::ALL).only("sm_80").unwrap(), on((9, 0))), "sm_80");
    }

    #[test]
    fn a_driver_that_lacks_families_gets_the_older_text() {
        let target = Target { knows_families: false, ..on((10, 0)) };
        assert_eq!(chosen(built_for(Arch::ALL), target), "sm_90");
        assert!(built_for(&[Arch::Sm100f]).extract("sum", target).unwrap_err().contains("driver for CUDA 12.9"));
    }

    #[test]
    fn a_gpu_that_it_was_not_built_for_is_told_what_to_do() {
        let error = |archs, capability| built_for(archs).extract("sum", on(capability)).unwrap_err();
        assert!(error(&[Arch::Sm90], (8, 6)).contains("SYMFUSE_ARCHS unset or naming 8.6"));
        assert!(error(&[], (9, 0)).contains("SYMFUSE_ARCHS"));
        assert!(error(Arch::ALL, (7, 5)).contains("7.5 cannot run; symfuse needs sm_80 or later"));
    }

    #[test]
    fn a_kernel_that_the_text_lacks_is_named() {
        let error = built_for(Arch::ALL).extract("max", on((9, 0))).unwrap_err();
        assert!(error.contains("sm_90 PTX has no kernel `max`"), "{error}");
    }
}
