//! The functions that `-Zsanitizer=thread` has a crate call at its raw accesses. `symfuse sanitize` builds this module in
//! place of the sanitizer's own run-time. Outside a kernel, and outside simulated memory, they check nothing.
//!
//! As in PTX, a volatile access is a relaxed one of system scope.

use core::arch::naked_asm;
use core::ffi::c_void;
use core::sync::atomic::{self, AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::check::{Order, Scope, Site, lines};
use crate::links::Access;
use crate::run::current::{is_in_kernel, with};
use crate::thread::{Strong, admit, fence, is_simulated};

/// Defines a hook of up to five arguments, whose body also gets its return address. A `_` stands for each that it lacks.
macro_rules! hook {
    ($name:expr, |$($argument:tt: $type:ty),*; [$($unused:tt)*]; $caller:tt| -> $result:ty $body:block) => {
        const _: () = {
            unsafe extern "C" fn body($($argument: $type,)* $($unused: usize,)* $caller: usize) -> $result $body

            #[unsafe(naked)]
            #[unsafe(export_name = $name)]
            unsafe extern "C" fn entry() {
                #[cfg(target_arch = "x86_64")]
                naked_asm!("mov r9, [rsp]", "jmp {}", sym body);
                #[cfg(target_arch = "aarch64")]
                naked_asm!("mov x5, x30", "b {}", sym body);
            }
        };
    };
}

/// Runs `check` for an access to simulated memory, at the line of `caller`.
fn checking<R>(address: u64, caller: usize, check: impl FnOnce() -> R) -> Option<R> {
    is_simulated(address).then(|| {
        let outer = with(|state| {
            lines::note(caller);
            core::mem::replace(&mut state.thread().site, Site::Code(caller))
        });
        let result = check();
        with(|state| state.thread().site = outer);
        result
    })
}

/// `order` is one of C's `memory_order`s.
fn strong(address: u64, bytes: u64, order: u32) -> Strong {
    let order = Order { acquires: matches!(order, 1 | 2 | 4 | 5), releases: order >= 3 };
    Strong { address, bytes, order, scope: Scope::System }
}

fn raw(address: u64, bytes: u64, is_write: bool, is_volatile: bool, caller: usize) {
    checking(address, caller, || match (is_volatile && bytes <= 8 && address.is_multiple_of(bytes), is_write) {
        (false, _) => admit(address, bytes, is_write),
        (true, false) => _ = strong(address, bytes, 0).run(Access::Poll, |state, atomic| state.load(atomic, false)),
        (true, true) => strong(address, bytes, 0).run(Access::Store, |state, atomic| state.store(atomic, None)),
    });
}

macro_rules! accesses {
    ($($kind:literal: $is_write:literal, $is_volatile:literal;)*) => {$(
        accesses!($kind, $is_write, $is_volatile: 1 2 4 8 16);
    )*};
    ($kind:literal, $is_write:literal, $is_volatile:literal: $($bytes:literal)*) => {$(
        hook!(concat!("__tsan_", $kind, $bytes), |address: u64; [_ _ _ _]; caller| -> () {
            raw(address, $bytes, $is_write, $is_volatile, caller)
        });
    )*};
}

accesses! {
    "read": false, false;
    "write": true, false;
    "unaligned_read": false, false;
    "unaligned_write": true, false;
    "volatile_read": false, true;
    "volatile_write": true, true;
    "unaligned_volatile_read": false, true;
    "unaligned_volatile_write": true, true;
}

macro_rules! copies {
    ($($name:literal)*) => {$(
        hook!($name, |to: *mut c_void, from: *const c_void, bytes: usize; [_ _]; caller| -> *mut c_void {
            raw(from as u64, bytes as u64, false, false, caller);
            raw(to as u64, bytes as u64, true, false, caller);
            // SAFETY: the caller's contract is that of this function.
            unsafe { libc::memmove(to, from, bytes) }
        });
    )*};
}

copies!("__tsan_memcpy" "__tsan_memmove");

hook!("__tsan_memset", |to: *mut c_void, byte: i32, bytes: usize; [_ _]; caller| -> *mut c_void {
    raw(to as u64, bytes as u64, true, false, caller);
    // SAFETY: the caller's contract is that of this function.
    unsafe { libc::memset(to, byte, bytes) }
});

macro_rules! atomics {
    ($($bits:literal $type:ty, $cell:ty;)*) => {$(
        hook!(concat!("__tsan_atomic", $bits, "_load"), |cell: &$cell, order: u32; [_ _ _]; caller| -> $type {
            let access = strong(cell.as_ptr() as u64, $bits / 8, order);
            checking(access.address, caller, || access.load(Access::Poll) as $type).unwrap_or_else(|| cell.load(SeqCst))
        });
        hook!(concat!("__tsan_atomic", $bits, "_store"), |cell: &$cell, value: $type, order: u32; [_ _]; caller| -> () {
            let access = strong(cell.as_ptr() as u64, $bits / 8, order);
            // SAFETY: an atomic may be written.
            let stored = checking(access.address, caller, || unsafe { access.store(value.into()) });
            stored.unwrap_or_else(|| cell.store(value, SeqCst))
        });
        hook!(
            concat!("__tsan_atomic", $bits, "_compare_exchange_val"),
            |cell: &$cell, expected: $type, value: $type, order: u32; [_]; caller| -> $type {
                atomics!(@update $bits $type, cell, order, caller, |old| (old == expected).then_some(value))
            }
        );
        atomics! { $bits $type, $cell: |old, value|
            "exchange" => (old, value).1,
            "fetch_add" => old.wrapping_add(value),
            "fetch_sub" => old.wrapping_sub(value),
            "fetch_and" => old & value,
            "fetch_or" => old | value,
            "fetch_xor" => old ^ value,
            "fetch_nand" => !(old & value),
        }
    )*};
    ($bits:literal $type:ty, $cell:ty: |$old:ident, $value:ident| $($name:literal => $new:expr,)*) => {$(
        hook!(concat!("__tsan_atomic", $bits, "_", $name), |cell: &$cell, $value: $type, order: u32; [_ _]; caller| -> $type {
            atomics!(@update $bits $type, cell, order, caller, |$old| Some($new))
        });
    )*};
    (@update $bits:literal $type:ty, $cell:ident, $order:ident, $caller:ident, |$old:ident| $new:expr) => {{
        let (access, change) = (strong($cell.as_ptr() as u64, $bits / 8, $order), |$old: $type| $new);
        // SAFETY: an atomic may be written.
        let update = || unsafe { access.update(&|old, _| change(old as $type).map(u64::from)) } as $type;
        checking(access.address, $caller, update).unwrap_or_else(|| $cell.fetch_update(SeqCst, SeqCst, change).unwrap_or_else(|old| old))
    }};
}

atomics! {
    8 u8, AtomicU8;
    16 u16, AtomicU16;
    32 u32, AtomicU32;
    64 u64, AtomicU64;
}

#[unsafe(no_mangle)]
extern "C" fn __tsan_atomic_thread_fence(order: u32) {
    atomic::fence(SeqCst);
    is_in_kernel().then(|| fence(strong(0, 0, order).order, Scope::System, order == 5));
}

#[unsafe(no_mangle)]
extern "C" fn __tsan_atomic_signal_fence(_: u32) {}

#[unsafe(no_mangle)]
extern "C" fn __tsan_init() {}
