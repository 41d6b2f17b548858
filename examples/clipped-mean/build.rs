use symfuse_builder::{Arch, Error, PtxBuilder};

fn main() -> Result<(), Error> {
    PtxBuilder::new("kernels").archs([Arch::Sm80, Arch::Sm90]).build("kernels")
}
