//! An `ncclComm_t` and the calls on it. Each needs its GPU's context to be current.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use symfuse_kernels::Team;

use super::layout::{self, NEWEST_KNOWN, RawDevComm};
use super::library::{Nccl, UniqueId, call};
use super::sys;
use crate::{Error, Result, Version};

/// A communicator, and those that symfuse has made from it.
pub(crate) struct Comm {
    pub nccl: &'static Nccl,
    /// All ranks.
    pub handle: sys::Comm,
    /// If it spans nodes, this rank's node and then its rail. NCCL has windows across nodes only with
    /// GPU-initiated networking, so the node's communicator has them.
    pub(super) parts: Vec<sys::Comm>,
    /// Set if it began as another program's.
    pub loan: Option<Loan>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time; the owner keeps it in a mutex.
unsafe impl Send for Comm {}

/// Another program's communicator.
pub(crate) struct Loan {
    /// `None` if the program has handed it over.
    pub(super) handle: Option<sys::Comm>,
    /// Once it is set, the owner may abort the communicator at any time.
    pub given_up: Arc<OnceLock<Error>>,
    /// Whether that is because nobody waits for its set-up any more.
    pub is_abandoned: Arc<AtomicBool>,
    pub(super) timeout: Duration,
}

/// Communicators that are symfuse's to end. No other program's is ever among them.
pub(crate) struct Handles(Vec<sys::Comm>);

// SAFETY: NCCL lets any thread end a communicator.
unsafe impl Send for Handles {}

impl Handles {
    pub const NONE: Self = Self(Vec::new());

    pub fn of(handed_over: &[sys::Comm]) -> Self {
        Self(handed_over.to_vec())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn and(mut self, others: Self) -> Self {
        self.0.extend(others.0);
        self
    }

    /// Waits for their other ranks on this machine.
    ///
    /// # Safety
    ///
    /// They are live, and nothing uses them from now on.
    pub unsafe fn destroy(self, nccl: &Nccl) -> Result<()> {
        // SAFETY: the same contract.
        self.0.into_iter().try_for_each(|handle| unsafe { call!(nccl, ncclCommDestroy(handle)) })
    }

    /// Ends NCCL's own kernels and waits for no rank. It frees them once no graph holds those kernels.
    ///
    /// # Safety
    ///
    /// As for [`destroy`](Self::destroy).
    pub unsafe fn abort(self, nccl: &Nccl) -> Result<()> {
        // SAFETY: the same contract.
        self.all_at_once(nccl, |handle| unsafe { call!(nccl, ncclCommAbort(handle)) })
    }

    /// Ends NCCL's own kernels and the calls that other threads are in, and leaves the windows mapped.
    ///
    /// # Safety
    ///
    /// They are live.
    pub unsafe fn revoke(&self, nccl: &Nccl) -> Result<()> {
        // SAFETY: the same contract.
        self.all_at_once(nccl, |handle| unsafe { call!(nccl, ncclCommRevoke(handle, 0)) })
    }

    /// One at a time, each would wait for the others' kernels.
    fn all_at_once(&self, nccl: &Nccl, end: impl Fn(sys::Comm) -> Result<()>) -> Result<()> {
        let end_all = || self.0.iter().copied().try_for_each(end);
        if self.0.len() > 1 { nccl.grouped(end_all) } else { end_all() }
    }
}

impl Comm {
    pub(super) fn new(nccl: &'static Nccl, handle: sys::Comm) -> Self {
        Self { nccl, handle, parts: Vec::new(), loan: None }
    }

    pub fn init_all(nccl: &'static Nccl, devices: &[c_int]) -> Result<Vec<Self>> {
        let mut handles = vec![ptr::null_mut(); devices.len()];
        // SAFETY: there is room for one handle per device.
        unsafe { call!(nccl, ncclCommInitAll(handles.as_mut_ptr(), devices.len() as c_int, devices.as_ptr())) }?;
        Ok(handles.into_iter().map(|handle| Self::new(nccl, handle)).collect())
    }

    pub fn init_rank(nccl: &'static Nccl, id: UniqueId, rank: c_int, size: c_int) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` is writable.
        unsafe { call!(nccl, ncclCommInitRank(&raw mut handle, size, id.0, rank)) }?;
        Ok(Self::new(nccl, handle))
    }

    /// All ranks call it together.
    pub fn split_by_node(&mut self, rank: u32, ranks_per_node: u32) -> Result<()> {
        for colour in [rank / ranks_per_node, rank % ranks_per_node] {
            self.parts.push(self.split(colour, rank)?);
            // NCCL_COMM_BLOCKING=0 makes the parts non-blocking too.
            self.finish("ncclCommSplit", 0)?;
        }
        Ok(())
    }

    pub(super) fn split(&self, colour: u32, rank: u32) -> Result<sys::Comm> {
        let (handle, [colour, rank]) = (AtomicPtr::default(), [colour, rank].map(|number| number as c_int));
        // SAFETY: the parent is live, `handle` outlives the call, and no config means the parent's.
        let status =
            unsafe { (self.nccl.functions.ncclCommSplit)(self.handle, colour, rank, handle.as_ptr(), ptr::null()) };
        self.finish_when("ncclCommSplit", status, || !handle.load(Ordering::Acquire).is_null())?;
        Ok(handle.into_inner())
    }

    fn node(&self) -> sys::Comm {
        *self.parts.first().unwrap_or(&self.handle)
    }

    /// The ranks that have this one's place in their nodes, if it spans nodes.
    pub fn rail(&self) -> sys::Comm {
        *self.parts.last().unwrap_or(&self.handle)
    }

    pub fn spans_nodes(&self) -> bool {
        !self.parts.is_empty()
    }

    /// Those of its own on which NCCL's kernels run.
    pub fn with_kernels(&self) -> Handles {
        let is_own = self.loan.as_ref().is_none_or(|loan| loan.handle != Some(self.handle));
        Handles(self.parts.iter().skip(1).copied().chain(is_own.then_some(self.handle)).collect())
    }

    /// Its other one, if it spans nodes.
    pub fn with_windows_only(&self) -> Handles {
        Handles(self.parts.iter().take(1).copied().collect())
    }

    /// The world team and the LSA team.
    pub fn teams(&self) -> (Team, Team) {
        let functions = &self.nccl.functions;
        // SAFETY: the handle is live.
        unsafe { ((functions.ncclTeamWorld)(self.handle), (functions.ncclTeamLsa)(self.handle)) }
    }

    /// Device API support and multimem support. 2.28.9 cannot tell.
    pub fn support(&self) -> Result<Option<(bool, bool)>> {
        let Some(query) = self.nccl.functions.ncclCommQueryProperties else { return Ok(None) };
        let mut properties = layout::blank_properties(self.nccl.version.min(NEWEST_KNOWN));
        // SAFETY: the handle is live, and the buffer is larger than any version's struct.
        self.nccl.check("ncclCommQueryProperties", unsafe { query(self.node(), properties.as_mut_ptr()) })?;
        Ok(Some(layout::support(&properties)))
    }

    /// # Safety
    ///
    /// The memory stays allocated until the window is deregistered.
    pub unsafe fn register(&self, address: u64, bytes: usize) -> Result<sys::Window> {
        let (mut window, flags) = (0, sys::WINDOW_COLL_SYMMETRIC);
        // SAFETY: the handle is live, and outside a group `window` is written before the call has finished.
        unsafe { call!(on self, ncclCommWindowRegister(self.node(), address, bytes, &raw mut window, flags)) }?;
        Ok(window)
    }

    /// # Safety
    ///
    /// `window` is registered here, and no kernel uses it any more.
    pub unsafe fn deregister(&self, window: sys::Window) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { call!(on self, ncclCommWindowDeregister(self.node(), window)) }
    }

    /// Where NCCL says that a peer's part of a window starts. 2.28.9 cannot tell.
    ///
    /// # Safety
    ///
    /// `window` is registered here.
    pub unsafe fn peer_address(&self, window: sys::Window, lsa_rank: u32) -> Result<Option<u64>> {
        let Some(query) = self.nccl.functions.ncclGetLsaDevicePointer else { return Ok(None) };
        let mut address = 0;
        // SAFETY: the window is live, and `address` is writable.
        self.nccl.check("ncclGetLsaDevicePointer", unsafe { query(window, 0, lsa_rank as c_int, &raw mut address) })?;
        Ok(Some(address))
    }

    pub fn create_dev_comm(&self, headers: Option<Version>, barriers: u32, multimem: bool) -> Result<Box<RawDevComm>> {
        let library = self.nccl.version;
        let requirements =
            layout::requirements(library, headers.unwrap_or(library.min(NEWEST_KNOWN)), barriers, multimem);
        let mut raw = Box::new(RawDevComm::zeroed());
        // SAFETY: the handle is live, and both buffers are larger than any version's structs.
        unsafe { call!(on self, ncclDevCommCreate(self.node(), requirements.as_ptr(), raw.as_mut_ptr())) }?;
        Ok(raw)
    }

    /// # Safety
    ///
    /// `raw` was created here, and no kernel uses it any more.
    pub unsafe fn destroy_dev_comm(&self, raw: &RawDevComm) -> Result<()> {
        // SAFETY: the same contract.
        unsafe { call!(on self, ncclDevCommDestroy(self.node(), raw.as_ptr())) }
    }
}
