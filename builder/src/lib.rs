//! Compiles a Rust crate of kernels to PTX, with rustc's own NVPTX back end.
//!
//! In the `build.rs` of the program that launches the kernels:
//!
//! ```no_run
//! use symfuse_builder::{Arch, PtxBuilder};
//!
//! fn main() -> Result<(), symfuse_builder::Error> {
//!     PtxBuilder::new("../my-kernels").archs([Arch::Sm90]).build("my_kernels")
//! }
//! ```
//!
//! The program then gets the PTX with `symfuse::include_ptx!("my_kernels")`. The device crate is
//! `#![no_std]` and depends on `symfuse-kernels`. It needs no panic handler, feature gate or flag.
//!
//! The variable `SYMFUSE_ARCHS` shortens a build by naming the GPUs that the program is for, as in `sm_90`,
//! `90` or `8.6,9.0`. Of a builder's architectures, only the newest that each can run is then compiled.
//! With `none` nothing is, which is enough for the CPU back end.

mod cargo;
mod dependency;
mod error;
mod gpus;
mod library;
mod work_dir;

use std::path::{Path, PathBuf};
use std::{env, fs, panic, thread};

pub use error::Error;
pub use symfuse_ptx::Arch;
use symfuse_ptx::{finish, pack, without_fp8_multimem};

/// The settings for compiling one crate.
#[derive(Clone, Debug)]
#[must_use]
pub struct PtxBuilder {
    crate_dir: PathBuf,
    archs: Vec<Arch>,
    features: Vec<String>,
    /// Its name, if it is a dependency.
    package: Option<String>,
    derives_sm90: bool,
}

/// The result of [`PtxBuilder::compile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// The PTX text.
    pub ptx: String,
    /// The source files and manifests that it was made from.
    pub inputs: Vec<PathBuf>,
    /// The compiler's warnings, as it printed them.
    pub warnings: String,
}

impl PtxBuilder {
    /// Starts from the folder that holds the device crate's `Cargo.toml`.
    pub fn new(crate_dir: impl Into<PathBuf>) -> Self {
        let crate_dir = crate_dir.into();
        Self { crate_dir, archs: vec![Arch::Sm90], features: Vec::new(), package: None, derives_sm90: false }
    }

    /// Starts from a device crate among the dependencies, wherever Cargo has put it. A published library
    /// builds its kernels this way, since its package cannot hold another's folder.
    ///
    /// The library lists that crate and `symfuse-kernels` under `[dependencies]`. The device crate says
    /// where it is, with `links = "ITS-NAME"` in its manifest and this in its own `build.rs`:
    ///
    /// ```
    /// println!("cargo::metadata=dir={}", env!("CARGO_MANIFEST_DIR"));
    /// ```
    ///
    /// So must any other crate that a [`feature`](Self::feature) names.
    ///
    /// # Errors
    ///
    /// If the running build script has no such dependency.
    pub fn dependency(package: &str) -> Result<Self, Error> {
        Ok(Self { package: Some(package.to_owned()), ..Self::new(dependency::folder_of(package)?) })
    }

    /// The architectures that [`build`](Self::build) compiles for; sm_90 by default. At run time
    /// the newest one that the GPU can run is loaded.
    pub fn archs(mut self, archs: impl IntoIterator<Item = Arch>) -> Self {
        self.archs = archs.into_iter().collect();
        self
    }

    /// Saves a compilation where both sm_90 and sm_100f are built: the text for sm_90 is that for sm_100f,
    /// less the kernels and functions in which the switch adds fp8. The crate must test
    /// `symfuse_lacks = "fp8_multimem"` only to leave those out.
    pub fn derive_sm90_from_sm100f(mut self) -> Self {
        self.derives_sm90 = true;
        self
    }

    /// Turns on a Cargo feature of the device crate, or of a dependency as in `symfuse-kernels/checks`.
    pub fn feature(mut self, feature: impl Into<String>) -> Self {
        self.features.push(feature.into());
        self
    }

    /// From a build script: writes `NAME.ARCH.ptx` to `OUT_DIR` for each architecture, packs them
    /// for `include_ptx!(NAME)`, and has Cargo rerun the script only when an input changes.
    ///
    /// # Errors
    ///
    /// As for [`compile`](Self::compile), outside a build script, and if `SYMFUSE_ARCHS` cannot be read.
    pub fn build(&self, name: &str) -> Result<(), Error> {
        let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or(Error::NotInBuildScript)?);
        println!("cargo::rerun-if-env-changed=SYMFUSE_ARCHS");
        let archs = self.needed_archs()?;
        let derives_sm90 = self.derives_sm90 && archs.contains(&Arch::Sm100f);
        let source_of = |arch| if derives_sm90 && arch == Arch::Sm90 { Arch::Sm100f } else { arch };
        let write = |file: String, contents: &[u8]| {
            let path = out_dir.join(file);
            fs::write(&path, contents).map_err(Error::io(path))
        };
        let build_from = |source| {
            let compiled = cargo::compile(self, source, &work_dir::shared(&out_dir))?;
            compiled.inputs.iter().for_each(|input| println!("cargo::rerun-if-changed={}", input.display()));
            compiled.warnings.lines().for_each(|line| println!("cargo::warning={line}"));
            archs.iter().filter(|&&arch| source_of(arch) == source).try_for_each(|&arch| {
                let derived = (arch != source).then(|| without_fp8_multimem(&compiled.ptx));
                let ptx = finish(derived.as_ref().unwrap_or(&compiled.ptx), arch);
                write(format!("{name}.{arch}.ptx"), ptx.as_bytes())?;
                write(format!("{name}.{arch}.zst"), &pack(&ptx).map_err(Error::io(&out_dir))?)
            })
        };
        thread::scope(|scope| {
            let sources = archs.iter().filter(|&&arch| source_of(arch) == arch);
            let started = Vec::from_iter(sources.map(|&arch| scope.spawn(move || build_from(arch))));
            started.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })?;
        let text = |arch| format!("(\"{arch}\", include_bytes!({:?})), ", out_dir.join(format!("{name}.{arch}.zst")));
        write(format!("{name}.ptx.rs"), format!("&[{}]", String::from_iter(archs.iter().map(text))).as_bytes())
    }

    fn needed_archs(&self) -> Result<Vec<Arch>, Error> {
        if self.archs.is_empty() {
            return Err(Error::NoArch);
        }
        gpus::needed(&self.archs, &env::var_os("SYMFUSE_ARCHS").unwrap_or_default().to_string_lossy())
    }

    /// Compiles for one architecture. `work_dir` keeps what makes the next call quick.
    ///
    /// # Errors
    ///
    /// If `rust-src` is not installed, the folder holds no crate, or the crate does not compile.
    pub fn compile(&self, arch: Arch, work_dir: &Path) -> Result<Compiled, Error> {
        let compiled = cargo::compile(self, arch, work_dir)?;
        Ok(Compiled { ptx: finish(&compiled.ptx, arch), ..compiled })
    }
}
