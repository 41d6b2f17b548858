//! Memory that knows its length, so that a kernel needs no raw pointer.

use core::fmt;
use core::marker::PhantomData;

use bytemuck::Pod;

use crate::arch::atomic::Numbers;
use crate::arch::{memory, thread, trace};
use crate::checks;
use crate::fault::{self, FaultKind};
use crate::memory::atomic::Atomic;
use crate::memory::operand::Operand;
use crate::memory::team::Team;
use crate::memory::window::{SymPtr, plain_data};
use crate::types::count::Count;
use crate::types::element::Element;

/// Elements to read: a parameter that is a rank's own plain buffer, or a part of a [`SliceMut`].
#[repr(C)]
pub struct Slice<T> {
    address: u64,
    len: u64,
    element: PhantomData<T>,
}

/// Elements to read and write, in a rank's own plain buffer, [a window](SymPtr::peer_slice) or
/// [shared memory](crate::SharedMemory). It is an operand of the primitives too.
///
/// Both back ends check every index. One that is out of bounds fails the rank; the read then gives zero, and the
/// write does nothing. A slice is `Copy` because threads share it, so its accesses are `unsafe`.
#[repr(C)]
pub struct SliceMut<T> {
    address: u64,
    len: u64,
    element: PhantomData<T>,
}

/// Fails the rank unless the first `len` elements at `address` go on to `end`.
#[inline(always)]
fn reaches<T>(address: u64, len: u64, end: Option<u64>, action: &str) -> bool {
    let end = end.unwrap_or(u64::MAX);
    if end > len {
        core::hint::cold_path();
        trace::explain_overrun(address, (end - 1).wrapping_mul(size_of::<T>() as u64), action, Some([end - 1, len]));
        fault::raise(FaultKind::OutOfBounds, [end - 1, len]);
    }
    end <= len
}

#[inline(always)]
fn element<T>(address: u64, index: impl Count) -> u64 {
    address + index.widen().unwrap_or(0) * size_of::<T>() as u64
}

macro_rules! slices {
    ($($name:ident: $pointer:ty;)*) => {$(
        plain_data!($name, 16);

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("address", &self.address).field("len", &self.len).finish()
            }
        }

        impl<T> $name<T> {
            /// `len` elements at an address of this rank.
            #[inline(always)]
            pub const fn from_raw(address: u64, len: u64) -> Self {
                Self { address, len, element: PhantomData }
            }

            /// How many elements it has.
            #[inline(always)]
            pub const fn len(self) -> u64 {
                self.len
            }

            /// Whether it has none.
            #[inline(always)]
            pub const fn is_empty(self) -> bool {
                self.len == 0
            }

            /// Its first element.
            #[inline(always)]
            pub const fn as_ptr(self) -> $pointer {
                self.address as $pointer
            }

            /// Its `len` elements from `start` on. If it lacks some, the rank fails and the part is empty.
            #[inline(always)]
            #[must_use]
            #[track_caller]
            pub fn part(self, start: impl Count, len: impl Count) -> Self {
                let _line = trace::line();
                let (start, len) = (start.widen().unwrap_or(u64::MAX), len.widen().unwrap_or(u64::MAX));
                let fits = reaches::<T>(self.address, self.len, start.checked_add(len), "takes a part that ends there");
                if fits { Self::from_raw(self.address + start * size_of::<T>() as u64, len) } else { Self::from_raw(self.address, 0) }
            }

            #[inline(always)]
            fn address_of(self, index: impl Count, action: &str) -> Option<u64> {
                let index = index.widen().unwrap_or(u64::MAX);
                reaches::<T>(self.address, self.len, index.checked_add(1), action).then(|| self.address + index * size_of::<T>() as u64)
            }

            /// The element at `index`.
            ///
            /// # Safety
            ///
            /// The memory is live, and no write races with this read.
            #[inline(always)]
            #[track_caller]
            pub unsafe fn read(self, index: impl Count) -> T
            where
                T: Pod,
            {
                let _line = trace::line();
                match self.address_of(index, "reads") {
                    // SAFETY: the same contract, and the element is in bounds.
                    Some(address) => unsafe { memory::load_value(address) },
                    None => T::zeroed(),
                }
            }

            /// Like [`read`](Self::read), but a GPU tests the index only with the `checks` feature. That keeps the test
            /// and its report out of a kernel whose every instruction counts.
            ///
            /// # Safety
            ///
            /// As there, and the index is in bounds.
            #[inline(always)]
            #[track_caller]
            pub unsafe fn read_unchecked(self, index: impl Count) -> T
            where
                T: Pod,
            {
                // SAFETY: the same contract.
                unsafe { if checks::ENABLED { self.read(index) } else { memory::load_value(element::<T>(self.address, index)) } }
            }
        }

        impl<T: Element> Operand for $name<T> {
            type Pointer = $pointer;
            const SINGLE: bool = true;

            #[inline(always)]
            fn count(&self) -> u32 {
                1
            }

            #[inline(always)]
            fn get(&self, _: u32) -> $pointer {
                self.as_ptr()
            }

            #[inline(always)]
            fn has_room(&self, count: u64) -> bool {
                reaches::<T>(self.address, self.len, Some(count), "uses a range that ends there")
            }

            #[inline(always)]
            fn check(&self, bytes: u64) -> bool {
                self.has_room(bytes / size_of::<T>() as u64)
            }
        }
    )*};
}

slices! {
    Slice: *const T;
    SliceMut: *mut T;
}

impl<T: Pod> SliceMut<T> {
    /// Replaces the element at `index`.
    ///
    /// # Safety
    ///
    /// The memory is live, and no access races with this write.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn write(self, index: impl Count, value: T) {
        let _line = trace::line();
        if let Some(address) = self.address_of(index, "writes") {
            // SAFETY: the same contract, and the element is in bounds.
            unsafe { memory::store_value(address, value) }
        }
    }

    /// Like [`write`](Self::write), with the test of [`read_unchecked`](Self::read_unchecked).
    ///
    /// # Safety
    ///
    /// As there, and the index is in bounds.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn write_unchecked(self, index: impl Count, value: T) {
        // SAFETY: the same contract.
        unsafe {
            if checks::ENABLED {
                self.write(index, value)
            } else {
                memory::store_value(element::<T>(self.address, index), value)
            }
        }
    }

    /// The element at `index`, for atomic accesses. If there is none, the thread ends as after a panic.
    ///
    /// # Safety
    ///
    /// The memory is live, and no plain access races with those of the result.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn atomic(self, index: impl Count) -> Atomic<T>
    where
        T: Numbers,
    {
        let _line = trace::line();
        let Some(address) = self.address_of(index, "uses it atomically") else { thread::exit_after_panic() };
        // SAFETY: the same contract, and the element is in bounds.
        unsafe { Atomic::new(address as *mut T) }
    }
}

impl<T> From<SliceMut<T>> for Slice<T> {
    #[inline(always)]
    fn from(slice: SliceMut<T>) -> Self {
        Self::from_raw(slice.address, slice.len)
    }
}

impl<T> SymPtr<T> {
    /// The elements from here to the window's end, on this rank.
    #[inline(always)]
    pub fn local_slice(self) -> SliceMut<T> {
        self.peer_slice(Team::new(1, 0, 1), 0)
    }

    /// The same on one `member` of `team`, which may be a `&DevComm` for its LSA team. One that the team lacks has none.
    #[inline(always)]
    pub fn peer_slice(self, team: impl Into<Team>, member: u32) -> SliceMut<T> {
        let (team, window) = (team.into(), self.window);
        let rank = team.locate(member, window.lsa_rank);
        let bytes = if member < team.size() && rank < window.lsa_size { window.bytes } else { 0 };
        let start = self.offset.min(bytes);
        SliceMut::from_raw(window.base_of(rank).wrapping_add(start), (bytes - start) / size_of::<T>().max(1) as u64)
    }
}
