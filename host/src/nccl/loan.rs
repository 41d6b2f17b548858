//! A communicator that another program owns. It may be non-blocking, and only its owner can abort it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::comm::{Comm, Loan};
use super::library::{Nccl, UniqueId, call};
use super::sys;
use crate::{Error, Result};

impl Comm {
    /// One that `is_kept` is symfuse's to end.
    ///
    /// # Safety
    ///
    /// `handle` is a communicator of `nccl`, and stays live while the result is used.
    pub unsafe fn borrow(nccl: &'static Nccl, handle: sys::Comm, is_kept: bool, timeout: Duration) -> Result<Self> {
        let loan = Loan {
            handle: (!is_kept).then_some(handle),
            given_up: Arc::default(),
            is_abandoned: Arc::default(),
            timeout,
        };
        let comm = Self { loan: Some(loan), ..Self::new(nccl, handle) };
        comm.finish("the communicator's last call", 0)?;
        Ok(comm)
    }

    /// Goes on with a new communicator of the same ranks, which is symfuse's to abort. With no `id`
    /// it is a split, which under `splitShare` has its parent's abort flag. All ranks call it together.
    pub fn duplicate(&mut self, id: Option<UniqueId>) -> Result<()> {
        let world = self.teams().0;
        self.handle = match id {
            Some(id) => Self::init_rank(self.nccl, id, world.rank() as i32, world.size() as i32)?.handle,
            None => self.split(0, world.rank())?,
        };
        self.finish("ncclCommInitRank", 0)
    }

    /// The CUDA device's ordinal.
    pub fn device(&self) -> Result<usize> {
        let mut device = 0;
        // SAFETY: the handle is live, and `device` is writable.
        unsafe { call!(self.nccl, ncclCommCuDevice(self.handle, &raw mut device)) }?;
        Ok(device as usize)
    }

    /// The address at which a window was registered. 2.28.9 cannot tell, and nor can another communicator than its own.
    ///
    /// # Safety
    ///
    /// `window` is registered with some communicator.
    pub unsafe fn window_address(&self, window: sys::Window) -> Result<Option<u64>> {
        let owner = self.loan.as_ref().map_or(Some(self.handle), |loan| loan.handle);
        let Some((query, owner)) = self.nccl.functions.ncclWinGetUserPtr.zip(owner) else { return Ok(None) };
        let mut address = 0;
        // SAFETY: both are live, and `address` is writable.
        self.nccl.check("ncclWinGetUserPtr", unsafe { query(owner, window, &raw mut address) })?;
        Ok(Some(address))
    }

    /// Checks the status of a call, after waiting for one that goes on in the background.
    pub fn finish(&self, call: &'static str, status: sys::Status) -> Result<()> {
        self.finish_when(call, status, || true)
    }

    /// The same for a call whose result may be written later still.
    pub(super) fn finish_when(
        &self,
        call: &'static str,
        status: sys::Status,
        is_written: impl Fn() -> bool,
    ) -> Result<()> {
        let look = || Some(self.state()).filter(|&state| state != 0 || is_written()).unwrap_or(sys::IN_PROGRESS);
        // Several set-up calls report success as soon as they have begun.
        let (mut status, mut start) = (if status == 0 && self.loan.is_some() { look() } else { status }, None);
        while let (sys::IN_PROGRESS, Some(Loan { given_up, is_abandoned, timeout, .. })) = (status, &self.loan) {
            if start.get_or_insert_with(Instant::now).elapsed() > *timeout {
                return Err(given_up.get_or_init(|| Error::RanksLate { call, waited: *timeout }).clone());
            }
            thread::sleep(Duration::from_micros(20));
            if let Some(cause) = given_up.get() {
                // NCCL may still write to a set-up thread's stack.
                while is_abandoned.load(Ordering::Relaxed) {
                    thread::park();
                }
                return Err(cause.clone());
            }
            status = look();
        }
        self.nccl.check(call, status)
    }

    pub fn check_state(&self) -> Result<()> {
        self.nccl
            .check("a call through NCCL", Some(self.state()).filter(|&state| state != sys::IN_PROGRESS).unwrap_or(0))
    }

    /// The first status of its handles that is no success.
    fn state(&self) -> sys::Status {
        let of = |&handle| {
            let mut state = 0;
            // SAFETY: the handle is live, and `state` is writable.
            let status = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(handle, &raw mut state) };
            if status == 0 { state } else { status }
        };
        [self.handle].iter().chain(&self.parts).map(of).find(|&state| state != 0).unwrap_or(0)
    }
}
