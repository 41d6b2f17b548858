//! Writes the generated headers. They are committed, so that users need not build cbindgen.

mod parameters;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result};
use cbindgen::{Builder, Config};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..").join(path)
}

fn generate(config: Config, source: &Path) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    Builder::new().with_config(config).with_src(source).generate()?.write(&mut text);
    Ok(text)
}

/// Each header's path in the repository, and its text.
fn headers() -> Result<[(&'static str, Vec<u8>); 2]> {
    let config = |file| Config::from_file(in_repository("bindings/c/cbindgen").join(file)).map_err(Error::msg);
    let library = generate(config("symfuse.toml")?, &in_repository("bindings/c/src/lib.rs"))?;

    let folder = tempfile::tempdir()?;
    let source = folder.path().join("parameters.rs");
    fs::write(&source, parameters::structs(&in_repository(""))?)?;
    let mut config = config("symfuse_parameters.toml")?;
    config.after_includes.get_or_insert_default().push_str(&parameters::constants());
    config.export.include = parameters::STRUCTS.map(|(_, name)| name.to_owned()).into();
    let parameters = generate(config, &source)?;

    Ok([("bindings/c/include/symfuse.h", library), ("bindings/c/linkable/include/symfuse_parameters.h", parameters)])
}

fn main() -> Result<()> {
    Ok(headers()?.into_iter().try_for_each(|(path, text)| fs::write(in_repository(path), text))?)
}
