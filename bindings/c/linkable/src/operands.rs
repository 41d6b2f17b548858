//! Operands that are known only at run time.

use symfuse_kernels::{
    Destination, Element, MulticastPtr, Peers, Source, SymPtr, Team, Window, from_fn, strided_bytes,
};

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
        // SAFETY: the same contract.
        let Members(place, _) = unsafe { Members::<T>::of(nccl_window, offset, team) };
        let (base, next) = (place.peer(team, 0), place.peer(team, 1));
        Self { base, step_bytes: (next as u64).wrapping_sub(base as u64), count: team.size(), own: team.rank() }
    }

    #[inline(always)]
    pub fn sources(self) -> impl Source<T> {
        require_some(self.own, self.count);
        strided_bytes(self.base, self.step_bytes, self.count)
    }

    #[inline(always)]
    pub fn destinations(self) -> impl Destination<T> {
        require_some(self.own, self.count);
        from_fn(self.count, move |turn| {
            let ahead = self.own + turn;
            let member = ahead.min(ahead.wrapping_sub(self.count));
            (self.base as u64).wrapping_add(u64::from(member).wrapping_mul(self.step_bytes)) as *mut T
        })
    }
}

/// A place on each member of a team. Unlike [`Spaced`] it is known to be aligned alike and in global memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Members<T>(SymPtr<T>, Team);

impl<T: Element> Members<T> {
    #[inline(always)]
    pub unsafe fn of(nccl_window: u64, offset: u64, team: Team) -> Self {
        // SAFETY: the window is registered on this rank.
        Self(unsafe { Window::from_nccl(nccl_window) }.at_byte(offset), team)
    }

    #[inline(always)]
    pub fn peers(self) -> Peers<T> {
        require_some(self.1.rank(), self.1.size());
        self.0.over(self.1)
    }
}

/// With no pointer there is nothing right to do, and the loop would use the first all the same.
#[inline(always)]
fn require_some(own: u32, count: u32) {
    if own >= count || count > i32::MAX as u32 {
        // A panic is a call, for which every loop would save registers.
        // SAFETY: ends the kernel.
        #[cfg(target_arch = "nvptx64")]
        unsafe {
            core::arch::asm!("trap;", options(noreturn, nostack))
        }
        #[cfg(not(target_arch = "nvptx64"))]
        panic!("a side of {count} pointers, of which this rank's is number {own}");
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
