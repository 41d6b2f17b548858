//! The [guests](crate::guest) that the process has loaded, and their panics.

use core::cell::Cell;
use core::ffi::{c_int, c_void};
use core::ops::Range;
use core::{iter, slice, str};
use std::sync::OnceLock;

/// A `&str` that crosses between libraries.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Text {
    start: *const u8,
    len: usize,
}

impl Text {
    /// It lives as long as `text`.
    pub const fn of(text: &str) -> Self {
        Self { start: text.as_ptr(), len: text.len() }
    }

    /// # Safety
    ///
    /// What it was made of lives for `'a`.
    pub unsafe fn get<'a>(self) -> &'a str {
        // SAFETY: the same contract.
        unsafe { str::from_utf8_unchecked(slice::from_raw_parts(self.start, self.len)) }
    }
}

/// Reads the `Location` at an address of the library's, which only the compiler that made it can.
pub type Locate = unsafe extern "C" fn(location: usize, line: &mut u32) -> Text;

pub struct Library {
    addresses: Range<usize>,
    locate: Locate,
    next: OnceLock<&'static Library>,
}

/// A list that only grows, so that a signal handler can read it.
static FIRST: OnceLock<&'static Library> = OnceLock::new();

thread_local! {
    /// The message of a guest that is unwinding. Its copy of `std` counts its panics apart from ours.
    pub static PANIC: Cell<Option<&'static str>> = const { Cell::new(None) };
}

pub fn is_unwinding() -> bool {
    std::thread::panicking() || PANIC.get().is_some()
}

impl Library {
    /// Adds the one that has `locate`.
    pub fn add(locate: Locate) {
        let library =
            Box::leak(Box::new(Self { addresses: object_at(locate as usize), locate, next: OnceLock::new() }));
        let mut place = &FIRST;
        while place.set(library).is_err() {
            place = &place.wait().next;
        }
    }

    pub fn at(address: usize) -> Option<&'static Self> {
        let mut all = iter::successors(FIRST.get(), |library| library.next.get());
        all.find(|library| library.addresses.contains(&address)).copied()
    }

    /// # Safety
    ///
    /// `location` is the address of one of its `Location`s.
    pub unsafe fn source(&self, location: usize) -> (String, u32) {
        let mut line = 0;
        // SAFETY: the same contract, and a file's name is static.
        (unsafe { (self.locate)(location, &mut line).get() }.to_owned(), line)
    }
}

/// All addresses of the program or library that has `address`.
pub fn object_at(address: usize) -> Range<usize> {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes a live object, and `found` is the range below.
        let (object, found) = unsafe { (&*object, &mut *found.cast::<Range<usize>>()) };
        // SAFETY: as above.
        let segments = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        let loaded = segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD).map(|segment| {
            let start = object.dlpi_addr.wrapping_add(segment.p_vaddr) as usize;
            start..start + segment.p_memsz as usize
        });
        // They are in the order of their addresses.
        let whole = loaded.reduce(|first, last| first.start..last.end);
        whole.filter(|whole| whole.contains(&found.start)).map(|whole| *found = whole).is_some().into()
    }
    let mut found = address..address;
    // SAFETY: `visit` takes such a range.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
