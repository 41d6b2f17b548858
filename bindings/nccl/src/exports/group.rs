//! Groups. NCCL's own opens and closes with ours, and gets the calls that are passed on as they are made.
//!
//! Those that we take are enqueued at the end, in their order and ahead of NCCL's. NCCL too puts a group's collectives
//! ahead of its sends and receives, and promises no order among them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use symfuse_collectives::{RawCall, group};
use symfuse_host::{Result, Stream};

use crate::comm::Comm;
use crate::comm::set_up::{Birth, set_up_all};
use crate::comm::tear_down::{flush, tear_down_all};
use crate::comm::windows::Registration;
use crate::lock::lock;
use crate::nccl::abi::{Handle, Opaque, RawStream, SUCCESS, Status, export, is_error};
use crate::nccl::call::Call;
use crate::nccl::real::real;
use crate::status::{CREATING, fail, report};

pub struct Taken {
    pub comm: Arc<Comm>,
    pub call: Call,
    pub raw: RawCall,
}

/// Our part of a call, which follows NCCL's.
pub enum Sequel {
    SetUp(Birth),
    AddWindow(Arc<Comm>, Registration),
    Flush(Arc<Comm>),
    TearDown(Arc<Comm>),
}

#[derive(Default)]
struct Open {
    taken: Vec<Taken>,
    /// Each communicator's streams, in all calls.
    streams: BTreeMap<Handle, BTreeSet<RawStream>>,
    /// After a call's error, NCCL runs none of a group.
    error: Option<Status>,
    sequels: Vec<Sequel>,
}

// With no destructors, they still serve the program's own.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPEN: ManuallyDrop<RefCell<Open>> = ManuallyDrop::default();
}

export! {
    fn ncclGroupStart() -> Status = {
        DEPTH.set(DEPTH.get() + 1);
        real!(ncclGroupStart())
    };

    fn ncclGroupEnd() -> Status = end(true, || real!(ncclGroupEnd()));
    fn ncclGroupSimulateEnd(estimate: Opaque) -> Status = end(false, || real!(ncclGroupSimulateEnd(estimate)));
}

pub fn is_open() -> bool {
    DEPTH.get() > 0
}

fn with_open<R>(change: impl FnOnce(&mut Open) -> R) -> R {
    OPEN.with(|open| change(&mut open.borrow_mut()))
}

pub fn hold(taken: Taken) -> Status {
    with_open(|open| open.taken.push(taken));
    SUCCESS
}

/// Tells an open group of a call that moves data, and passes its `status` on.
pub fn note(comm: Handle, stream: RawStream, status: Status) -> Status {
    if is_open() {
        with_open(|open| {
            open.error = open.error.or(is_error(status).then_some(status));
            open.streams.entry(comm).or_default().insert(stream);
        });
    }
    status
}

/// Runs `sequels` now, or at the end of an open group, and passes the `status` of their call on unless they fail.
pub fn follow_with(sequels: impl IntoIterator<Item = Sequel>, status: Status) -> Status {
    if !is_open() {
        return run_sequels(sequels, status);
    }
    with_open(|open| open.sequels.extend(sequels));
    status
}

fn run_sequels(sequels: impl IntoIterator<Item = Sequel>, status: Status) -> Status {
    let (mut births, mut ended) = (Vec::new(), Vec::new());
    for sequel in sequels {
        match sequel {
            Sequel::SetUp(birth) => births.push(birth),
            Sequel::AddWindow(..) | Sequel::Flush(_) if is_error(status) => {}
            Sequel::AddWindow(comm, registration) => {
                lock(&comm.windows).pending.push(registration);
                comm.unless_ended(|_| drop(comm.settled_windows()));
            }
            Sequel::Flush(comm) => flush(comm, status),
            Sequel::TearDown(comm) => ended.push(comm),
        }
    }
    if !ended.is_empty() {
        tear_down_all(ended);
    }
    set_up_all(births, status).map_or_else(|error| fail(CREATING, &error), |()| status)
}

/// A group that is only simulated goes to NCCL whole.
unsafe fn end(is_run: bool, nccls_end: impl FnOnce() -> Status) -> Status {
    if DEPTH.replace(DEPTH.get().saturating_sub(1)) != 1 {
        return nccls_end();
    }
    let Open { mut taken, streams, error, sequels } = with_open(mem::take);
    if !is_run {
        // SAFETY: see the crate's contract.
        taken.iter().for_each(|taken| _ = unsafe { taken.call.pass_on() });
    }
    if !is_run || error.is_some() {
        taken.clear();
    }
    // SAFETY: see the crate's contract.
    let join = || unsafe { join_streams(&taken, &streams) };
    // SAFETY: as above.
    let enqueued = join().and_then(|()| unsafe { enqueue(&taken) });
    let nccls = nccls_end();
    let ours = error.unwrap_or_else(|| report("ncclGroupEnd", enqueued.and(join())));
    // A teardown waits until nothing else holds its communicator.
    drop(taken);
    let status = run_sequels(sequels, nccls);
    if is_error(status) || ours == SUCCESS { status } else { ours }
}

unsafe fn enqueue(taken: &[Taken]) -> Result<()> {
    group(|group| {
        for Taken { comm, call, raw } in taken {
            let Some(rank) = comm.rank() else { continue };
            // SAFETY: see the crate's contract.
            unsafe { group.of(&rank.collectives).on_stream(Some(Stream::from_raw(call.stream as _))).raw(*raw) }?;
        }
        Ok(())
    })
}

/// NCCL makes a group's calls on one communicator one operation, which is in all of their streams.
unsafe fn join_streams(taken: &[Taken], streams: &BTreeMap<Handle, BTreeSet<RawStream>>) -> Result<()> {
    for (&handle, own) in streams.iter().filter(|(_, own)| own.len() > 1) {
        if let Some(rank) = taken.iter().find(|taken| taken.call.comm == handle).and_then(|taken| taken.comm.rank()) {
            // SAFETY: see the crate's contract.
            rank.comm.join_streams(&Vec::from_iter(own.iter().map(|&raw| unsafe { Stream::from_raw(raw as _) })))?;
        }
    }
    Ok(())
}
