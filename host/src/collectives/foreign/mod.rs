//! The collectives on another program's NCCL communicator, memory and streams. It is what
//! `libsymfuse.so` is made of, and no part of the Rust interface.

#![allow(missing_docs, reason = "`symfuse.h` has them")]

mod calls;
mod memory;

use std::ffi::c_void;
use std::mem;
use std::sync::{Arc, Mutex};

pub use calls::{NormOutput, RawCall, RawNorm};
use memory::KnownWindow;

pub use crate::element::ElementType;
use crate::gpu::{self, Entered, Policy};
use crate::rank::Device;
use crate::rendezvous::Rendezvous;
use crate::sync::{on_threads, with_all_ranks};
use crate::{CollectiveOptions, Collectives, Communicator, Error, Options, Result, driver_version};

/// One rank.
pub struct Foreign {
    collectives: Collectives,
    windows: Mutex<Vec<KnownWindow>>,
}

impl Foreign {
    /// A [set-up call](crate#set-up-calls).
    pub fn new(comm: &Communicator, options: &CollectiveOptions) -> Result<Self> {
        Ok(Self { collectives: Collectives::new(comm, options)?, windows: Mutex::default() })
    }

    /// Sets up one rank, or with `are_all` every rank of a communicator. Unless it `is_recoverable`, a call
    /// that fails on the GPU ends the CUDA context.
    ///
    /// # Safety
    ///
    /// `nccl` are communicators of the process's NCCL that nothing else is using, and outlive the result.
    pub unsafe fn wrap(
        nccl: &[*mut c_void],
        are_all: bool,
        is_recoverable: bool,
        options: Options,
        collective_options: CollectiveOptions,
    ) -> Result<Vec<Self>> {
        let policy = Policy { is_fatal: !is_recoverable, ..Policy::recoverable(&options)? };
        driver_version()?;
        let _context = Entered::anywhere()?;
        // SAFETY: the same contract.
        let devices = unsafe { gpu::Device::borrow(nccl, are_all, policy) }?;
        let rendezvous = are_all.then(|| Arc::new(Rendezvous::new(devices.len())));

        let (timeout, watched) = (policy.timeout, devices.clone());
        let set_up = move |device: gpu::Device| {
            let ordinal = device.context().ordinal();
            let comm = Communicator::new(Device::Gpu(device), rendezvous.clone(), &options)?;
            if !are_all {
                comm.require_own_context(ordinal, "symfuseCommCreateAll")?;
            }
            Self::new(&comm, &collective_options)
        };
        let ranks = with_all_ranks(timeout, "symfuseCommCreate", move || on_threads(devices, set_up));
        if let Err(late @ Error::RanksLate { .. }) = &ranks {
            watched.into_iter().for_each(|device| device.give_up(late));
        }
        ranks
    }

    /// Fails if the rank has, or NCCL's work for it.
    pub fn check_health(&self) -> Result<()> {
        self.collectives.rank.check_health()?;
        self.collectives.rank.as_gpu().map_or(Ok(()), gpu::Device::check_nccl)
    }

    pub fn abort(&self) {
        self.collectives.rank.abort();
    }

    /// Waits for the GPU, and frees the rank unless that would never end.
    pub fn close(self) -> Result<()> {
        let Some(gpu) = self.collectives.rank.as_gpu() else { return self.collectives.rank.synchronize() };
        let _context = Entered::anywhere()?;
        if let Err(error) = gpu.quiesce() {
            let is_busy = matches!(error, Error::GpuBusy { .. });
            let cause = if is_busy { Err(error) } else { self.collectives.rank.check_health().and(Err(error)) };
            mem::forget(self);
            return cause;
        }
        let health = self.collectives.rank.check_health();
        drop(self);
        health
    }
}
