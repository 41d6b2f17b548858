//! symfuse's own device crates. Unpacked from a registry, their folders must not be written to and
//! do not name each other, so each is built from a small workspace that ties them together.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Error;

const KERNELS: &str = "symfuse-kernels";

#[derive(Clone, Debug)]
pub(crate) struct Shipped {
    package: &'static str,
    kernels_dir: PathBuf,
}

/// What the package's build script tells those that depend on it.
pub(crate) fn folder_of(package: &str) -> Result<PathBuf, Error> {
    let variable = format!("DEP_{}_DIR", package.to_uppercase().replace('-', "_"));
    env::var_os(variable).map(PathBuf::from).ok_or(Error::NotInBuildScript)
}

impl Shipped {
    pub fn new(package: &'static str) -> Result<Self, Error> {
        Ok(Self { package, kernels_dir: folder_of(KERNELS)? })
    }

    /// Writes the workspace, and returns the arguments with which Cargo builds the package in it.
    pub fn select(&self, crate_dir: &Path, features: &[String], workspace: &Path) -> Result<[OsString; 4], Error> {
        // A JSON string is a TOML string.
        let [own, kernels] = [crate_dir, &self.kernels_dir].map(|dir| serde_json::json!(dir.to_string_lossy()));
        let package = if self.package == KERNELS { String::new() } else { format!("{}.path = {own}", self.package) };
        let text = format!(
            "package = {{ name = 'symfuse-device', edition = '2024' }}
            lib.path = 'unused.rs'
            workspace = {{}}
            patch.crates-io.{KERNELS}.path = {kernels}
            [dependencies]
            {KERNELS} = {{ path = {kernels}, features = {features:?} }}
            {package}"
        );
        let manifest = workspace.join("Cargo.toml");
        fs::create_dir_all(workspace).and_then(|()| fs::write(&manifest, text)).map_err(Error::io(&manifest))?;

        // The outer build has fetched the versions in its lock file, which is usually above its target folder.
        let folders = workspace.ancestors().skip(1).chain(crate_dir.ancestors());
        if let Some(lock) = folders.map(|folder| folder.join("Cargo.lock")).find(|lock| lock.exists()) {
            fs::read(&lock).and_then(|text| fs::write(workspace.join("Cargo.lock"), text)).map_err(Error::io(&lock))?;
        }
        Ok(["--manifest-path".into(), manifest.into(), "--package".into(), self.package.into()])
    }
}
