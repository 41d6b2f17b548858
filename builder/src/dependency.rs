//! Device crates that are dependencies. Unpacked from a registry, their folders must not be written to
//! and do not name each other, so each is built from a small workspace that ties them together.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::Error;

const KERNELS: &str = "symfuse-kernels";

/// What the package's build script tells those that depend on it.
pub(crate) fn folder_of(package: &str) -> Result<PathBuf, Error> {
    let variable = format!("DEP_{}_DIR", package.to_uppercase().replace('-', "_"));
    env::var_os(variable).map(PathBuf::from).ok_or_else(|| Error::NoDependency(package.to_owned()))
}

/// Writes the workspace, and returns the arguments with which Cargo builds `package` in it.
pub(crate) fn select(package: &str, features: &[String], workspace: &Path) -> Result<[OsString; 4], Error> {
    // Cargo's command line takes no features for what is outside the workspace.
    let mut dependencies = BTreeMap::from([(package, Vec::new()), (KERNELS, Vec::new())]);
    for feature in features {
        let (owner, name) = feature.split_once('/').unwrap_or((package, feature));
        dependencies.entry(owner).or_default().push(name);
    }
    let mut text =
        "package = { name = 'symfuse-device', edition = '2024' }\nlib.path = 'unused.rs'\nworkspace = {}\n".to_owned();
    for (name, features) in dependencies {
        let path = quoted(&folder_of(name)?);
        text += &format!("dependencies.{name} = {{ path = {path}, features = {features:?} }}\n");
        text += &format!("patch.crates-io.{name}.path = {path}\n");
    }
    // Cargo resolves the dependencies of other targets too.
    if let Some(simulator) = env::var_os("DEP_SYMFUSE_KERNELS_SIMULATOR_DIR") {
        text += &format!("patch.crates-io.symfuse-simulator.path = {}\n", quoted(simulator.as_ref()));
    }
    let manifest = workspace.join("Cargo.toml");
    fs::create_dir_all(workspace).and_then(|()| fs::write(&manifest, text)).map_err(Error::io(&manifest))?;

    // The outer build has fetched the versions in its lock file, which is usually above its target folder.
    let crate_dir = folder_of(package)?;
    let folders = workspace.ancestors().skip(1).chain(crate_dir.ancestors());
    if let Some(lock) = folders.map(|folder| folder.join("Cargo.lock")).find(|lock| lock.exists()) {
        fs::read(&lock).and_then(|text| fs::write(workspace.join("Cargo.lock"), text)).map_err(Error::io(&lock))?;
    }
    Ok(["--manifest-path".into(), manifest.into(), "--package".into(), package.into()])
}

/// As a TOML string.
fn quoted(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', "\\\\").replace('"', "\\\""))
}
