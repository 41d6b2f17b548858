//! A thread's accesses.
//!
//! Each is checked and counted, and other threads may run first. None returns from a [`Violation`]. Plain ones are
//! made here too and never inlined, so that the sanitizer does not see them a second time.

use core::ops::Range;
use core::{ptr, slice};

use super::stop;
use crate::check::{Order, Scope};
use crate::links::Access;
use crate::run::current::{is_in_kernel, pause, with};
use crate::run::{Atomic, Pause, State, Target, Violation};

/// What a load gives for the bytes that are not [kept](keeping).
const DROPPED: u8 = 0xa5;

/// Has this thread call `report` at a [`Violation`], after which the launch [stops](stop). Without that,
/// a violation is a panic of the kernel.
pub fn on_violation(report: extern "C-unwind" fn(Violation)) {
    with(|state| state.thread().report = Some(report));
}

#[cold]
fn refuse(violation: Violation) -> ! {
    // Taken, because the report makes accesses too.
    match with(|state| state.thread().report.take()) {
        Some(report) => report(violation),
        None => panic!("{violation:x?}"),
    }
    stop()
}

fn check_alignment(address: u64, bytes: u64) {
    if address & (bytes - 1) != 0 {
        refuse(Violation::Misaligned { address, bytes });
    }
}

/// Checks a plain access of any size and alignment. Tells which bytes count, and whether the thread's turn is over.
/// A write has its `bits`, if they are known. Without them it is no progress, like one that the simulator never sees.
#[inline(always)]
fn plain(address: u64, bytes: u64, is_write: bool, bits: Option<&[u8]>) -> (Range<u64>, bool) {
    let outcome = with(|state| {
        let target = state.admit(address, bytes, if is_write { Access::Store } else { Access::Load })?;
        let kept = state.thread().kept.clone().filter(|kept| !is_write && kept.end <= bytes).unwrap_or(0..bytes);
        state.check_plain(target.at(kept.start), kept.end - kept.start, is_write);
        // SAFETY: the memory is mapped.
        let is_change = |bits: &[u8]| bits != unsafe { slice::from_raw_parts(address as *const u8, bits.len()) };
        if bits.is_some_and(|bits| target.is_common() && state.is_progress_news() && is_change(bits)) {
            state.note_progress();
        }
        matches!(target, Target::Global(_)).then(|| state.note_work(address));
        Ok((kept, target.is_common() && state.is_turn_over()))
    });
    outcome.unwrap_or_else(|violation| refuse(violation))
}

/// Most accesses are whole packs, which need no call.
///
/// # Safety
///
/// That of [`ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the same contract.
    unsafe {
        match bytes {
            16 => to.cast::<u128>().write_unaligned(from.cast::<u128>().read_unaligned()),
            _ => ptr::copy_nonoverlapping(from, to, bytes),
        }
    }
}

/// Loads a power of two of aligned bytes, up to 16.
#[inline(never)]
pub fn load(address: u64, bytes: u64) -> u128 {
    check_alignment(address, bytes);
    let (kept, is_turn_over) = plain(address, bytes.min(16), false, None);
    let (mut bits, [start, end]) = ([DROPPED; 16], [kept.start, kept.end].map(|at| at as usize));
    bits[bytes.min(16) as usize..].fill(0);
    // SAFETY: the memory is mapped, and only this thread of the simulator is running.
    unsafe { copy((address as *const u8).add(start), bits[start..].as_mut_ptr(), end - start) };
    is_turn_over.then(|| pause(Pause::Turn));
    u128::from_le_bytes(bits)
}

/// Runs `loads`, of each of which the thread drops all but the `kept` bytes. The others race with nothing, and are rubbish.
pub fn keeping<R>(kept: Range<u64>, loads: impl FnOnce() -> R) -> R {
    set_kept(Some(kept.start..kept.end.max(kept.start)));
    let result = loads();
    set_kept(None);
    result
}

pub(crate) fn set_kept(kept: Option<Range<u64>>) {
    with(|state| state.thread().kept = kept);
}

/// Stores the low `bytes` of `bits`, as [`load`] reads them.
///
/// # Safety
///
/// If the address is on the thread's stack or in the rank's private memory, it may be written.
#[inline(never)]
pub unsafe fn store(address: u64, bytes: u64, bits: u128) {
    check_alignment(address, bytes);
    let bits = bits.to_le_bytes();
    let (_, is_turn_over) = plain(address, bytes, true, Some(&bits[..bytes.min(16) as usize]));
    // SAFETY: the memory is mapped, and only this thread of the simulator is running.
    unsafe { copy(bits.as_ptr(), address as *mut u8, bytes.min(16) as usize) };
    is_turn_over.then(|| pause(Pause::Turn));
}

/// Checks a plain access that the caller is about to make itself, if it is a kernel's and to simulated memory.
pub fn admit(address: u64, bytes: u64, is_write: bool) {
    if bytes > 0 && is_simulated(address) && plain(address, bytes, is_write, None).1 {
        pause(Pause::Turn);
    }
}

pub(crate) fn is_simulated(address: u64) -> bool {
    is_in_kernel() && with(|state| state.is_simulated(address))
}

/// An atomic access of 1, 2, 4 or 8 aligned bytes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are PTX's")]
#[repr(C)]
pub struct Strong {
    pub address: u64,
    pub bytes: u64,
    pub order: Order,
    pub scope: Scope,
}

impl Strong {
    pub(crate) fn run<R>(self, access: Access, action: impl FnOnce(&mut State, Atomic) -> R) -> R {
        let Self { address, bytes, order, scope } = self;
        check_alignment(address, bytes);
        if let Some(why) = with(State::pause_before_atomic) {
            pause(why);
        }
        let outcome = with(|state| {
            let target = state.admit(address, bytes, access)?;
            Ok(action(state, Atomic { address, bytes, target, order, scope }))
        });
        outcome.unwrap_or_else(|violation| refuse(violation))
    }

    /// Loads the bits. `access` says how to count that.
    #[inline(never)]
    pub fn load(self, access: Access) -> u64 {
        self.run(access, |state, atomic| state.load(atomic, true))
    }

    /// Stores the low bytes of `bits`.
    ///
    /// # Safety
    ///
    /// As for a plain [`store`].
    #[inline(never)]
    pub unsafe fn store(self, bits: u64) {
        self.run(Access::Store, |state, atomic| state.store(atomic, Some(bits)));
    }

    /// Replaces the bits by what `change` makes of them, unless that is `None`, and gives the old ones. `change`
    /// is also told whether they are in shared memory, and only computes.
    ///
    /// # Safety
    ///
    /// As for a plain [`store`].
    #[inline(never)]
    pub unsafe fn update(self, change: &dyn Fn(u64, bool) -> Option<u64>) -> u64 {
        self.run(Access::Store, |state, atomic| {
            state.update(atomic, &|old| change(old, matches!(atomic.target, Target::Shared(_))))
        })
    }
}

/// A fence, which may be sequentially consistent.
pub fn fence(order: Order, scope: Scope, is_sequential: bool) {
    with(|state| state.fence(order, scope, is_sequential));
}

/// Says that the group in which this thread has `thread_rank` opens number `index` of `what`, whose state is at
/// `address`. It is reported unless that follows any other group's turn.
pub fn claim(address: u64, what: &str, index: u32, thread_rank: u32) {
    with(|state| state.claim(address, what, index, thread_rank));
}

/// Says that this block, from its next sync on, stores to memory that is read only once all ranks have the same `call`.
/// Its stores then do not race with those of a rank that has another. Zero is none.
pub fn join_call(call: u32) {
    with(|state| state.block().call = call);
}

/// What to use for `address`, which was made from the buffer at `base` and is outside it. If it is in another buffer, this
/// is one in the gap after its own, so that an access is out of bounds all the same. Outside a kernel it is `address`.
pub fn confine(base: u64, address: u64) -> u64 {
    if is_in_kernel() { with(|state| state.confine(base, address)) } else { address }
}

/// Gives the details of the fault that this thread is about to raise, for an `action` on the byte that is `offset`
/// after `base`. `slice` has an index, and the length that it is beyond.
pub fn explain_overrun(base: u64, offset: u64, action: &str, slice: Option<[u64; 2]>) {
    with(|state| state.explain_overrun(base, offset as i64, action, slice));
}
