//! `symfuse ptx`.

use std::fs;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use symfuse::{FUSED_PTX, READY_MADE_PTX};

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
    for (name, ptx) in [("symfuse", READY_MADE_PTX), ("symfuse_fused", FUSED_PTX)] {
        for arch in ptx.archs().filter(|arch| args.arch.is_empty() || args.arch.iter().any(|wanted| wanted == arch)) {
            let path = args.out.join(format!("{name}.{arch}.ptx"));
            let text = ptx.text(arch).context("the embedded PTX is damaged; rebuild symfuse")?;
            fs::write(&path, text).with_context(|| format!("--out: cannot write {}", path.display()))?;
            writeln!(stdout(), "{}", path.display())?;
        }
    }
    Ok(())
}
