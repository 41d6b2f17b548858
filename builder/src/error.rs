//! Why a crate could not be compiled.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// Why a crate could not be compiled. `Debug` prints the message too, so that `main` can return it.
#[non_exhaustive]
pub enum Error {
    /// The standard library's source is not in this folder, where the toolchain keeps it.
    MissingRustSrc(PathBuf),
    /// This folder holds no `Cargo.toml`.
    NoCrate(PathBuf),
    /// The device compiler failed, and printed this.
    Compile(String),
    /// The list of architectures is empty.
    NoArch,
    /// `OUT_DIR` is not set.
    NotInBuildScript,
    /// A file or a program could not be used.
    Io(PathBuf, io::Error),
}

impl Error {
    pub(crate) fn io(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io(path.as_ref().to_owned(), error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MissingRustSrc(dir) => write!(
                f,
                "compiling for the GPU needs the standard library's source, which is not in {}; \
                 install it with `rustup component add rust-src`",
                dir.display(),
            ),
            Self::NoCrate(dir) => write!(f, "{} holds no Cargo.toml; name the device crate's folder", dir.display()),
            Self::Compile(output) => write!(f, "the device crate does not compile for the GPU:\n\n{output}"),
            Self::NoArch => f.write_str("no architecture was chosen; pass at least one to `archs`"),
            Self::NotInBuildScript => f.write_str("OUT_DIR is not set; call `build` from build.rs, or use `compile`"),
            Self::Io(path, error) => write!(f, "{}: {error}", path.display()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
