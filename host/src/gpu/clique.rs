//! The ranks that one process has in a communicator, and their teardown.

use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::claims::Claim;
use super::connection::Closing;
use super::member::Member;
use super::shelves::Shelves;
use super::{Entered, Entry};
use crate::sync::{Unfinished, on_threads, within};
use crate::wait::CLOSING;
use crate::watchdog::{Watchdog, Watched};
use crate::{Error, Result};

#[derive(PartialEq, Eq, Hash)]
pub(super) struct EntryKey {
    pub ptx: (usize, usize),
    pub name: &'static str,
    pub bound: Option<u32>,
    pub member: usize,
}

/// Its members are closed together, when the last rank is dropped, because `ncclCommDestroy` waits
/// for the other ranks of the machine.
pub(super) struct Clique {
    /// It holds a part of each member, so it goes first.
    _watchdog: Watchdog,
    pub entries: Shelves<EntryKey, Arc<Entry>>,
    pub claims: Mutex<Vec<Claim>>,
    pub members: Vec<Member>,
}

impl Clique {
    pub fn new(members: Vec<Member>) -> Result<Self> {
        let watched = members.iter().map(|member| {
            let connection = member.connection.clone();
            Watched::new(member.health.clone(), Some(Box::new(move |cause| connection.stop(cause))), member.is_fatal)
        });
        let entries = Shelves::new(members.iter().map(|member| member.context.ordinal()));
        Ok(Self { _watchdog: Watchdog::start(watched.collect())?, entries, claims: Mutex::default(), members })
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
            return mem::forget((mem::take(&mut self.members), mem::take(&mut self.entries)));
        }
        self.members.iter().for_each(Member::release_retired);
        let connections: Vec<_> = self.members.iter().map(|member| member.connection.clone()).collect();
        let closing = if connections.iter().any(|one| one.is_revoked.load(Ordering::Relaxed)) {
            Closing::RevokeAndAbort
        } else if states.iter().all(Result::is_ok) && connections.iter().all(|one| one.ended.get().is_none()) {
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
