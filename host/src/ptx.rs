//! Embedded PTX, and cutting one kernel out of it.

use crate::{Error, Result, Version};

/// The first driver that knows targets such as `sm_100f`.
const FIRST_WITH_FAMILIES: Version = Version::new(12, 9, 0);
/// The symmetric kernels of earlier NCCLs start early, and never wait for the kernel before them.
const FIRST_NCCL_THAT_WAITS: Version = Version::new(2, 30, 7);

/// What a module must run on, and beside.
#[derive(Clone, Copy)]
pub(crate) struct Platform {
    pub compute_capability: (u32, u32),
    pub driver: Version,
    pub nccl: Version,
}

/// The PTX of one crate of kernels, for one or more architectures.
#[derive(Clone, Copy)]
pub struct Ptx(&'static [(&'static str, &'static [u8])]);

/// The [`Ptx`] that `PtxBuilder::build(NAME)` made in this crate's build script.
#[macro_export]
macro_rules! include_ptx {
    ($name:literal) => {
        $crate::Ptx::from_builder(include!(concat!(env!("OUT_DIR"), "/", $name, ".ptx.rs")))
    };
}

/// The kernels of the plain collectives, for every architecture.
pub static READY_MADE_PTX: Ptx = include_ptx!("symfuse");

/// The ready-made fused kernels, for sm_80 and sm_90. Later GPUs run those of sm_90.
pub static FUSED_PTX: Ptx = include_ptx!("fused");

const ENTRY: &str = "\n.visible .entry ";

impl Ptx {
    #[doc(hidden)]
    pub const fn from_builder(modules: &'static [(&'static str, &'static [u8])]) -> Self {
        Self(modules)
    }

    /// The names of its architectures, such as `sm_90`.
    pub fn archs(self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|&(arch, _)| arch)
    }

    /// The PTX text for `arch`.
    pub fn text(self, arch: &str) -> Option<String> {
        let (_, packed) = self.only(arch)?.0[0];
        String::from_utf8(zstd::decode_all(packed).ok()?).ok()
    }

    /// The part for `arch` alone, to test older code on a newer GPU.
    #[doc(hidden)]
    pub fn only(self, arch: &str) -> Option<Self> {
        self.0.iter().find(|&&(name, _)| name == arch).map(|module| Self(std::slice::from_ref(module)))
    }

    /// Numbers that two values share only if they are the same texts.
    pub(crate) fn identity(self) -> (usize, usize) {
        (self.0.as_ptr().addr(), self.0.len())
    }

    /// The newest module that the platform can run, with `entry` as its only kernel.
    pub(crate) fn extract(self, platform: Platform, entry: &str, bound: Option<u32>) -> Result<String> {
        let Platform { compute_capability: (major, minor), driver, nccl } = platform;
        let level_if_runnable = |arch: &str| {
            let number = arch.strip_prefix("sm_")?;
            let level: u32 = number.trim_end_matches('f').parse().ok()?;
            // Code for a family runs on that major version alone.
            let knows_family = level / 10 == major && driver >= FIRST_WITH_FAMILIES;
            (level <= 10 * major + minor && (!number.ends_with('f') || knows_family)).then_some(level)
        };
        let best = self.archs().filter_map(|arch| Some((level_if_runnable(arch)?, arch))).max();
        let Some((arch, text)) = best.and_then(|(_, arch)| Some((arch, self.text(arch)?))) else {
            return Err(Error::Unsupported(format!(
                "`{entry}` was built as {self:?}, which a GPU of compute capability {major}.{minor} cannot run \
                 with a driver for CUDA {driver}; symfuse needs sm_80 or later, and the builder's `archs` must have one that old"
            )));
        };

        let mut parts = text.split(ENTRY);
        let (mut module, mut found) = (parts.next().unwrap_or("").to_owned(), false);
        for part in parts {
            let (kernel, rest) = split_after_body(part);
            if kernel.strip_prefix(entry).is_some_and(|signature| signature.starts_with('(')) {
                found = true;
                module += ENTRY;
                module += &with_bound(kernel, bound);
            }
            module += rest;
        }
        if !found {
            return Err(Error::Unsupported(format!(
                "the {arch} PTX has no kernel `{entry}`; it is another crate's PTX, or {arch} lacks what the kernel needs \
                 (sm_100f needs a driver for CUDA 12.9)"
            )));
        }
        if nccl < FIRST_NCCL_THAT_WAITS {
            // The program may call NCCL right behind any kernel, which would then read what this one has yet to write.
            module = module.replace("griddepcontrol.launch_dependents;", "");
        }
        Ok(if has_span_barriers(&module) { module.replace("exit; // panicked", "trap;") } else { module })
    }
}

/// Whether some of a block's warps sync. Unlike the block's own barrier, theirs would wait for ever
/// for a warp that a panic has ended, so there the panic must end the whole kernel.
fn has_span_barriers(module: &str) -> bool {
    module.contains("barrier.sync %") || module.contains("barrier.red.and.pred p, %")
}

/// Functions and variables may follow an entry. Only a body's own brace starts a line.
fn split_after_body(entry: &str) -> (&str, &str) {
    entry.split_at(entry.find("\n}").map_or(entry.len(), |brace| brace + 2))
}

/// Whether a module's one entry does so itself. The module's functions may be other kernels'.
pub(crate) fn awaits_earlier_kernels(module: &str) -> bool {
    module.split_once(ENTRY).is_some_and(|(_, entry)| split_after_body(entry).0.contains("griddepcontrol.wait"))
}

/// Whether a module uses its fault sink, or has any other variable in global memory.
pub(crate) fn uses_variables(module: &str) -> bool {
    let is_variable = |line: &&str| line.starts_with('.') && line.contains(".global ");
    module.lines().filter(is_variable).count() > 1 || module.matches("symfuse_fault_sink").count() > 1
}

fn with_bound(kernel: &str, bound: Option<u32>) -> String {
    let old = kernel.lines().find(|line| line.starts_with(".maxntid "));
    old.zip(bound)
        .map_or_else(|| kernel.to_owned(), |(old, new)| kernel.replacen(old, &format!(".maxntid {new}, 1, 1"), 1))
}

impl std::fmt::Debug for Ptx {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.archs()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUM: &str = "symfuse_pull_sum_f32";

    fn on(compute_capability: (u32, u32)) -> Platform {
        Platform { compute_capability, driver: Version::new(13, 0, 0), nccl: Version::new(2, 32, 7) }
    }

    #[test]
    fn a_driver_that_lacks_families_gets_the_older_text() {
        for (minor, arch) in [(8, "sm_90"), (9, "sm_100f")] {
            let module =
                READY_MADE_PTX.extract(Platform { driver: Version::new(12, minor, 0), ..on((10, 0)) }, SUM, None);
            assert!(module.unwrap().contains(&format!(".target {arch}\n")), "12.{minor}");
        }
    }

    #[test]
    fn no_kernel_lets_the_next_start_beside_an_nccl_that_would_not_wait() {
        for (nccl, lets_it) in [((28, 9), false), ((30, 4), false), ((30, 7), true)] {
            let platform = Platform { nccl: Version::new(2, nccl.0, nccl.1), ..on((9, 0)) };
            for entry in [SUM, "symfuse_push_sum_f32"] {
                let module = READY_MADE_PTX.extract(platform, entry, None).unwrap();
                assert!(module.contains("launch_dependents") == lets_it && awaits_earlier_kernels(&module), "{nccl:?}");
            }
        }
    }

    #[test]
    fn the_newest_runnable_architecture_is_chosen() {
        for (capability, arch) in [((8, 6), "sm_80"), ((9, 0), "sm_90"), ((10, 3), "sm_100f"), ((12, 0), "sm_90")] {
            let module = READY_MADE_PTX.extract(on(capability), SUM, None).unwrap();
            assert!(module.contains(&format!(".target {arch}\n")), "{capability:?}");
        }
        assert!(READY_MADE_PTX.extract(on((7, 5)), SUM, None).unwrap_err().to_string().contains("7.5"));
    }

    #[test]
    fn one_whole_entry_is_kept() {
        let module = READY_MADE_PTX.extract(on((9, 0)), SUM, Some(1024)).unwrap();
        assert_eq!(module.matches(".entry").count(), 1);
        assert_eq!(module.matches('{').count(), module.matches('}').count());
        assert!(module.contains(".maxntid 1024, 1, 1") && module.contains("symfuse_fault_sink[8]"));
    }

    #[test]
    fn a_fault_sink_in_use_and_a_static_are_variables() {
        let module = READY_MADE_PTX.extract(on((9, 0)), SUM, None).unwrap();
        assert_eq!(uses_variables(&module), cfg!(feature = "checks"));
        assert!(uses_variables(&(module + "\n.global .align 4 .b8 COUNTER[4];")));
        assert!(uses_variables(&READY_MADE_PTX.extract(on((9, 0)), "symfuse_multimem_sum_f16", None).unwrap()));
    }

    #[test]
    fn only_a_wait_in_the_entry_itself_counts() {
        assert!(awaits_earlier_kernels(&READY_MADE_PTX.extract(on((9, 0)), SUM, None).unwrap()));
        let (never_waits, helper) =
            (READY_MADE_PTX.extract(on((8, 0)), SUM, None).unwrap(), ".func f()\n{\ngriddepcontrol.wait;\n}");
        assert!(!awaits_earlier_kernels(&format!("{helper}\n{never_waits}\n{helper}")));
    }

    #[test]
    fn a_kernel_that_the_architecture_lacks_is_named() {
        let error = READY_MADE_PTX.extract(on((9, 0)), "symfuse_multimem_sum_e4m3", None).unwrap_err();
        assert!(error.to_string().contains("sm_90 PTX has no kernel `symfuse_multimem_sum_e4m3`"), "{error}");
    }
}
