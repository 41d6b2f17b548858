//! Runs Cargo for a device crate.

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

/// Simulated threads are too slow unoptimised, and a panic must unwind to be reported.
const CPU_PROFILE: [&str; 4] = ["opt-level=1", "panic='unwind'", "debug=false", "incremental=false"];

/// Compiles the crate to PTX as LLVM leaves it.
pub(crate) fn compile(builder: &PtxBuilder, arch: Arch, work_dir: &Path) -> Result<Compiled, Error> {
    let (manifest, work_dir) = prepare(builder, work_dir)?;
    let sysroot = sysroot_with_source()?;
    let variant =
        BuildHasherDefault::<DefaultHasher>::default().hash_one((&manifest, &builder.features, arch, &sysroot));
    let own_dir = work_dir.join(format!("{variant:016x}"));
    let _lock = lock(&own_dir)?;
    let selection = select(builder, &manifest, &own_dir)?;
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

/// Compiles the crate to a shared library, whose kernels call the simulator of the program that loads it. Returns
/// its contents and the compiler's warnings.
pub(crate) fn compile_for_cpu(builder: &PtxBuilder, work_dir: &Path) -> Result<(Vec<u8>, String), Error> {
    let (manifest, work_dir) = prepare(builder, work_dir)?;
    let target_dir = work_dir.join("cpu");
    let _lock = lock(&target_dir)?;
    let mut cargo = tool("CARGO", "cargo");
    cargo
        .args(["rustc", "--quiet", "--lib", "--crate-type=cdylib", "--message-format=json-render-diagnostics"])
        .args(select(builder, &manifest, &target_dir)?)
        .args(CPU_PROFILE.map(|setting| format!("--config=profile.dev.{setting}")))
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "--cfg=symfuse_guest")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    let (messages, warnings) = output_of(cargo, Error::CompileForCpu)?;
    let path = target_dir.join("debug").join(last_artifact(&messages, "so")?).with_extension("so");
    Ok((fs::read(&path).map_err(Error::io(&path))?, warnings))
}

/// The whole paths of the crate's manifest and of `work_dir`, which it creates.
fn prepare(PtxBuilder { crate_dir, .. }: &PtxBuilder, work_dir: &Path) -> Result<(PathBuf, PathBuf), Error> {
    let manifest = crate_dir.join("Cargo.toml").canonicalize().map_err(|_| Error::NoCrate(crate_dir.to_owned()))?;
    let work_dir = fs::create_dir_all(work_dir).and_then(|()| work_dir.canonicalize()).map_err(Error::io(work_dir))?;
    Ok((manifest, work_dir))
}

/// The arguments that name the crate and its features.
fn select(
    PtxBuilder { features, package, .. }: &PtxBuilder,
    manifest: &Path,
    own_dir: &Path,
) -> Result<[OsString; 4], Error> {
    match package {
        Some(package) => dependency::select(package, features, &own_dir.join("workspace")),
        None => Ok(["--manifest-path".into(), manifest.into(), "--features".into(), features.join(",").into()]),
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
    output_of(cargo, Error::Compile)
}

fn output_of(mut cargo: Command, failure: fn(String) -> Error) -> Result<(String, String), Error> {
    let output = cargo.output().map_err(Error::io(cargo.get_program()))?;
    let [messages, diagnostics] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if output.status.success() { Ok((messages, diagnostics)) } else { Err(failure(diagnostics)) }
}

/// The stem of the last file with `extension` that Cargo has made. That is the crate's, whose name has nothing that JSON escapes.
fn last_artifact<'a>(messages: &'a str, extension: &str) -> Result<&'a str, Error> {
    let stem = messages.rsplit_once(&format!(".{extension}\"]")).and_then(|(before, _)| before.rsplit('/').next());
    stem.ok_or_else(|| Error::Compile("Cargo named no artifact".to_owned()))
}

/// The files that Cargo lists beside the last artifact, and the manifests above them.
fn inputs(messages: &str, target_dir: &Path, manifest: &Path) -> Result<BTreeSet<PathBuf>, Error> {
    let list = target_dir.join(TARGET).join("release").join(last_artifact(messages, "a")?).with_extension("d");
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
