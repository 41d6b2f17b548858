//! The collectives on another program's NCCL communicator, memory and streams. It is what
//! `libsymfuse.so` is made of, and no part of the Rust interface.

#![allow(missing_docs, reason = "`symfuse.h` has them")]

mod calls;
mod memory;

use std::ffi::c_void;
use std::sync::{Arc, Mutex, mpsc};
use std::{mem, thread};

pub use calls::{ElementType, NormOutput, RawCall, RawNorm};
use memory::KnownWindow;

use crate::gpu::{self, Entered};
use crate::rank::Device;
use crate::rendezvous::Rendezvous;
use crate::world::on_threads;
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

    /// Sets up one rank, or with `are_all` every rank of a communicator.
    ///
    /// # Safety
    ///
    /// `nccl` are communicators of the process's NCCL that nothing else is using, and outlive the result.
    pub unsafe fn wrap(
        nccl: &[*mut c_void],
        are_all: bool,
        options: Options,
        collective_options: CollectiveOptions,
    ) -> Result<Vec<Self>> {
        driver_version()?;
        let _context = Entered::anywhere()?;
        // SAFETY: the same contract.
        let devices = unsafe { gpu::Device::borrow(nccl, are_all, &options) }?;
        let rendezvous = are_all.then(|| Arc::new(Rendezvous::new(devices.len())));

        // NCCL waits for ever for a missing rank, so the wait is left to a thread that can be abandoned.
        let ((sender, wrapped), timeout, watched) = (mpsc::channel(), options.timeout, devices.clone());
        let set_up = move |device: gpu::Device| {
            let ordinal = device.context().ordinal();
            let comm = Communicator::new(Device::Gpu(device), rendezvous.clone(), &options)?;
            if !are_all {
                comm.require_own_context(ordinal, "symfuseCommCreateAll")?;
            }
            Self::new(&comm, &collective_options)
        };
        thread::spawn(move || sender.send(on_threads(devices, set_up)).is_ok());
        let late = Error::RanksLate { call: "symfuseCommCreate", waited: timeout };
        let ranks = wrapped.recv_timeout(timeout).unwrap_or(Err(late));
        if let Err(late @ Error::RanksLate { .. }) = &ranks {
            watched.into_iter().for_each(|device| device.give_up(late));
        }
        ranks
    }

    /// Fails if a kernel has.
    pub fn check_health(&self) -> Result<()> {
        self.collectives.rank.check_health()
    }

    /// Waits for the GPU, and frees the rank unless that would never end.
    pub fn close(self) -> Result<()> {
        let Some(gpu) = self.collectives.rank.as_gpu() else { return self.collectives.rank.synchronize() };
        let _context = Entered::anywhere()?;
        if let Err(error) = gpu.quiesce() {
            mem::forget(self);
            return Err(error);
        }
        let health = self.check_health();
        drop(self);
        health
    }
}
