//! Building a user's device crate, and reading what its kernels declare.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use symfuse_builder::{Arch, PtxBuilder};
use symfuse_host::{KernelLibrary, Parameter};

use crate::error::{Error, detached};

#[pyfunction]
pub fn build(
    py: Python<'_>,
    folder: PathBuf,
    work_dir: PathBuf,
    archs: Vec<String>,
    features: Vec<String>,
) -> PyResult<(PathBuf, String)> {
    let known = |name: &String| {
        let unknown =
            || PyValueError::new_err(format!("`archs` has '{name}'; choose among 'sm_80', 'sm_90' and 'sm_100f'"));
        Arch::ALL.iter().copied().find(|arch| arch.name() == name).ok_or_else(unknown)
    };
    let builder = PtxBuilder::new(folder).archs(archs.iter().map(known).collect::<PyResult<Vec<_>>>()?);
    let builder = features.into_iter().fold(builder, PtxBuilder::feature);
    py.detach(|| builder.build_library(&work_dir)).map_err(|cause| match cause {
        symfuse_builder::Error::NoCrate(_) | symfuse_builder::Error::NoArch => PyValueError::new_err(cause.to_string()),
        symfuse_builder::Error::Io(program, cause) if program.file_name() == Some(program.as_os_str()) => {
            Error::new_err(format!(
                "cannot run {}: {cause}; building kernels needs Rust, from rustup",
                program.display()
            ))
        }
        _ => Error::new_err(cause.to_string()),
    })
}

#[pyclass(frozen, module = "symfuse._native")]
pub struct Library(pub &'static KernelLibrary);

/// Its name, its kind, its element's name or else the item's path, and the item's size and alignment.
type Described = (&'static str, String, &'static str, usize, usize);

#[pymethods]
impl Library {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        // SAFETY: the caller trusts the folder, as Python trusts a module that it imports.
        detached(py, || unsafe { KernelLibrary::open(&folder) }.map(Self))
    }

    fn kernels(&self) -> Vec<(&'static str, Vec<Described>)> {
        let describe = |&Parameter { name, kind, element, item, item_bytes, item_alignment, .. }| {
            (name, format!("{kind:?}"), element.map_or(item, |element| element.name()), item_bytes, item_alignment)
        };
        let kernels = self.0.kernels().iter();
        kernels.map(|kernel| (kernel.kernel().name(), kernel.parameters().iter().map(describe).collect())).collect()
    }
}
