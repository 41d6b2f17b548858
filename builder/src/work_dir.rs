//! The folders and locks with which device builds run side by side.
//!
//! Cargo locks a target folder, so each build has its own. It starts as a copy of one in which `core`
//! and the other dependencies are compiled once for all.

use std::fs::{self, File, TryLockError};
use std::num::NonZero;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io, thread};

use crate::Error;

/// One folder for all build scripts and profiles.
pub(crate) fn shared(out_dir: &Path) -> PathBuf {
    let target_dir = out_dir.ancestors().find(|dir| dir.join("CACHEDIR.TAG").exists());
    target_dir.unwrap_or(out_dir).join("symfuse-device")
}

/// Waits until nobody else uses `folder`. Cargo's own lock ends before its outputs have been read.
pub(crate) fn lock(folder: &Path) -> Result<File, Error> {
    let path = folder.with_extension("lock");
    File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(Error::io(&path))
}

/// Waits until fewer device builds are running than Cargo may have jobs.
pub(crate) fn take_job(work_dir: &Path) -> Result<File, Error> {
    let limit = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok());
    let limit = limit.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZero::get);
    loop {
        for job in 0..limit {
            let path = work_dir.join(format!("job-{job}.lock"));
            let lock = File::create(&path).map_err(Error::io(&path))?;
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(Error::Io(path, error)),
            }
        }
        thread::sleep(Duration::from_millis(100));
    }
}

/// Copies a target folder so that Cargo finds it up to date. `to` appears only when it is whole.
pub(crate) fn copy_target(from: &Path, to: &Path) -> Result<(), Error> {
    let partial = to.with_extension("partial");
    if partial.exists() {
        fs::remove_dir_all(&partial).map_err(Error::io(&partial))?;
    }
    copy_folder(from, &partial).and_then(|()| fs::rename(&partial, to)).map_err(Error::io(to))
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to, metadata) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        // The large files are replaced and never overwritten, so they can be shared.
        let is_compiled = metadata.permissions().mode() & 0o100 != 0
            || from.extension().is_some_and(|extension| extension == "rlib" || extension == "rmeta");
        if metadata.is_dir() {
            copy_folder(&from, &to)?;
        } else if !is_compiled || fs::hard_link(&from, &to).is_err() {
            fs::copy(&from, &to)?;
            File::open(&to)?.set_modified(metadata.modified()?)?;
        }
    }
    Ok(())
}
