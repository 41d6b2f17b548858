//! Kernels that are loaded by name at run time, for programs that are not compiled with them.

mod packed;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;
use std::{fs, io, slice};

use libloading::Library;
pub use packed::PackedArgs;
use symfuse_kernels::export::{Connect, Connected, Declared, Export, FINGERPRINT, Run};
use symfuse_kernels::{ElementType, Kernel, ParameterKind, Slice, SymPtr};
use symfuse_ptx::{Arch, CPU_LIBRARY, Ptx, pack};
use symfuse_simulator::guest;

use crate::common::threads::lock;
use crate::{Error, Result, require};

/// A device crate's kernels for both back ends, as `PtxBuilder::build_library` has left them in a folder.
#[derive(Debug)]
pub struct KernelLibrary {
    ptx: Ptx,
    checksum: u32,
    modified: SystemTime,
    kernels: Vec<NamedKernel>,
}

/// One kernel of a [`KernelLibrary`].
#[derive(Debug)]
pub struct NamedKernel {
    kernel: Kernel<PackedArgs>,
    parameters: Vec<Parameter>,
    run: Run,
}

/// A parameter, as its kernel has declared it. Its *item* is the value itself, or what it points to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name.
    pub name: &'static str,
    /// How it reaches memory, if it does.
    pub kind: ParameterKind,
    /// The item's type, if that is a number.
    pub element: Option<ElementType>,
    /// The path of the item's type.
    pub item: &'static str,
    /// The item's size.
    pub item_bytes: usize,
    /// The item's alignment.
    pub item_alignment: usize,
}

impl Parameter {
    /// The size of its argument.
    pub fn bytes(&self) -> usize {
        match self.kind {
            ParameterKind::Value => self.item_bytes,
            ParameterKind::SymPtr => size_of::<SymPtr<u8>>(),
            _ => size_of::<Slice<u8>>(),
        }
    }
}

impl KernelLibrary {
    /// Loads the folder, unless this process has done so. It stays loaded.
    ///
    /// # Errors
    ///
    /// If it holds no such library, one that was built with another version of symfuse, or one that has been
    /// replaced since it was loaded.
    ///
    /// # Safety
    ///
    /// The folder's code is trusted, as a shared library's is.
    pub unsafe fn open(folder: &Path) -> Result<&'static Self> {
        static OPENED: Mutex<BTreeMap<PathBuf, &'static KernelLibrary>> = Mutex::new(BTreeMap::new());
        let unusable = |cause: &dyn std::error::Error| {
            let cause = cause.source().unwrap_or(cause);
            let folder = folder.display();
            Error::InvalidArgument(format!(
                "{folder} holds no built kernels ({cause}); name the folder that a build returned"
            ))
        };
        let (path, mut opened) = (folder.canonicalize().map_err(|cause| unusable(&cause))?, lock(&OPENED));
        let modified =
            path.join(CPU_LIBRARY).metadata().and_then(|it| it.modified()).map_err(|cause| unusable(&cause))?;
        if let Some(library) = opened.get(&path) {
            require!(
                library.modified == modified,
                "{} has changed since this process loaded it; put the new kernels in another folder",
                folder.display()
            );
            return Ok(library);
        }
        // SAFETY: the same contract. The fingerprint's function never changes, and vouches for the other's type.
        let kernels = unsafe {
            let library = Library::new(path.join(CPU_LIBRARY)).map_err(|cause| unusable(&cause))?;
            let fingerprint = library.get::<extern "C" fn() -> u64>("symfuse_guest_fingerprint");
            require!(
                fingerprint.map_err(|cause| unusable(&cause))?() == FINGERPRINT,
                "the kernels in {} were built with another version of symfuse-kernels; have their crate depend on the \
                 source that this symfuse {} was built from, and build them again",
                folder.display(),
                env!("CARGO_PKG_VERSION"),
            );
            let connect = *library.get::<Connect>("symfuse_guest_connect").map_err(|cause| unusable(&cause))?;
            std::mem::forget(library);
            let Connected { first, end, guest } = connect(&guest::HOST);
            guest::admit(guest);
            let exports = slice::from_raw_parts(first, end.offset_from_unsigned(first));
            Vec::from_iter(exports.iter().map(|export| NamedKernel::new(export())))
        };
        let (ptx, checksum) = read_ptx(&path).map_err(|cause| unusable(&cause))?;
        Ok(opened.entry(path).or_insert(Box::leak(Box::new(Self { ptx, checksum, modified, kernels }))))
    }

    /// Its code for GPUs.
    pub fn ptx(&self) -> Ptx {
        self.ptx
    }

    /// That of its PTX, by which ranks can tell that they have the same build.
    pub fn checksum(&self) -> u32 {
        self.checksum
    }

    /// Its kernels, in no order. A generic one has an entry for each instance.
    pub fn kernels(&self) -> &[NamedKernel] {
        &self.kernels
    }
}

fn read_ptx(folder: &Path) -> io::Result<(Ptx, u32)> {
    let (mut texts, mut checksum) = (Vec::new(), crc32fast::Hasher::new());
    for arch in Arch::ALL.iter().filter(|arch| folder.join(arch.file_name()).exists()) {
        let text = fs::read_to_string(folder.join(arch.file_name()))?;
        checksum.update(text.as_bytes());
        texts.push((arch.name(), &*pack(&text)?.leak()));
    }
    Ok((Ptx::from_packed(texts.leak()), checksum.finalize()))
}

impl NamedKernel {
    /// # Safety
    ///
    /// `export` is from a library that stays loaded.
    unsafe fn new(Export { name, max_threads, parameters, parameter_count, run }: Export) -> Self {
        let read = |&Declared { name, item, item_bytes, item_alignment, element, kind }| {
            // SAFETY: the same contract.
            let [name, item] = [name, item].map(|text| unsafe { text.get() });
            Parameter { name, kind, element: ElementType::ALL.get(element).copied(), item, item_bytes, item_alignment }
        };
        // SAFETY: the same contract.
        let (name, declared) = unsafe { (name.get(), slice::from_raw_parts(parameters, parameter_count)) };
        let parameters = Vec::from_iter(declared.iter().map(read));
        let names = Vec::from_iter(parameters.iter().map(|parameter| parameter.name)).leak();
        let bound = (max_threads > 0).then_some(max_threads);
        Self { kernel: Kernel::declare(name, bound.as_slice(), names, PackedArgs::run), parameters, run }
    }

    /// What a communicator [loads](crate::Communicator::load), with the library's [PTX](KernelLibrary::ptx).
    pub fn kernel(&self) -> Kernel<PackedArgs> {
        self.kernel
    }

    /// Those after the `DevComm`.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }
}
