//! `symfuse sanitize`: Cargo, with the kernels' raw pointer accesses shown to the simulator.
//!
//! The command is its own `RUSTC_WRAPPER`. It has rustc instrument each crate that could hold a kernel's code as for
//! ThreadSanitizer, and has the simulator define the functions that those then call.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Set for Cargo, so that this program knows when it is run in place of rustc.
const IS_WRAPPER: &str = "SYMFUSE_SANITIZING";

/// The crates through which another can have kernels.
const LIBRARIES: [&str; 3] = ["symfuse", "symfuse_host", "symfuse_kernels"];

const INSTRUMENTATION: [&str; 9] = [
    "-Zsanitizer=thread",
    "-Zexternal-clangrt",
    "-Zunstable-options",
    "-Cllvm-args=-tsan-distinguish-volatile",
    "-Cllvm-args=-tsan-instrument-func-entry-exit=0",
    // Otherwise a crate may call another's copy of a generic function, which has no hooks.
    "-Zshare-generics=no",
    // Reports need the lines.
    "-Cdebuginfo=line-tables-only",
    "-Cstrip=none",
    // With less, `core`'s accesses are not inlined and have no line of the kernel's. With more, lines are merged.
    "-Copt-level=1",
];

#[derive(clap::Args)]
pub struct Args {
    /// A Cargo command, such as test, run or build, and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "CARGO_ARGUMENTS")]
    arguments: Vec<OsString>,
}

fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

pub fn run(Args { arguments }: &Args) -> Result<()> {
    let (target_dir, arguments) = take_target_dir(arguments);
    // Cargo does not know what a wrapper adds, and would mix the two builds up.
    let target_dir = target_dir.map_or_else(|| default_target_dir(&arguments), Ok)?.join("sanitize");
    let mut cargo = cargo();
    cargo.args(arguments).env("RUSTC_WRAPPER", env::current_exe()?).env(IS_WRAPPER, "1");
    Err(cargo.env("CARGO_TARGET_DIR", &target_dir).env("CARGO_BUILD_BUILD_DIR", &target_dir).exec()).context(NO_CARGO)
}

const NO_CARGO: &str = "cannot run Cargo; put it on the PATH";

/// The place and the value of one of Cargo's own options.
fn find_option(arguments: &[OsString], name: &str) -> Option<(std::ops::RangeInclusive<usize>, PathBuf)> {
    let mut own = arguments.iter().take_while(|argument| *argument != "--").enumerate();
    own.find_map(|(at, argument)| match argument.to_str()?.strip_prefix(name)? {
        "" => Some((at..=at + 1, arguments.get(at + 1)?.into())),
        rest => Some((at..=at, rest.strip_prefix('=')?.into())),
    })
}

fn take_target_dir(arguments: &[OsString]) -> (Option<PathBuf>, Vec<OsString>) {
    let (places, folder) = find_option(arguments, "--target-dir").unzip();
    let mut rest = arguments.to_vec();
    places.map(|places| rest.drain(places));
    (folder, rest)
}

fn default_target_dir(arguments: &[OsString]) -> Result<PathBuf> {
    let mut metadata = cargo();
    metadata.args(["metadata", "--no-deps", "--format-version=1"]).stderr(Stdio::inherit());
    find_option(arguments, "--manifest-path").map(|(_, manifest)| metadata.arg("--manifest-path").arg(manifest));
    let output = metadata.output().context(NO_CARGO)?;
    ensure!(output.status.success(), "Cargo cannot read the project; run this in its folder, or pass --manifest-path");
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    Ok(metadata["target_directory"].as_str().context("Cargo named no target folder")?.into())
}

/// Whether Cargo has run this program in place of a compiler. A test that it runs may use the command as well.
pub fn is_wrapper() -> bool {
    let is_compiler = |program: OsString| program.to_string_lossy().contains('/') || program == "rustc";
    env::var_os(IS_WRAPPER).is_some() && env::args_os().nth(1).is_some_and(is_compiler)
}

/// Runs the rustc of the first argument with the rest, and with what the crate needs.
pub fn wrap_rustc(mut arguments: impl Iterator<Item = OsString>) -> anyhow::Error {
    let (mut rustc, mut arguments) = (Command::new(arguments.next().unwrap_or_default()), Vec::from_iter(arguments));
    let value_of = |name| find_option(&arguments, name).map(|(_, value)| value).unwrap_or_default();
    let (name, target) = (value_of("--crate-name"), value_of("--target"));
    let library = arguments.windows(2).position(|pair| {
        // By its file, as a manifest may give it another name.
        let file = Path::new(&pair[1]).file_name().unwrap_or_default().to_string_lossy();
        pair[0] == "--extern" && LIBRARIES.iter().any(|library| file.starts_with(&format!("lib{library}-")))
    });
    if !target.to_string_lossy().starts_with("nvptx") {
        let is_library = LIBRARIES.iter().any(|library| name.as_os_str() == *library);
        if let Some(at) = library.filter(|_| !is_library) {
            // A crate that never names the library needs the simulator's hooks all the same.
            arguments[at + 1] = OsString::from_iter(["force:".as_ref(), arguments[at + 1].as_os_str()]);
            arguments.extend(INSTRUMENTATION.map(OsString::from));
            rustc.env("RUSTC_BOOTSTRAP", "1");
        }
        arguments.extend(["-Cunsafe-allow-abi-mismatch=sanitizer", "--cfg=symfuse_sanitize"].map(OsString::from));
    }
    anyhow::Error::from(rustc.args(arguments).exec()).context("cannot run rustc")
}
