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

mod arch;
mod cargo;
mod error;
mod ptx;
mod shipped;

use std::path::{Path, PathBuf};
use std::{env, fs, panic, thread};

pub use arch::Arch;
pub use error::Error;
use shipped::Shipped;

/// The settings for compiling one crate.
#[derive(Clone, Debug)]
#[must_use]
pub struct PtxBuilder {
    crate_dir: PathBuf,
    archs: Vec<Arch>,
    features: Vec<String>,
    shipped: Option<Shipped>,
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
        Self { crate_dir: crate_dir.into(), archs: vec![Arch::Sm90], features: Vec::new(), shipped: None }
    }

    /// One of symfuse's own device crates, wherever Cargo has put it. Features are those of `symfuse-kernels`.
    #[doc(hidden)]
    pub fn shipped(package: &'static str) -> Result<Self, Error> {
        Ok(Self { shipped: Some(Shipped::new(package)?), ..Self::new(shipped::folder_of(package)?) })
    }

    /// The architectures that [`build`](Self::build) compiles for; sm_90 by default. At run time
    /// the newest one that the GPU can run is loaded.
    pub fn archs(mut self, archs: impl IntoIterator<Item = Arch>) -> Self {
        self.archs = archs.into_iter().collect();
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
    /// As for [`compile`](Self::compile), and outside a build script.
    pub fn build(&self, name: &str) -> Result<(), Error> {
        let out_dir = PathBuf::from(env::var_os("OUT_DIR").ok_or(Error::NotInBuildScript)?);
        if self.archs.is_empty() {
            return Err(Error::NoArch);
        }
        let work_dir = shared_work_dir(&out_dir);
        let write = |file: String, contents: &[u8]| {
            let path = out_dir.join(file);
            fs::write(&path, contents).map_err(Error::io(path.clone())).map(|()| path)
        };
        let mut modules = String::new();
        let outcomes: Vec<_> = thread::scope(|scope| {
            let work_dir = &work_dir;
            let started =
                Vec::from_iter(self.archs.iter().map(|&arch| scope.spawn(move || self.compile(arch, work_dir))));
            started
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
                .collect()
        });
        for (arch, compiled) in self.archs.iter().zip(outcomes) {
            let compiled = compiled?;
            compiled.inputs.iter().for_each(|input| println!("cargo::rerun-if-changed={}", input.display()));
            compiled.warnings.lines().for_each(|line| println!("cargo::warning={line}"));
            write(format!("{name}.{arch}.ptx"), compiled.ptx.as_bytes())?;
            // PTX is wordy, and a program carries it for every architecture.
            let packed = zstd::encode_all(compiled.ptx.as_bytes(), 6).map_err(Error::io(&out_dir))?;
            let packed = write(format!("{name}.{arch}.zst"), &packed)?;
            modules += &format!("(\"{arch}\", include_bytes!({packed:?})), ");
        }
        write(format!("{name}.ptx.rs"), format!("&[{modules}]").as_bytes()).map(drop)
    }

    /// Compiles for one architecture. `work_dir` keeps what makes the next call quick.
    ///
    /// # Errors
    ///
    /// If `rust-src` is not installed, the folder holds no crate, or the crate does not compile.
    pub fn compile(&self, arch: Arch, work_dir: &Path) -> Result<Compiled, Error> {
        let compiled = cargo::compile(self, arch, work_dir)?;
        Ok(Compiled { ptx: ptx::finish(&compiled.ptx, arch), ..compiled })
    }
}

/// One folder for all build scripts and profiles, so that `core` is not compiled for each.
fn shared_work_dir(out_dir: &Path) -> PathBuf {
    let target_dir = out_dir.ancestors().find(|dir| dir.join("CACHEDIR.TAG").exists());
    target_dir.unwrap_or(out_dir).join("symfuse-device")
}
