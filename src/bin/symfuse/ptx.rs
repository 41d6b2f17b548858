use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use symfuse::collectives::{FUSED_PTX, PTX};
use symfuse_linkable::HEADERS;
use symfuse_ptx::{Ptx, for_cuda_12, include_ptx};

use crate::console;

static DEVICE_PTX: Ptx = include_ptx!("device");

#[derive(clap::Args)]
pub struct Args {
    /// The architectures to write [default: all]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(PTX.archs()))]
    arch: Vec<String>,

    /// The folder to write to; it is created if need be
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(PTX.archs().next().is_some(), "this symfuse was built with no PTX; build it with SYMFUSE_ARCHS unset");
    fs::create_dir_all(&args.out).with_context(|| format!("--out: cannot create {}", args.out.display()))?;
    let write = |file: &str, text: &str| {
        let path = args.out.join(file);
        fs::write(&path, text).with_context(|| format!("--out: cannot write {}", path.display()))?;
        console::print(path.display());
        anyhow::Ok(())
    };
    let text = |ptx: Ptx, arch: &str| ptx.text(arch).context("the embedded PTX is damaged; rebuild symfuse");
    for arch in PTX.archs().filter(|arch| args.arch.is_empty() || args.arch.iter().any(|wanted| wanted == arch)) {
        let (kernels, device) = (text(PTX, arch)?, text(DEVICE_PTX, arch)?);
        // Later GPUs run the newest that there is.
        let fused = FUSED_PTX.archs().find(|&own| own == arch).or(FUSED_PTX.archs().last()).unwrap_or(arch);
        write(&format!("symfuse.{arch}.ptx"), &kernels)?;
        write(&format!("symfuse_fused.{arch}.ptx"), &text(FUSED_PTX, fused)?)?;
        for (name, text) in [("symfuse_device", &device), ("symfuse_device_cuda12", &for_cuda_12(&device, &kernels))] {
            write(&format!("{name}.{arch}.ptx"), text)?;
            if args.arch.len() == 1 {
                write(&format!("{name}.ptx"), text)?;
            }
        }
    }
    HEADERS.iter().try_for_each(|(file, text)| write(file, text))
}
