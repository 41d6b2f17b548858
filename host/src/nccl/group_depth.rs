//! Whether a thread is between `ncclGroupStart` and `ncclGroupEnd`.
//!
//! NCCL has no call that tells. It counts the open groups in a thread-local integer, which is found by watching its
//! thread-local storage while a new thread opens two groups and closes them.

use std::ffi::{c_int, c_void};
use std::{ptr, slice, thread};

use super::sys::Status;

type GroupCall = unsafe extern "C" fn() -> Status;

/// A thread-local variable, as the ELF ABI names one.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct GroupDepth {
    module: usize,
    offset: usize,
}

unsafe extern "C" {
    fn __tls_get_addr(variable: *const GroupDepth) -> *const c_int;
}

impl GroupDepth {
    /// # Safety
    ///
    /// They are `ncclGroupStart` and `ncclGroupEnd`, of a library that stays loaded.
    pub unsafe fn find(start: GroupCall, end: GroupCall) -> Option<Self> {
        let (module, bytes) = storage_of(start as usize)?;
        let watch = || {
            // SAFETY: the groups are empty, and the module has that much storage on each thread.
            let seen = [start, start, end, end].map(|call| unsafe {
                call();
                slice::from_raw_parts(__tls_get_addr(&Self { module, offset: 0 }), bytes / size_of::<c_int>()).to_vec()
            });
            (0..seen[0].len()).find(|&index| seen.each_ref().map(|words| words[index]) == [1, 2, 1, 0])
        };
        let index = thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, watch).ok()?.join().ok()?)?;
        Some(Self { module, offset: index * size_of::<c_int>() })
    }

    pub fn is_in_group(&self) -> bool {
        // SAFETY: NCCL is never unloaded, and only this thread writes its own copy.
        unsafe { __tls_get_addr(self).read() > 0 }
    }
}

/// The number of the loaded library that has `code`, and the bytes of its thread-local storage.
fn storage_of(code: usize) -> Option<(usize, usize)> {
    type Search = (u64, Option<(usize, usize)>);
    unsafe extern "C" fn visit(library: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library, and passes on the pointer from below.
        let (library, (code, found)) = unsafe { (&*library, &mut *search.cast::<Search>()) };
        // SAFETY: it has that many headers.
        let segments = unsafe { slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
        let of_kind = |kind| segments.iter().filter(move |segment| segment.p_type == kind);
        let offset = code.wrapping_sub(library.dlpi_addr);
        let has_code = of_kind(libc::PT_LOAD).any(|segment| offset.wrapping_sub(segment.p_vaddr) < segment.p_memsz);
        if has_code {
            *found = of_kind(libc::PT_TLS).next().map(|storage| (library.dlpi_tls_modid, storage.p_memsz as usize));
        }
        has_code.into()
    }
    let mut search: Search = (code as u64, None);
    // SAFETY: `visit` takes such a pointer.
    unsafe { libc::dl_iterate_phdr(Some(visit), ptr::from_mut(&mut search).cast()) };
    search.1
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local! {
        static CALLS: Cell<c_int> = const { Cell::new(0) };
        static DEPTH: Cell<c_int> = const { Cell::new(0) };
    }

    extern "C" fn nest<const BY: c_int>() -> Status {
        CALLS.set(CALLS.get() + 1);
        DEPTH.set(DEPTH.get() + BY);
        0
    }

    #[test]
    fn only_the_thread_that_has_a_group_open_is_in_one() {
        // SAFETY: they count as NCCL's do.
        let depth = unsafe { GroupDepth::find(nest::<1>, nest::<-1>) }.unwrap();
        nest::<1>();
        assert!(depth.is_in_group() && !thread::spawn(move || depth.is_in_group()).join().unwrap());
        nest::<-1>();
        assert!(!depth.is_in_group());
    }
}
