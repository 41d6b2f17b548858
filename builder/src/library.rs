//! A crate's kernels for both back ends, in a folder that a program loads at run time.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::{fs, panic, thread};

use symfuse_ptx::CPU_LIBRARY;

use crate::work_dir::lock;
use crate::{Error, PtxBuilder, cargo};

impl PtxBuilder {
    /// Compiles the PTX, and a shared library that has the kernels' parameter types and their code for the CPU back end.
    /// Returns their folder, for `KernelLibrary::open`, and the compiler's warnings.
    ///
    /// The folder is in `work_dir`, which also keeps what makes the next call quick. Each different result has one of
    /// its own, so a process can load a new build beside the old.
    ///
    /// # Errors
    ///
    /// As for [`compile`](Self::compile), and if `SYMFUSE_ARCHS` cannot be read.
    pub fn build_library(&self, work_dir: &Path) -> Result<(PathBuf, String), Error> {
        let archs = self.needed_archs()?;
        let (for_cpu, for_gpus) = thread::scope(|scope| {
            let started = Vec::from_iter(archs.iter().map(|&arch| scope.spawn(move || self.compile(arch, work_dir))));
            let for_cpu = cargo::compile_for_cpu(self, work_dir);
            let ended = started.into_iter().map(|thread| thread.join().unwrap_or_else(|it| panic::resume_unwind(it)));
            (for_cpu, ended.collect::<Result<Vec<_>, _>>())
        });
        let (texts, (library, warnings)) = (for_gpus?.into_iter().map(|compiled| compiled.ptx.into_bytes()), for_cpu?);
        let mut files = Vec::from_iter(archs.iter().map(|arch| arch.file_name()).zip(texts));
        files.push((CPU_LIBRARY.to_owned(), library));

        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&files);
        let folder = work_dir.join(format!("library-{hash:016x}"));
        let (_lock, unfinished) = (lock(&folder)?, folder.with_extension("partial"));
        if !folder.exists() {
            fs::create_dir_all(&unfinished)
                .and_then(|()| files.iter().try_for_each(|(name, contents)| fs::write(unfinished.join(name), contents)))
                .and_then(|()| fs::rename(&unfinished, &folder))
                .map_err(Error::io(&folder))?;
        }
        Ok((folder, warnings))
    }
}
