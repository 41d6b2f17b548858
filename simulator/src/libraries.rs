//! The [guests](crate::guest) that the process has loaded, and their panics.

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

/// What only a guest's own copy of `std` can tell.
#[repr(C)]
pub struct Guest {
    /// Reads the `Location` at an address of the guest's.
    pub(crate) locate: unsafe extern "C" fn(location: usize, line: &mut u32) -> Text,
    pub(crate) is_panicking: extern "C" fn() -> bool,
}

pub struct Library {
    addresses: Range<usize>,
    guest: Guest,
    next: OnceLock<&'static Library>,
}

/// A list that only grows, so that a signal handler can read it.
static FIRST: OnceLock<&'static Library> = OnceLock::new();

/// From a panic's start, before its hook runs, until it is caught. Simulated threads share one real one, on which a
/// second panic in that time would abort the process.
pub fn is_unwinding() -> bool {
    std::thread::panicking() || Library::all().any(|library| (library.guest.is_panicking)())
}

impl Library {
    pub fn add(guest: Guest) {
        let addresses = object_at(guest.locate as usize);
        let library = Box::leak(Box::new(Self { addresses, guest, next: OnceLock::new() }));
        let mut place = &FIRST;
        while place.set(library).is_err() {
            place = &place.wait().next;
        }
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        iter::successors(FIRST.get(), |library| library.next.get()).copied()
    }

    pub fn at(address: usize) -> Option<&'static Self> {
        Self::all().find(|library| library.addresses.contains(&address))
    }

    /// # Safety
    ///
    /// `location` is the address of one of its `Location`s.
    pub unsafe fn source(&self, location: usize) -> (String, u32) {
        let mut line = 0;
        // SAFETY: the same contract, and a file's name is static.
        (unsafe { (self.guest.locate)(location, &mut line).get() }.to_owned(), line)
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
