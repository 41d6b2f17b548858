//! Runs Cargo for the GPU target.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use crate::{Arch, Compiled, Error, PtxBuilder};

/// LLVM always compiles for the oldest architecture, so that one build of `core` serves them all.
/// What is newer comes from inline assembly, chosen by `symfuse_lacks`.
const TARGET_CPU: &str = "-Ctarget-cpu=sm_80";

/// With whole-program optimisation, the final crate's assembly is complete PTX and needs no linker.
const PROFILE: [&str; 6] =
    ["lto='fat'", "codegen-units=1", "panic='abort'", "opt-level=3", "debug=false", "incremental=false"];

/// Cargo locks a target folder, so this many let as many compilations run at once.
const LANES: usize = 2;

/// Compiles the crate to PTX as LLVM leaves it.
pub(crate) fn compile(builder: &PtxBuilder, arch: Arch, work_dir: &Path) -> Result<Compiled, Error> {
    let PtxBuilder { crate_dir, features, shipped, .. } = builder;
    let manifest = crate_dir.join("Cargo.toml").canonicalize().map_err(|_| Error::NoCrate(crate_dir.to_owned()))?;
    let sysroot = sysroot_with_source()?;
    fs::create_dir_all(work_dir).map_err(Error::io(work_dir))?;
    let work_dir = work_dir.canonicalize().map_err(Error::io(work_dir))?;

    let variant = BuildHasherDefault::<DefaultHasher>::default().hash_one((&manifest, features, arch, &sysroot));
    let ptx_name = format!("{variant:016x}.ptx");
    let (lane, _lock) = take_lane(&work_dir, &ptx_name)?;
    let ptx_path = lane.join(ptx_name);
    let selection = match shipped {
        Some(shipped) => shipped.select(crate_dir, features, &ptx_path.with_extension("workspace"))?,
        None => ["--manifest-path".into(), manifest.clone().into(), "--features".into(), features.join(",").into()],
    };
    let mut cargo = command(&selection, arch, &lane, &ptx_path);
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

/// Locks the target folder that has made `ptx_name` before, or else the first that is free. Cargo's own
/// lock ends before its outputs have been read.
fn take_lane(work_dir: &Path, ptx_name: &str) -> Result<(PathBuf, File), Error> {
    let lanes: Vec<_> = (0..LANES).map(|lane| work_dir.join(lane.to_string())).collect();
    loop {
        let warm = lanes.iter().find(|lane| lane.join(ptx_name).exists());
        for lane in lanes.iter().filter(|&lane| warm.is_none_or(|warm| warm == lane)) {
            let path = lane.with_extension("lock");
            let lock = File::create(&path).map_err(Error::io(&path))?;
            match lock.try_lock() {
                Ok(()) => return Ok((lane.clone(), lock)),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(Error::Io(path, error)),
            }
        }
        thread::sleep(Duration::from_millis(100));
    }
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

/// `selection` names the crate and its features.
fn command(selection: &[OsString], arch: Arch, work_dir: &Path, ptx_path: &Path) -> Command {
    let lacks = arch.lacks().iter().map(|ability| format!("--cfg=symfuse_lacks=\"{ability}\""));
    let cfgs: Vec<_> = lacks.chain(["--cfg=symfuse_builder".to_owned()]).collect();
    let mut emit = OsString::from("--emit=asm=");
    emit.push(ptx_path);

    let mut cargo = tool("CARGO", "cargo");
    cargo
        .args(["rustc", "--quiet", "--lib", "--crate-type=staticlib", "--release", "--target=nvptx64-nvidia-cuda"])
        .args(["-Zbuild-std=core", "-Zprofile-rustflags", "--message-format=json-render-diagnostics"])
        .args(selection)
        .args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")))
        .arg(format!("--config=profile.release.package.symfuse-kernels.rustflags={cfgs:?}"))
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
