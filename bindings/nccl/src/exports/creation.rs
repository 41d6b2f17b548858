//! The calls that create communicators.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{ptr, slice};

use crate::comm::Comm;
use crate::comm::family::{Family, Origin};
use crate::comm::set_up::Birth;
use crate::exports::group::{self, Sequel};
use crate::nccl::abi::{Config, Configured, Handle, Opaque, Status, UniqueId, export, is_error};
use crate::nccl::real::real;
use crate::{settings, status};

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

export! {
    fn ncclCommInitRank(new: *mut Handle, ranks: c_int, id: UniqueId, rank: c_int) -> Status =
        create(new, Some(Origin::Id(id)), None, ptr::null(), |new| real!(ncclCommInitRank(new, ranks, id, rank)));

    fn ncclCommInitRankConfig(new: *mut Handle, ranks: c_int, id: UniqueId, rank: c_int, config: *const Config) -> Status =
        create(new, Some(Origin::Id(id)), None, config, |new| real!(ncclCommInitRankConfig(new, ranks, id, rank, config)));

    fn ncclCommInitRankScalable(
        new: *mut Handle, ranks: c_int, rank: c_int, id_count: c_int, ids: *const UniqueId, config: *const Config
    ) -> Status = {
        let origin = ids.as_ref().filter(|_| id_count > 0).copied().map(Origin::Id);
        create(new, origin, None, config, |new| real!(ncclCommInitRankScalable(new, ranks, rank, id_count, ids, config)))
    };

    fn ncclCommInitAll(new: *mut Handle, ranks: c_int, devices: Opaque) -> Status = init_all(new, ranks, devices);

    fn ncclCommSplit(comm: Handle, colour: c_int, key: c_int, new: *mut Handle, config: *const Config) -> Status = {
        let (parent, split) = (Comm::find(comm), |new: *mut Handle| real!(ncclCommSplit(comm, colour, key, new, config)));
        let origin = parent.as_ref().map(|parent| {
            Origin::Split { lineage: parent.lineage, number: parent.splits.fetch_add(1, Ordering::Relaxed), colour }
        });
        if colour == NO_COLOUR { split(new) } else { create(new, origin, parent, config, split) }
    };

    fn ncclCommShrink(
        comm: Handle, excluded: *const c_int, count: c_int, new: *mut Handle, config: *const Config, flags: c_int
    ) -> Status = {
        let parent = Comm::find(comm);
        if let Some(parent) = parent.as_ref().filter(|_| flags & SHRINK_ABORT != 0) {
            parent.stop();
        }
        let origin = parent.as_ref().filter(|_| count > 0 && !excluded.is_null()).map(|parent| {
            let mut excluded = slice::from_raw_parts(excluded, count as usize).to_vec();
            excluded.sort_unstable();
            Origin::Shrink { lineage: parent.lineage, excluded }
        });
        create(new, origin, parent, config, |new| real!(ncclCommShrink(comm, excluded, count, new, config, flags)))
    };

    // Its old ranks and its new ones have no argument in common by which to know each other.
    fn ncclCommGrow(comm: Handle, ranks: c_int, id: Opaque, rank: c_int, new: *mut Handle, config: *const Config) -> Status =
        create(new, None, Comm::find(comm), config, |new| real!(ncclCommGrow(comm, ranks, id, rank, new, config)));
}

/// NCCL's `call` writes to a variable of ours, as the program must not use a late handle before its set-up has ended.
unsafe fn create(
    new: *mut Handle,
    origin: Option<Origin>,
    parent: Option<Arc<Comm>>,
    config: *const Config,
    call: impl FnOnce(*mut Handle) -> Status,
) -> Status {
    if new.is_null() {
        return call(new);
    }
    if let Err(error) = settings::check() {
        return status::fail(status::CREATING, &error);
    }
    let inherited = parent.as_ref().map(|parent| parent.config).unwrap_or_default();
    // SAFETY: see the crate's contract.
    let config = if config.is_null() { inherited } else { unsafe { Config::read(config) } };
    let family = Family::join(origin, 1);
    let comm = family.new_rank(config);
    let status = call(comm.handle.as_ptr());
    let handle = comm.handle();
    // SAFETY: see the crate's contract.
    unsafe { new.write(handle) };
    if handle != 0 {
        comm.register();
    }
    let answer = (handle == 0).then_some(new as usize);
    group::follow_with([Sequel::SetUp(Birth { comm, parent, family, answer })], status)
}

unsafe fn init_all(new: *mut Handle, ranks: c_int, devices: Opaque) -> Status {
    if let Err(error) = settings::check() {
        return status::fail(status::CREATING, &error);
    }
    // SAFETY: see the crate's contract.
    let status = unsafe { real!(ncclCommInitAll(new, ranks, devices)) };
    if is_error(status) {
        return status;
    }
    let family = Family::join(None, ranks.unsigned_abs());
    // SAFETY: NCCL has written that many.
    let births = unsafe { slice::from_raw_parts(new, ranks as usize) }.iter().map(|&handle| {
        let comm = family.new_rank(Configured::default());
        comm.handle.store(handle, Ordering::Release);
        comm.register();
        Sequel::SetUp(Birth { comm, parent: None, family: family.clone(), answer: None })
    });
    group::follow_with(births, status)
}
