//! The ranks that one process has in a communicator, and their teardown.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::claims::Claim;
use super::connection::Closing;
use super::cuda::module::Module;
use super::member::Member;
use super::sharing::Sharing;
use crate::backend::stream::Entered;
use crate::common::threads::{Unfinished, within};
use crate::common::wait::CLOSING;
use crate::common::watchdog::{Watchdog, Watched};
use crate::{Error, Result, on_threads};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ModuleKey {
    pub ptx: (usize, usize),
    pub name: &'static str,
    pub max_threads: Option<u32>,
    pub member: usize,
}

/// Its members are closed together, when the last rank is dropped, because `ncclCommDestroy` waits
/// for the other ranks of the machine.
pub(super) struct Clique {
    /// It holds a part of each member, so it goes first.
    _watchdog: Watchdog,
    /// Each GPU has a lock of its own. A load waits for its GPU's kernels, and those may wait for a
    /// rank on another GPU that has yet to load.
    pub modules: HashMap<usize, Mutex<HashMap<ModuleKey, Arc<Module>>>>,
    pub claims: Mutex<Vec<Claim>>,
    /// That of each member.
    pub sharing: Vec<Sharing>,
    pub members: Vec<Member>,
}

impl Clique {
    pub fn new(members: Vec<Member>) -> Result<Self> {
        let watched = members.iter().map(|member| {
            let connection = member.connection.clone();
            Watched::new(member.health.clone(), Some(Box::new(move |cause| connection.stop(cause))), &member.options)
        });
        Ok(Self {
            _watchdog: Watchdog::start(watched.collect())?,
            modules: members.iter().map(|member| (member.context.ordinal(), Mutex::default())).collect(),
            claims: Mutex::default(),
            sharing: Sharing::of_each(&members),
            members,
        })
    }
}

impl Drop for Clique {
    /// A drop has nobody to report to.
    fn drop(&mut self) {
        let _context = Entered::anywhere();
        let states = on_threads(&self.members, |member| Ok(member.quiesce().and_then(|()| member.health.check())));
        let states = states.unwrap_or_default();
        if states.iter().any(|state| matches!(state, Err(Error::GpuBusy { .. }))) {
            // Freeing anything would wait for the GPU as well.
            return mem::forget((mem::take(&mut self.members), mem::take(&mut self.modules)));
        }
        self.members.iter().for_each(Member::release_retired);
        let connections: Vec<_> = self.members.iter().map(|member| member.connection.clone()).collect();
        let is_sound = states.iter().all(Result::is_ok) && connections.iter().all(|one| one.ended.get().is_none());
        let closing = if connections.iter().any(|one| one.is_revoked.load(Ordering::Relaxed)) {
            Closing::RevokeAndAbort
        } else if is_sound || connections.iter().any(|one| one.shares_abort_flag) {
            Closing::Destroy
        } else {
            Closing::Abort
        };
        if connections.iter().any(|connection| connection.has_own_handles()) {
            let is_whole = self.members.iter().all(|member| member.world_size as usize == self.members.len());
            let must_end = is_whole && closing != Closing::RevokeAndAbort;
            let limit =
                self.members.iter().filter(|_| must_end).fold(CLOSING, |limit, one| limit.max(one.health.timeout));
            let close = move || {
                let _unfinished = Unfinished::new();
                // SAFETY: the last rank has gone.
                on_threads(&connections, |connection| unsafe { connection.close(closing) })
            };
            within(limit, "teardown", "the other ranks", close);
        }
    }
}
