//! The environment's variables, and standard error.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{env, fmt};

use symfuse_host::{Error, Options, Result};

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub is_reproducible: bool,
    pub is_debug: bool,
}

static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(|| {
    Options::new().check()?;
    Ok(Settings { is_reproducible: switch("SYMFUSE_REPRODUCIBLE")?, is_debug: switch("SYMFUSE_DEBUG")? })
});

/// No communicator is created unless this succeeds.
pub fn check() -> Result<()> {
    SETTINGS.clone().map(drop)
}

pub fn settings() -> Settings {
    SETTINGS.as_ref().copied().unwrap_or_default()
}

/// Like NCCL, it has no deadline by default.
pub fn options(abort_switch: Arc<AtomicBool>, shares_with_splits: bool) -> Options {
    let is_shared = shares_with_splits || !matches!(&*variable("NCCL_COMM_SPLIT_SHARE_RESOURCES"), "" | "0");
    // SAFETY: we make only the collectives' raw calls.
    let options = unsafe { Options::new().in_place_of_nccl(abort_switch) }.shares_abort_flag(is_shared);
    if variable("SYMFUSE_TIMEOUT").is_empty() { options.timeout(Duration::MAX) } else { options }
}

/// For NCCL it wins over a communicator's config.
pub fn max_blocks() -> Option<u32> {
    variable("NCCL_MAX_CTAS").parse().ok().filter(|&blocks| blocks > 0)
}

fn variable(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().trim().to_owned()
}

fn switch(name: &str) -> Result<bool> {
    let value = variable(name);
    match value.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "" | "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(Error::InvalidArgument(format!("{name} is `{value}`; set it to 1 or 0"))),
    }
}

pub fn tell(message: fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("symfuse: {message}\n").as_bytes());
}
