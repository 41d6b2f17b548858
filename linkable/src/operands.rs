//! Operands that are known only at run time.

use symfuse_kernels::{Destination, Element, MulticastPtr, Source, Team, Window, from_fn, strided_bytes};

/// Evenly spaced pointers: one alone, local buffers, or a place on each member of a team.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Spaced<T> {
    base: *mut T,
    step_bytes: u64,
    count: u32,
    /// Where a round of stores begins.
    own: u32,
}

impl<T: Element> Spaced<T> {
    #[inline(always)]
    pub fn one(pointer: *mut T) -> Self {
        Self::local(1, pointer, 0)
    }

    #[inline(always)]
    pub fn local(count: i32, base: *mut T, stride: u64) -> Self {
        Self { base, step_bytes: stride.wrapping_mul(size_of::<T>() as u64), count: count as u32, own: 0 }
    }

    #[inline(always)]
    pub unsafe fn peers(nccl_window: u64, offset: u64, team: Team) -> Self {
        // SAFETY: the window is registered on this rank.
        let place = unsafe { Window::from_nccl(nccl_window) }.at_byte::<T>(offset);
        let (base, next) = (place.peer(team, 0), place.peer(team, 1));
        Self { base, step_bytes: (next as u64).wrapping_sub(base as u64), count: team.size(), own: team.rank() }
    }

    /// With no pointer there is nothing right to do, and the loop would use the first all the same.
    #[inline(always)]
    fn require_some(self) {
        assert!(self.own < self.count && self.count <= i32::MAX as u32);
    }

    #[inline(always)]
    pub fn sources(self) -> impl Source<T> {
        self.require_some();
        strided_bytes(self.base, self.step_bytes, self.count)
    }

    #[inline(always)]
    pub fn destinations(self) -> impl Destination<T> {
        self.require_some();
        from_fn(self.count, move |turn| {
            let ahead = self.own + turn;
            let member = ahead.min(ahead.wrapping_sub(self.count));
            (self.base as u64).wrapping_add(u64::from(member).wrapping_mul(self.step_bytes)) as *mut T
        })
    }
}

/// A multicast address.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Switch<T>(pub *mut T);

impl<T> Switch<T> {
    #[cfg_attr(symfuse_lacks = "multimem", expect(dead_code))]
    #[inline(always)]
    pub fn pointer(self) -> MulticastPtr<T> {
        MulticastPtr::from_raw(self.0 as u64)
    }
}
