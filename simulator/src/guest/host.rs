//! The simulator's side of a guest's calls.

use core::ffi::c_void;
use core::num::NonZero;
use std::panic::{self, AssertUnwindSafe};

use crate::check::{ByAddress, Order, Scope, Site};
use crate::libraries::{Guest, Library, Text};
use crate::links::Access;
use crate::machine::Failure;
use crate::run::current::{is_in_kernel, with};
use crate::thread::{self, Strong, Violation};

/// A result of any plain type, as C returns a struct.
#[repr(C)]
pub(super) struct Returned<T>(pub T);

/// An `Option`.
#[repr(C, u8)]
#[derive(Clone, Copy)]
pub(super) enum Maybe<T> {
    None,
    Some(T),
}

impl<T> Maybe<T> {
    pub fn of(option: Option<T>) -> Self {
        option.map_or(Self::None, Self::Some)
    }

    fn get(self) -> Option<T> {
        if let Self::Some(value) = self { Some(value) } else { None }
    }
}

/// The closure of an [update](Strong::update), and what it is called with first.
pub(super) type Change = unsafe extern "C" fn(*const c_void, u64, bool) -> Maybe<u64>;

macro_rules! host {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {
        /// The functions of [`crate::thread`], for a guest.
        #[repr(C)]
        pub struct Host {
            $(pub(super) $name: unsafe extern "C" fn($($type),*) -> Returned<$result>,)*
        }

        /// Those of this copy of the simulator.
        pub static HOST: Host = Host {$(
            $name: {
                #[allow(unused_unsafe, improper_ctypes_definitions, reason = "some are safe, and some return `()`")]
                unsafe extern "C" fn call($($argument: $type),*) -> Returned<$result> {
                    // SAFETY: the guest keeps the contract of the function of that name, and its texts outlive the call.
                    Returned(contained(|| unsafe { $body }))
                }
                call
            },
        )*};
    };
}

host! {
    thread_index() -> [u32; 3] = thread::thread_index();
    block_shape() -> [u32; 3] = thread::block_shape();
    block_index() -> [u32; 3] = thread::block_index();
    grid_shape() -> [u32; 3] = thread::grid_shape();
    vote_warps(id: u32, threads: u32, yes: bool) -> bool = thread::vote_warps(id, threads, yes);
    vote_lanes(mask: u32, yes: bool) -> bool = thread::vote_lanes(mask, yes);
    ballot(mask: u32, yes: bool) -> u32 = thread::ballot(mask, yes);
    shuffle(mask: u32, value: u32, from: u32) -> u32 = thread::shuffle(mask, value, from);
    static_shared() -> u64 = thread::static_shared();
    dynamic_shared() -> u64 = thread::dynamic_shared();
    raw_dynamic_shared() -> u64 = thread::raw_dynamic_shared();
    dynamic_shared_bytes() -> u32 = thread::dynamic_shared_bytes();
    fault_sink() -> u64 = thread::fault_sink();
    now_ns() -> u64 = thread::now().as_nanos() as u64;
    relax() -> () = thread::relax();
    stop() -> () = thread::stop();
    await_earlier_kernels() -> () = thread::await_earlier_kernels();
    print(line: Text) -> () = thread::print(line.get());
    on_violation(report: extern "C-unwind" fn(Violation)) -> () = thread::on_violation(report);
    load(address: u64, bytes: u64) -> u128 = thread::load(address, bytes);
    store(address: u64, bytes: u64, bits: u128) -> () = thread::store(address, bytes, bits);
    load_strong(at: Strong, access: Access) -> u64 = at.load(access);
    store_strong(at: Strong, bits: u64) -> () = at.store(bits);
    update(at: Strong, change: Change, closure: *const c_void) -> u64 =
        at.update(&|old, is_shared| change(closure, old, is_shared).get());
    fence(order: Order, scope: Scope, is_sequential: bool) -> () = thread::fence(order, scope, is_sequential);
    claim(address: u64, what: Text, index: u32, rank: u32) -> () = thread::claim(address, what.get(), index, rank);
    join_call(call: u32) -> () = thread::join_call(call);
    confine(base: u64, address: u64) -> u64 = thread::confine(base, address);
    explain_overrun(base: u64, offset: u64, action: Text, slice: Maybe<[u64; 2]>) -> () =
        thread::explain_overrun(base, offset, action.get(), slice.get());
    keep(bytes: Maybe<[u64; 2]>) -> () = thread::set_kept(bytes.get().map(|[start, end]| start..end.max(start)));
    keep_turn(keeps: bool) -> () = thread::set_keeps_turn(keeps);
    enter_line(location: usize, is_inner: bool) -> usize = match thread::enter_site(site_at(location), is_inner) {
        Site::Call(ByAddress(outer)) => outer.get(),
        _ => 0,
    };
    leave_line(outer: usize) -> () = _ = is_in_kernel().then(|| thread::enter_site(site_at(outer), false));
    report_panic(message: Maybe<Text>) -> () = abandon(Failure::panicked(message.get().map(|text| text.get())));
}

fn site_at(location: usize) -> Site {
    NonZero::new(location).map_or(Site::Unknown, |address| Site::Call(ByAddress(address)))
}

fn abandon(failure: Failure) {
    with(|state| state.abandon(state.actor(), failure));
}

/// A panic of ours cannot unwind through the guest, so it ends the launch from here.
fn contained<R>(call: impl FnOnce() -> R) -> R {
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        abandon(Failure::of_panic(&*panic));
        drop(panic);
        thread::stop()
    })
}

/// Lets the simulator take the turn from `guest`, and name its lines.
///
/// # Safety
///
/// It stays loaded.
pub unsafe fn admit(guest: Guest) {
    Library::add(guest);
}
