//! Runs Cargo for the GPU target.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Arch, Compiled, Error};

/// LLVM always compiles for the oldest architecture, so that one build of `core` serves them all.
/// What is newer comes from inline assembly, chosen by `symfuse_lacks`.
const TARGET_CPU: &str = "-Ctarget-cpu=sm_80";

/// With whole-program optimisation, the final crate's assembly is complete PTX and needs no linker.
const PROFILE: [&str; 6] =
    ["lto='fat'", "codegen-units=1", "panic='abort'", "opt-level=3", "debug=false", "incremental=false"];

/// Compiles the crate to PTX as LLVM leaves it.
pub(crate) fn compile(crate_dir: &Path, features: &[String], arch: Arch, work_dir: &Path) -> Result<Compiled, Error> {
    let manifest = crate_dir.join("Cargo.toml").canonicalize().map_err(|_| Error::NoCrate(crate_dir.to_owned()))?;
    let sysroot = sysroot_with_source()?;
    fs::create_dir_all(work_dir).map_err(Error::io(work_dir))?;
    let work_dir = work_dir.canonicalize().map_err(Error::io(work_dir))?;

    // Build scripts run side by side, and Cargo's own lock ends before its outputs have been read.
    let lock_path = work_dir.join("builder.lock");
    let _lock = File::create(&lock_path).and_then(|file| file.lock().map(|()| file)).map_err(Error::io(&lock_path))?;

    let variant = BuildHasherDefault::<DefaultHasher>::default().hash_one((&manifest, features, arch, &sysroot));
    let ptx_path = work_dir.join(format!("{variant:016x}.ptx"));
    let mut cargo = command(&manifest, features, arch, &work_dir, &ptx_path);
    let output = cargo.output().map_err(Error::io(cargo.get_program()))?;
    let diagnostics = String::from_utf8_lossy(&output.stderr).into_owned();
    if !output.status.success() {
        return Err(Error::Compile(diagnostics));
    }

    let mut inputs = inputs(&String::from_utf8_lossy(&output.stdout), &manifest)?;
    inputs.retain(|input| !input.starts_with(&sysroot) && !input.starts_with(&work_dir));
    let ptx = fs::read_to_string(&ptx_path).map_err(Error::io(&ptx_path))?;
    Ok(Compiled { ptx, inputs: inputs.into_iter().collect(), warnings: diagnostics })
}

fn tool(variable: &str, default: &str) -> Command {
    Command::new(std::env::var_os(variable).unwrap_or_else(|| default.into()))
}

fn sysroot_with_source() -> Result<PathBuf, Error> {
    let mut rustc = tool("RUSTC", "rustc");
    let output = rustc.args(["--print", "sysroot"]).output().map_err(Error::io(rustc.get_program()))?;
    let sysroot = PathBuf::from(String::from_utf8_lossy(&output.stdout).trim());
    let library = sysroot.join("lib/rustlib/src/rust/library");
    if library.join("core").exists() { Ok(sysroot) } else { Err(Error::MissingRustSrc(library)) }
}

fn command(manifest: &Path, features: &[String], arch: Arch, work_dir: &Path, ptx_path: &Path) -> Command {
    let lacks = arch.lacks().iter().map(|ability| format!("--cfg=symfuse_lacks=\"{ability}\""));
    let cfgs: Vec<_> = lacks.chain(["--cfg=symfuse_builder".to_owned()]).collect();
    let mut emit = OsString::from("--emit=asm=");
    emit.push(ptx_path);

    let mut cargo = tool("CARGO", "cargo");
    cargo
        .args(["rustc", "--quiet", "--lib", "--crate-type=staticlib", "--release", "--target=nvptx64-nvidia-cuda"])
        .args(["-Zbuild-std=core", "-Zprofile-rustflags", "--message-format=json-render-diagnostics"])
        .args(["--features", &features.join(",")])
        .args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")))
        .arg(format!("--config=profile.release.package.symfuse-kernels.rustflags={cfgs:?}"))
        .arg("--manifest-path")
        .arg(manifest)
        .arg("--target-dir")
        .arg(work_dir)
        .args(["--", "-Zcrate-attr=feature(abi_ptx)"])
        .args(&cfgs)
        .arg(emit)
        // The NVPTX target is not stable, and this lets a stable toolchain use it.
        .env("RUSTC_BOOTSTRAP", "1")
        // The outer build's flags, wrapper and folders are meant for the host.
        .env("CARGO_ENCODED_RUSTFLAGS", TARGET_CPU)
        .env("CARGO_BUILD_BUILD_DIR", work_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo
}

/// The files that Cargo lists beside the last artifact, and the manifests above them.
fn inputs(messages: &str, manifest: &Path) -> Result<BTreeSet<PathBuf>, Error> {
    let artifact = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        Some(PathBuf::from(message["filenames"][0].as_str()?))
    });
    let list = artifact.ok_or_else(|| Error::Compile("Cargo named no artifact".to_owned()))?.with_extension("d");
    let rule = fs::read_to_string(&list).map_err(Error::io(&list))?;

    // A Makefile rule: the target, a colon, and paths whose spaces are escaped.
    let escaped = rule.split_once(": ").map_or("", |(_, paths)| paths).trim().replace("\\ ", "\0");
    let mut inputs: BTreeSet<_> = escaped.split(' ').map(|path| PathBuf::from(path.replace('\0', " "))).collect();
    let folders: BTreeSet<_> =
        inputs.iter().map(PathBuf::as_path).chain([manifest]).flat_map(Path::ancestors).collect();
    let manifests = folders.iter().flat_map(|folder| [folder.join("Cargo.toml"), folder.join("Cargo.lock")]);
    inputs.extend(manifests.filter(|file| file.exists()).collect::<Vec<_>>());
    Ok(inputs)
}
