//! A window from which PyTorch's caching allocator takes its segments.
//!
//! The allocator calls with its lock held, and perhaps during a capture, so taking a segment only moves a pointer. It
//! gives segments back only when its pool has ended, so none is used twice.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use symfuse_host::SymBuffer;

use crate::error::Error;
use crate::lock::lock;
use crate::memory::windows::Window;

struct Heap {
    window: Arc<SymBuffer<u8>>,
    device: c_int,
    used_bytes: usize,
    /// Its segments, and the `Pool`.
    users: usize,
}

type Take = extern "C" fn(bytes: usize, device: c_int, stream: *mut c_void) -> *mut c_void;

macro_rules! for_slots {
    ($($tens:literal)*) => { [$(for_slots!(@ten $tens: 0 1 2 3 4 5 6 7 8 9)),*] };
    (@ten $tens:literal: $($ones:literal)*) => { [$(take::<{ 10 * $tens + $ones }> as Take),*] };
}

/// PyTorch passes no context, so each heap has a function of its own.
const TAKERS: &[Take] = for_slots!(0 1 2 3 4 5 6 7 8 9).as_flattened();
static HEAPS: Mutex<[Option<Heap>; TAKERS.len()]> = Mutex::new([const { None }; TAKERS.len()]);

/// Null is out of memory.
extern "C" fn take<const SLOT: usize>(bytes: usize, device: c_int, _stream: *mut c_void) -> *mut c_void {
    take_from(SLOT, bytes, device).map_or(ptr::null_mut(), |address| address as _)
}

#[inline(never)]
fn take_from(slot: usize, bytes: usize, device: c_int) -> Option<u64> {
    let mut heaps = lock(&HEAPS);
    let heap =
        heaps[slot].as_mut().filter(|heap| heap.device == device && bytes <= heap.window.len() - heap.used_bytes)?;
    let address = heap.window.address() + heap.used_bytes as u64;
    (heap.used_bytes, heap.users) = (heap.used_bytes + bytes, heap.users + 1);
    Some(address)
}

extern "C" fn give_back(segment: *mut c_void, _bytes: usize, _device: c_int, _stream: *mut c_void) {
    let has_it = |heap: &Heap| (segment as u64).wrapping_sub(heap.window.address()) < heap.window.len() as u64;
    lock(&HEAPS).iter_mut().filter(|slot| slot.as_ref().is_some_and(has_it)).for_each(leave);
}

fn leave(slot: &mut Option<Heap>) {
    slot.take_if(|heap| {
        heap.users -= 1;
        heap.users == 0
    });
}

/// It lives as long as PyTorch's `MemPool`.
#[pyclass(frozen, module = "symfuse._native")]
pub struct Pool(usize);

#[pymethods]
impl Pool {
    #[new]
    fn new(window: &Window, device: c_int) -> PyResult<Self> {
        let mut heaps = lock(&HEAPS);
        let full =
            || Error::new_err(format!("a process has at most {} pools; delete some, and their tensors", TAKERS.len()));
        let slot = heaps.iter().position(Option::is_none).ok_or_else(full)?;
        heaps[slot] = Some(Heap { window: window.0.clone(), device, used_bytes: 0, users: 1 });
        Ok(Self(slot))
    }

    /// The addresses of its two functions.
    #[getter]
    fn functions(&self) -> (usize, usize) {
        (TAKERS[self.0] as usize, give_back as *const () as usize)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        leave(&mut lock(&HEAPS)[self.0]);
    }
}
