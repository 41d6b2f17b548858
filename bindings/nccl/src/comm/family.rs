//! The ranks that this process has of one communicator.
//!
//! If those are all of them they are set up together, as ranks that share a GPU must be. They find each other by the
//! arguments of their calls: NCCL finishes no rank before all have begun.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use symfuse_host::Result;

use crate::comm::Comm;
use crate::lock::lock;
use crate::nccl::abi::{Configured, Handle, UniqueId};

/// What all ranks of a communicator pass alike.
#[derive(PartialEq)]
pub enum Origin {
    Id(UniqueId),
    Split { lineage: u64, number: u32, colour: i32 },
    Shrink { lineage: u64, excluded: Vec<i32> },
}

/// A rank, and our own communicator for it.
pub struct Member {
    pub rank: u32,
    pub comm: Arc<Comm>,
    pub twin: Result<Handle>,
}

pub struct Family {
    pub lineage: u64,
    /// Set once a rank is aborted before its set-up has ended. That ends the others' too.
    pub is_given_up: Arc<AtomicBool>,
    origin: Option<Origin>,
    size: Mutex<u32>,
    arrived: Mutex<Vec<Member>>,
}

static FORMING: Mutex<Vec<Arc<Family>>> = Mutex::new(Vec::new());

impl Family {
    /// With no `origin`, no other call joins it.
    pub fn join(origin: Option<Origin>, ranks: u32) -> Arc<Self> {
        static LINEAGES: AtomicU64 = AtomicU64::new(0);
        let mut forming = lock(&FORMING);
        let known = forming.iter().find(|family| origin.is_some() && family.origin == origin).cloned();
        let family = known.unwrap_or_else(|| {
            let (lineage, (is_given_up, size, arrived)) =
                (LINEAGES.fetch_add(1, Ordering::Relaxed), Default::default());
            forming.push_mut(Arc::new(Self { lineage, is_given_up, origin, size, arrived })).clone()
        });
        *lock(&family.size) += ranks;
        family
    }

    pub fn new_rank(&self, config: Configured) -> Arc<Comm> {
        Comm::new(self.lineage, self.is_given_up.clone(), config)
    }

    /// A later call with the same origin starts another.
    pub fn close(&self) {
        lock(&FORMING).retain(|family| family.lineage != self.lineage);
    }

    /// The members to set up now, in order, and whether they are all `ranks`. The last to arrive gets them all.
    pub fn arrive(&self, member: Member, ranks: u32) -> Option<(Vec<Member>, bool)> {
        if *lock(&self.size) != ranks {
            return Some((vec![member], false));
        }
        let mut arrived = lock(&self.arrived);
        arrived.push(member);
        arrived.sort_by_key(|member| member.rank);
        (arrived.len() == ranks as usize).then(|| (mem::take(&mut *arrived), true))
    }
}
