use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Why a crate could not be compiled. `Debug` prints the message too, so that `main` can return it.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The standard library's source is not in this folder, where the toolchain keeps it.
    #[error(
        "compiling for the GPU needs the standard library's source, which is not in {0}; \
         install it with `rustup component add rust-src`"
    )]
    MissingRustSrc(PathBuf),
    /// This folder holds no `Cargo.toml`.
    #[error("{0} holds no Cargo.toml; name the device crate's folder")]
    NoCrate(PathBuf),
    /// This package is not a direct dependency, or does not say where it is.
    #[error(
        "Cargo has not told this build script where `{0}` is; it must be under [dependencies], \
         with `links = \"{0}\"` and a build script that prints `cargo::metadata=dir=` and its folder"
    )]
    NoDependency(String),
    /// `SYMFUSE_ARCHS` holds this, which names no GPU.
    #[error(
        "SYMFUSE_ARCHS holds `{0}`, which names no GPU; list compute capabilities, \
         as in `sm_90`, `90` or `8.6,9.0`, or set it to `none` alone"
    )]
    UnknownGpu(String),
    /// The device compiler failed, and printed this.
    #[error("the device crate does not compile for the GPU:\n\n{0}")]
    Compile(String),
    /// The same, for the CPU back end.
    #[error("the device crate does not compile for the CPU back end:\n\n{0}")]
    CompileForCpu(String),
    /// The crate uses a read-modify-write of `core::sync::atomic`, which would lose its order and its scope.
    #[error(
        "`{function}` has a `core::sync::atomic` operation that would become a bare `{instruction}`, with no order and \
         for one GPU only; use `symfuse_kernels::Atomic`, which has the same operations"
    )]
    #[non_exhaustive]
    UnorderedAtomic {
        /// The kernel or function that has it.
        function: String,
        /// The PTX instruction.
        instruction: String,
    },
    /// The list of architectures is empty.
    #[error("no architecture was chosen; pass at least one to `archs`")]
    NoArch,
    /// `OUT_DIR` is not set.
    #[error("OUT_DIR is not set; call `build` from build.rs, or use `compile`")]
    NotInBuildScript,
    /// A file or a program could not be used.
    #[error("{0}: {1}")]
    Io(PathBuf, io::Error),
}

impl Error {
    pub(crate) fn io(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io(path.as_ref().to_owned(), error)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
