//! `symfuse ptx`.

use std::fs;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use symfuse::{FUSED_PTX, Ptx, READY_MADE_PTX, include_ptx};

static DEVICE_PTX: Ptx = include_ptx!("device");

const HEADERS: [(&str, &str); 2] = [
    ("symfuse_device.cuh", include_str!("../../../include/symfuse_device.cuh")),
    ("symfuse_kernels.h", include_str!("../../../include/symfuse_kernels.h")),
];

#[derive(clap::Args)]
pub struct Args {
    /// The architectures to write [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(READY_MADE_PTX.archs()))]
    arch: Vec<String>,

    /// The folder to write to; it is created if need be
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    fs::create_dir_all(&args.out).with_context(|| format!("--out: cannot create {}", args.out.display()))?;
    let write = |file: &str, text: &str| {
        let path = args.out.join(file);
        fs::write(&path, text).with_context(|| format!("--out: cannot write {}", path.display()))?;
        anyhow::Ok(writeln!(stdout(), "{}", path.display())?)
    };
    let text = |ptx: Ptx, arch: &str| ptx.text(arch).context("the embedded PTX is damaged; rebuild symfuse");
    for (name, ptx) in [("symfuse", READY_MADE_PTX), ("symfuse_fused", FUSED_PTX), ("symfuse_device", DEVICE_PTX)] {
        for arch in ptx.archs().filter(|arch| args.arch.is_empty() || args.arch.iter().any(|wanted| wanted == arch)) {
            write(&format!("{name}.{arch}.ptx"), &text(ptx, arch)?)?;
        }
    }
    if let [arch] = &args.arch[..] {
        write("symfuse_device.ptx", &text(DEVICE_PTX, arch)?)?;
    }
    HEADERS.iter().try_for_each(|(file, text)| write(file, text))
}
