//! Ranks on an NCCL communicator that the program already has.

use std::ffi::c_void;
use std::mem;
use std::sync::Arc;

use super::world::check_size;
use crate::backend::gpu::{Gpu, driver_version};
use crate::backend::rank::{Device, Rank};
use crate::backend::rendezvous::Rendezvous;
use crate::backend::stream::Entered;
use crate::common::threads::with_all_ranks;
use crate::{Communicator, Error, Options, Probe, Result, World, on_threads};

impl Communicator {
    /// Tells what [`wrap`](Self::wrap) would find. It waits for no other rank, and leaves the current context as it is.
    ///
    /// # Errors
    ///
    /// If the process has not loaded NCCL as a shared library, or that or the driver is too old.
    ///
    /// # Safety
    ///
    /// `nccl` is a communicator of the process's `libnccl.so.2`, which nothing else uses meanwhile.
    pub unsafe fn probe(nccl: *mut c_void) -> Result<Probe> {
        driver_version()?;
        let _context = Entered::anywhere()?;
        // SAFETY: the same contract.
        unsafe { Gpu::probe(nccl) }
    }

    /// Becomes the rank that the `ncclComm_t` is, and waits for the other ranks, which are other
    /// processes or threads with other GPUs. symfuse never aborts or destroys that communicator, unless it is
    /// [in place of NCCL](Options::in_place_of_nccl).
    ///
    /// # Errors
    ///
    /// If the process has not loaded NCCL as a shared library, or not all ranks come by the timeout.
    /// After a timeout a thread may still be in a call on `nccl`: abort a non-blocking one, and leak any other.
    ///
    /// # Safety
    ///
    /// `nccl` is a communicator of the process's `libnccl.so.2`, and outlives the result and all that it
    /// creates. Nothing else uses it during a call on them.
    pub unsafe fn wrap(nccl: *mut c_void, options: &Options) -> Result<Self> {
        // SAFETY: the same contract.
        unsafe { Self::wrap_and(nccl, options, Ok) }
    }

    /// Like [`wrap`](Self::wrap), and goes on to `set_up` on another thread, under the same deadline.
    ///
    /// # Errors
    ///
    /// As for [`wrap`](Self::wrap), and that of `set_up`.
    ///
    /// # Safety
    ///
    /// As for [`wrap`](Self::wrap).
    pub unsafe fn wrap_and<R: Send + 'static>(
        nccl: *mut c_void,
        options: &Options,
        set_up: impl Fn(Self) -> Result<R> + Send + Sync + 'static,
    ) -> Result<R> {
        // SAFETY: the same contract.
        Ok(unsafe { wrap(&[nccl], false, options, set_up) }?.remove(0))
    }

    /// Waits for every kernel on the GPU, and drops the rank along with what it has `made`. Unlike a drop
    /// it reports, and leaves the current context as it is.
    ///
    /// # Errors
    ///
    /// If the rank has failed. If a kernel is still running soon after the timeout, both are leaked.
    pub fn close<T>(self, made: T) -> Result<()> {
        let _context = Gpu::if_any(&self.rank).map(|_| Entered::anywhere()).transpose()?;
        let (idle, health) = (self.rank.device.quiesce(), self.rank.health().check());
        if idle.is_ok() {
            drop((made, self))
        } else {
            mem::forget((made, self))
        }
        if matches!(idle, Err(Error::GpuBusy { .. })) { idle } else { health.and(idle) }
    }
}

impl World {
    /// [Wraps](Communicator::wrap) all ranks of a communicator, in order, as `ncclCommInitAll` gives them.
    /// They may share a GPU.
    ///
    /// # Errors
    ///
    /// As there, and if they are not all its ranks.
    ///
    /// # Safety
    ///
    /// As there, for each.
    pub unsafe fn wrap(nccl: &[*mut c_void], options: &Options) -> Result<Self> {
        // SAFETY: the same contract.
        Ok(Self { ranks: unsafe { Self::wrap_and(nccl, options, Ok) }? })
    }

    /// Like [`wrap`](Self::wrap), and goes on to `set_up` with each rank on a thread, under the same deadline.
    ///
    /// # Errors
    ///
    /// As for [`wrap`](Self::wrap), and that of `set_up`.
    ///
    /// # Safety
    ///
    /// As for [`wrap`](Self::wrap).
    pub unsafe fn wrap_and<R: Send + 'static>(
        nccl: &[*mut c_void],
        options: &Options,
        set_up: impl Fn(Communicator) -> Result<R> + Send + Sync + 'static,
    ) -> Result<Vec<R>> {
        check_size(nccl.len())?;
        // SAFETY: the same contract.
        unsafe { wrap(nccl, true, options, set_up) }
    }
}

/// A blocking communicator's calls wait for ever for a missing rank, so all of them are on other threads.
unsafe fn wrap<R: Send + 'static>(
    nccl: &[*mut c_void],
    are_all: bool,
    options: &Options,
    set_up: impl Fn(Communicator) -> Result<R> + Send + Sync + 'static,
) -> Result<Vec<R>> {
    driver_version()?;
    let _context = Entered::anywhere()?;
    // SAFETY: the same contract.
    let gpus = unsafe { Gpu::borrow(nccl, are_all, options) }?;
    let (rendezvous, options, watched) =
        (are_all.then(|| Arc::new(Rendezvous::new(gpus.len()))), options.clone(), gpus.clone());
    let join = move |gpu| set_up(Communicator { rank: Rank::new(gpu, rendezvous.clone(), &options)? });
    let ranks = with_all_ranks(watched[0].health().timeout, "wrap", move || on_threads(gpus, join));
    if let Err(late @ Error::RanksLate { .. }) = &ranks {
        watched.into_iter().for_each(|gpu| gpu.give_up(late));
    }
    ranks
}
