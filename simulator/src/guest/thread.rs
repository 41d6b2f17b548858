//! What a guest's kernel calls in place of [`crate::thread`], with the same contracts.

#![allow(missing_docs, clippy::missing_safety_doc, reason = "see the items of the same names there")]

use core::ffi::c_void;
use core::ops::Range;
use core::panic::Location;
use core::ptr;
use core::time::Duration;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;

use super::host::{Host, Maybe};
use crate::check::{Order, Scope};
use crate::libraries::{Guest, Text};
use crate::links::Access;
use crate::machine::message_of;
pub use crate::thread::Violation;

static HOST: OnceLock<&'static Host> = OnceLock::new();

/// Connects this library to the simulator that has loaded it, which [admits](super::admit) the result.
pub fn connect(host: &'static Host) -> Guest {
    unsafe extern "C" fn locate(location: usize, line: &mut u32) -> Text {
        // SAFETY: the host has the address from `Line::enter`.
        let location = unsafe { &*ptr::with_exposed_provenance::<Location<'static>>(location) };
        *line = location.line();
        Text::of(location.file())
    }
    extern "C" fn is_panicking() -> bool {
        std::thread::panicking()
    }
    HOST.get_or_init(|| host);
    Guest { locate, is_panicking }
}

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        let function = HOST.get().expect("a guest's kernels are loaded with `KernelLibrary::open`").$name;
        // SAFETY: the arguments outlive the call, and keep the contract of the function that makes it.
        unsafe { function($($argument),*) }.0
    }};
}

macro_rules! forward {
    ($([$($unsafe:tt)?] $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        pub $($unsafe)? fn $name($($argument: $type),*) $(-> $result)? {
            call!($name($($argument),*))
        }
    )*};
}

forward! {
    [] thread_index() -> [u32; 3];
    [] block_shape() -> [u32; 3];
    [] block_index() -> [u32; 3];
    [] grid_shape() -> [u32; 3];
    [] vote_warps(id: u32, threads: u32, yes: bool) -> bool;
    [] vote_lanes(mask: u32, yes: bool) -> bool;
    [] ballot(mask: u32, yes: bool) -> u32;
    [] shuffle(mask: u32, value: u32, from: u32) -> u32;
    [] static_shared() -> u64;
    [] dynamic_shared() -> u64;
    [] raw_dynamic_shared() -> u64;
    [] dynamic_shared_bytes() -> u32;
    [] fault_sink() -> u64;
    [] relax();
    [] await_earlier_kernels();
    [] on_violation(report: extern "C-unwind" fn(Violation));
    [] load(address: u64, bytes: u64) -> u128;
    [unsafe] store(address: u64, bytes: u64, bits: u128);
    [] fence(order: Order, scope: Scope, is_sequential: bool);
    [] join_call(call: u32);
    [] confine(base: u64, address: u64) -> u64;
}

/// Runs a kernel's body. Its panic cannot unwind through the host, so it ends the launch from here.
pub fn run(body: impl FnOnce()) {
    if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(body)) {
        call!(report_panic(Maybe::of(message_of(&*panic).map(Text::of))));
        drop(panic);
        stop();
    }
}

pub fn now() -> Duration {
    Duration::from_nanos(call!(now_ns()))
}

pub fn stop() -> ! {
    loop {
        call!(stop());
    }
}

pub fn print(line: &str) {
    call!(print(Text::of(line)));
}

pub fn claim(address: u64, what: &str, index: u32, thread_rank: u32) {
    call!(claim(address, Text::of(what), index, thread_rank));
}

pub fn explain_overrun(base: u64, offset: u64, action: &str, slice: Option<[u64; 2]>) {
    call!(explain_overrun(base, offset, Text::of(action), Maybe::of(slice)));
}

pub fn keeping<R>(kept: Range<u64>, loads: impl FnOnce() -> R) -> R {
    call!(keep(Maybe::Some([kept.start, kept.end])));
    let result = loads();
    call!(keep(Maybe::None));
    result
}

#[derive(Clone, Copy, Debug)]
pub struct Strong {
    pub address: u64,
    pub bytes: u64,
    pub order: Order,
    pub scope: Scope,
}

impl Strong {
    fn on_host(self) -> crate::thread::Strong {
        let Self { address, bytes, order, scope } = self;
        crate::thread::Strong { address, bytes, order, scope }
    }

    pub fn load(self, access: Access) -> u64 {
        call!(load_strong(self.on_host(), access))
    }

    pub unsafe fn store(self, bits: u64) {
        call!(store_strong(self.on_host(), bits));
    }

    pub unsafe fn update(self, change: &dyn Fn(u64, bool) -> Option<u64>) -> u64 {
        unsafe extern "C" fn apply(change: *const c_void, old: u64, is_shared: bool) -> Maybe<u64> {
            // SAFETY: it is the argument of `update`, which has yet to return.
            Maybe::of(unsafe { *change.cast::<&dyn Fn(u64, bool) -> Option<u64>>() }(old, is_shared))
        }
        call!(update(self.on_host(), apply, (&raw const change).cast()))
    }
}

pub struct Line(usize);

impl Line {
    pub fn enter(location: &'static Location<'static>, library: &str) -> Self {
        Self(call!(enter_line(ptr::from_ref(location).expose_provenance(), location.file().starts_with(library))))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        call!(leave_line(self.0));
    }
}

pub struct KeptTurn(());

pub fn keep_turn() -> KeptTurn {
    call!(keep_turn(true));
    KeptTurn(())
}

impl Drop for KeptTurn {
    fn drop(&mut self) {
        call!(keep_turn(false));
    }
}
