//! A kernel's way into the simulator, and back to the scheduler.

use core::cell::{Cell, RefCell};
use core::ops::Range;
use core::ptr;

use super::preemption::set_in_kernel;
use super::stacks::{Way, suspend};
use super::{Pause, State};
use crate::libraries::is_unwinding;

thread_local! {
    /// Null except while a simulated thread runs.
    static STATE: Cell<*const RefCell<State>> = const { Cell::new(ptr::null()) };
}

/// Lets the kernel that `resume` runs reach `state`.
pub(super) fn lending<R>(state: &RefCell<State>, resume: impl FnOnce() -> R) -> R {
    STATE.set(state);
    let result = resume();
    STATE.set(ptr::null());
    result
}

/// Whether a kernel's own code is running. The sanitizer's hooks are also called from code that the simulator runs.
#[inline]
pub fn is_in_kernel() -> bool {
    // SAFETY: the pointer is set only while the scheduler lends the state.
    unsafe { STATE.get().as_ref() }.is_some_and(|state| state.try_borrow().is_ok())
}

#[inline]
fn enter<R>(action: impl FnOnce(&mut State) -> R) -> R {
    // SAFETY: the pointer is set only while the scheduler lends the state.
    let state = unsafe { STATE.get().as_ref() };
    let state = state.expect("device functions work only inside a kernel: declare one with `kernel!` and launch it");
    set_in_kernel(false);
    action(&mut state.borrow_mut())
}

#[inline]
pub fn with<R>(action: impl FnOnce(&mut State) -> R) -> R {
    let result = enter(action);
    set_in_kernel(true);
    result
}

/// Lets other threads run.
pub fn pause(why: Pause) {
    // A barrier dropped by a panic must not wait for threads that will never come.
    if !is_unwinding() {
        let way = enter(|state| {
            state.pause(why);
            state.thread().way
        });
        // SAFETY: it is on this thread's stack, from `run_kernel` on.
        suspend(unsafe { &*ptr::with_exposed_provenance::<Way>(way) });
    }
    set_in_kernel(true);
}

/// The whole life of the current thread.
pub(super) fn run_kernel(way: &Way, stack: Range<u64>) {
    struct Ending;
    impl Drop for Ending {
        fn drop(&mut self) {
            set_in_kernel(false);
        }
    }
    let _ending = Ending;
    let body = with(|state| {
        (state.thread().way, state.thread().stack) = (ptr::from_ref(way).expose_provenance(), stack);
        state.run_of(state.actor()).map(|run| &raw const *run.launch().body)
    });
    // SAFETY: a launch is kept until its threads have ended.
    body.inspect(|&body| unsafe { (*body)() });
}
