//! Runs Cargo for the GPU target.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::work_dir::{copy_target, lock, take_job};
use crate::{Arch, Compiled, Error, PtxBuilder, dependency};

const TARGET: &str = "nvptx64-nvidia-cuda";

/// LLVM always compiles for the oldest architecture, so that one build of `core` serves them all.
/// What is newer comes from inline assembly, chosen by `symfuse_lacks`.
const TARGET_CPU: &str = "-Ctarget-cpu=sm_80";

/// With whole-program optimisation, the final crate's assembly is complete PTX and needs no linker.
const PROFILE: [&str; 6] =
    ["lto='fat'", "codegen-units=1", "panic='abort'", "opt-level=3", "debug=false", "incremental=false"];

/// Compiles the crate to PTX as LLVM leaves it.
pub(crate) fn compile(builder: &PtxBuilder, arch: Arch, work_dir: &Path) -> Result<Compiled, Error> {
    let PtxBuilder { crate_dir, features, package, .. } = builder;
    let manifest = crate_dir.join("Cargo.toml").canonicalize().map_err(|_| Error::NoCrate(crate_dir.to_owned()))?;
    let sysroot = sysroot_with_source()?;
    fs::create_dir_all(work_dir).map_err(Error::io(work_dir))?;
    let work_dir = work_dir.canonicalize().map_err(Error::io(work_dir))?;

    let variant = BuildHasherDefault::<DefaultHasher>::default().hash_one((&manifest, features, arch, &sysroot));
    let own_dir = work_dir.join(format!("{variant:016x}"));
    let _lock = lock(&own_dir)?;
    let selection = match package {
        Some(package) => dependency::select(package, features, &own_dir.join("workspace"))?,
        None => ["--manifest-path".into(), manifest.clone().into(), "--features".into(), features.join(",").into()],
    };
    let (target_dir, ptx_path) = (own_dir.join("target"), own_dir.join("llvm.ptx"));
    if !target_dir.exists() {
        let common_dir = work_dir.join("dependencies");
        let _lock = lock(&common_dir)?;
        // With this argument rustc does not compile the crate itself.
        run(&selection, arch, &common_dir, "--print=crate-name".as_ref())?;
        copy_target(&common_dir, &target_dir)?;
    }
    let mut emit = OsString::from("--emit=asm=");
    emit.push(&ptx_path);
    let (messages, warnings) = take_job(&work_dir).and_then(|_job| run(&selection, arch, &target_dir, &emit))?;

    let mut inputs = inputs(&messages, &target_dir, &manifest)?;
    inputs.retain(|input| !input.starts_with(&sysroot) && !input.starts_with(&work_dir));
    let ptx = fs::read_to_string(&ptx_path).map_err(Error::io(&ptx_path))?;
    if let Some((function, instruction)) = symfuse_ptx::unordered_atomic(&ptx) {
        return Err(Error::UnorderedAtomic { function: function.to_owned(), instruction: instruction.to_owned() });
    }
    Ok(Compiled { ptx, inputs: inputs.into_iter().collect(), warnings })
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

/// Returns Cargo's messages and the compiler's warnings. `selection` names the crate and its features,
/// and `output` tells rustc what to make of it.
fn run(selection: &[OsString], arch: Arch, target_dir: &Path, output: &OsStr) -> Result<(String, String), Error> {
    let lacks = arch.lacks().iter().map(|ability| format!("--cfg=symfuse_lacks=\"{ability}\""));
    let cfgs: Vec<_> = lacks.chain(["--cfg=symfuse_builder".to_owned()]).collect();

    let mut cargo = tool("CARGO", "cargo");
    cargo
        .args(["rustc", "--quiet", "--lib", "--crate-type=staticlib", "--release", "--target", TARGET])
        .args(["-Zbuild-std=core", "-Zprofile-rustflags", "--message-format=json-render-diagnostics"])
        .args(selection)
        .args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")))
        .arg(format!("--config=profile.release.package.symfuse-kernels.rustflags={cfgs:?}"))
        .arg("--target-dir")
        .arg(target_dir)
        .args(["--", "-Zcrate-attr=feature(abi_ptx)"])
        .args(&cfgs)
        .arg(output)
        // The NVPTX target is not stable, and this lets a stable toolchain use it.
        .env("RUSTC_BOOTSTRAP", "1")
        // The outer build's flags, wrapper and folders are meant for the host.
        .env("CARGO_ENCODED_RUSTFLAGS", TARGET_CPU)
        .env("CARGO_BUILD_BUILD_DIR", target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    let output = cargo.output().map_err(Error::io(cargo.get_program()))?;
    let [messages, diagnostics] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if output.status.success() { Ok((messages, diagnostics)) } else { Err(Error::Compile(diagnostics)) }
}

/// The files that Cargo lists beside the last artifact, and the manifests above them.
fn inputs(messages: &str, target_dir: &Path, manifest: &Path) -> Result<BTreeSet<PathBuf>, Error> {
    // The crate's is the only static library, and its file's name has nothing that JSON escapes.
    let artifact = messages.rsplit_once(".a\"]").and_then(|(before, _)| before.rsplit('/').next());
    let artifact = artifact.ok_or_else(|| Error::Compile("Cargo named no artifact".to_owned()))?;
    let list = target_dir.join(TARGET).join("release").join(artifact).with_extension("d");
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
