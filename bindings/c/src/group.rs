//! Calls that are enqueued together.

use std::cell::RefCell;

use symfuse_collectives::group;
use symfuse_host::{Error, Result, require};

use crate::status::{Status, report};
use crate::submission::Submission;

#[derive(Default)]
struct Open {
    depth: usize,
    calls: Vec<Submission>,
    /// The first error of a call that left nothing to record.
    refusal: Option<Error>,
}

thread_local! {
    static OPEN: RefCell<Open> = RefCell::default();
}

/// Changes this thread's group, if it has one. A call from a destructor may come after its variables have gone.
fn in_group(change: impl FnOnce(&mut Open)) -> bool {
    let changed =
        OPEN.try_with(|open| Some(open.borrow_mut()).filter(|open| open.depth > 0).map(|mut it| change(&mut it)));
    changed.is_ok_and(|changed| changed.is_some())
}

fn is_open() -> bool {
    in_group(|_| {})
}

/// Makes the call now, or when this thread's group ends.
///
/// # Safety
///
/// Its contract holds until then.
pub unsafe fn submit(call: Submission) -> Result<()> {
    if in_group(|open| open.calls.push(call.clone())) {
        return call.raw.map(drop);
    }
    // SAFETY: the same contract.
    unsafe { call.make(None) }
}

/// Has this thread's group, if it has one, refused for `error`.
pub fn spoil(error: &Error) {
    in_group(|open| _ = open.refusal.get_or_insert(error.clone()));
}

/// Refuses a call that cannot be held back, if this thread has a group, and with it the group.
pub fn keep_out(call: &str) -> Result<()> {
    if !is_open() {
        return Ok(());
    }
    let error = Error::Unsupported(format!("{call} cannot be part of a group; call it before or after"));
    Err(error).inspect_err(spoil)
}

/// Holds this thread's collectives back until the matching symfuseGroupEnd. Groups may nest.
#[unsafe(no_mangle)]
pub extern "C" fn symfuseGroupStart() -> Status {
    report("symfuseGroupStart", || {
        OPEN.with_borrow_mut(|open| open.depth += 1);
        Ok(())
    })
}

/// The outermost one enqueues the calls, for any number of ranks and communicators. Those of one rank or stream keep
/// their order. If any is refused, all are. It comes after the ncclGroupEnd of any group of NCCL's that it overlaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symfuseGroupEnd() -> Status {
    report("symfuseGroupEnd", || {
        require!(in_group(|open| open.depth -= 1), "this thread has no open group; call symfuseGroupStart first");
        if is_open() {
            return Ok(());
        }
        let Open { calls, refusal, .. } = OPEN.take();
        group(|group| {
            // SAFETY: the header's contract.
            let made = calls.iter().map(|call| unsafe { call.make(Some(group)) });
            made.fold(refusal.map_or(Ok(()), Err), Result::and)
        })
    })
}
