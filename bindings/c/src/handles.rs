//! Creating, using and destroying the handle of a [`Part`].

use std::ffi::c_int;
use std::slice;
use std::sync::Arc;

use symfuse_host::{Communicator, Error, Result, on_threads, require};

use crate::comm::{Comm, rank};
use crate::part::Part;
use crate::status::check_pointer;

/// What C has a pointer to. Every pointer to one is null, misaligned or live, by the header's contract.
pub trait Handle: Sized {
    /// Its argument's name.
    const NAME: &str;
    type Options: Sync;
    type Value: Send + Sync + 'static;

    /// A set-up call.
    fn set_up(comm: &Communicator, options: &Self::Options) -> Result<Self::Value>;
    fn new(part: Part<Self::Value>) -> Self;
    fn part(&self) -> &Part<Self::Value>;
}

/// # Safety
///
/// `handles` is null or has room for one for each of `comms`, which are null, misaligned or live.
pub unsafe fn create<H: Handle>(handles: *mut *mut H, comms: &[Comm], options: Result<H::Options>) -> Result<()> {
    // SAFETY: the same contract.
    let ranks = comms.iter().map(|&comm| unsafe { rank(comm) }).collect::<Result<Vec<_>>>()?;
    let options = check_pointer(H::NAME, handles).and(options);
    // Other threads leave the caller's context as it is. The peers hear of a refusal, and so do not wait for this rank.
    let values = on_threads(ranks.iter().map(|rank| &rank.comm), |comm| {
        H::set_up(comm, comm.begin_set_up(H::NAME)?.all_succeed(options.as_ref().map_err(Clone::clone))?)
    })?;
    for (index, (rank, value)) in ranks.into_iter().zip(values).enumerate() {
        let part = rank.parts.adopt(value);
        // SAFETY: the same contract.
        unsafe { handles.add(index).write(Box::into_raw(Box::new(H::new(part)))) };
    }
    Ok(())
}

/// Refuses any but all ranks of a communicator, as a missing one would be awaited until the timeout.
///
/// # Safety
///
/// `comms` is null or has `ranks` ranks, which are null, misaligned or live.
pub unsafe fn all_ranks<'a>(comms: *const Comm, ranks: c_int) -> Result<&'a [Comm]> {
    check_pointer("comms", comms)?;
    require!(ranks > 0, "`ranks` is {ranks}; pass the communicator's size");
    // SAFETY: the same contract.
    let comms = unsafe { slice::from_raw_parts(comms, ranks as usize) };
    for (index, &comm) in (0..).zip(comms) {
        // SAFETY: the same contract.
        let comm = &unsafe { rank(comm) }?.comm;
        let (own, size) = (comm.rank(), comm.size());
        require!(
            (own, size) == (index, ranks as u32),
            "`comms[{index}]` is rank {own} of {size}, and `ranks` is {ranks}; pass all ranks of one communicator, in order"
        );
    }
    Ok(comms)
}

/// # Safety
///
/// See [`Handle`].
pub unsafe fn value<H: Handle>(handle: *mut H) -> Result<Arc<H::Value>> {
    check_pointer(H::NAME, handle)?;
    let gone = || format!("the `comm` that `{}` was made from has been destroyed; make one from another", H::NAME);
    // SAFETY: the same contract.
    unsafe { &*handle }.part().get().ok_or_else(|| Error::InvalidArgument(gone()))
}

/// Stores what `ask` finds to the argument `name`.
///
/// # Safety
///
/// See [`Handle`]. `answer` is null, misaligned or writable.
pub unsafe fn query<H: Handle>(
    handle: *mut H,
    name: &str,
    answer: *mut usize,
    ask: impl FnOnce(&H::Value) -> usize,
) -> Result<()> {
    check_pointer(name, answer)?;
    // SAFETY: the same contract.
    unsafe { value(handle).map(|value| answer.write(ask(&value))) }
}

/// # Safety
///
/// See [`Handle`]. It is not used again.
pub unsafe fn destroy<H: Handle>(handle: *mut H) -> Result<()> {
    if !handle.is_null() {
        check_pointer(H::NAME, handle)?;
        // SAFETY: the same contract, so it is from `create`.
        drop(unsafe { Box::from_raw(handle) });
    }
    Ok(())
}
