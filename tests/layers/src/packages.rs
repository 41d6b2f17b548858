//! The packages of a repository, as Cargo sees them.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// Paths are from the root of the repository, whose own folder is ".".
pub struct Package {
    pub folder: String,
    /// The folders of its normal and build dependencies in the repository.
    pub dependencies: Vec<String>,
    /// Each crate's name if it is a library, and its root file. Tests and benchmarks are left out.
    pub crates: Vec<(Option<String>, String)>,
}

/// The members of the workspace, and the examples that stand outside it.
pub fn all(root: &Path) -> Vec<Package> {
    let mut packages = workspace(root, root);
    let mut folders = vec![root.join("examples")];
    while let Some(folder) = folders.pop() {
        if folder.join("Cargo.toml").exists() && packages.iter().all(|known| root.join(&known.folder) != folder) {
            packages.extend(workspace(root, &folder));
        }
        let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
        folders.extend(entries.filter(|path| path.is_dir() && !path.ends_with("target")));
    }
    packages
}

fn workspace(root: &Path, folder: &Path) -> Vec<Package> {
    let arguments = ["metadata", "--format-version=1", "--no-deps", "--offline"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();

    let path = |value: &Value| Some(Path::new(value.as_str()?).strip_prefix(root).ok()?.to_owned());
    let name = |folder: &Path| if folder == "" { ".".to_owned() } else { folder.display().to_string() };
    let package = |package: &Value| Package {
        folder: name(path(&package["manifest_path"]).unwrap().parent().unwrap()),
        dependencies: list(&package["dependencies"])
            .filter(|dependency| dependency["kind"] != "dev")
            .filter_map(|dependency| Some(name(&path(&dependency["path"])?)))
            .collect(),
        crates: list(&package["targets"])
            .filter_map(|target| match (target["kind"][0].as_str()?, path(&target["src_path"])?) {
                ("test" | "bench", _) => None,
                ("bin" | "example" | "custom-build", file) => Some((None, name(&file))),
                (_, file) => Some((target["name"].as_str().map(str::to_owned), name(&file))),
            })
            .collect(),
    };
    list(&metadata["packages"]).map(package).collect()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}
