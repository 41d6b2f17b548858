//! The ways to spell the sources or destinations of a call.

use crate::arch::thread;
use crate::memory::pointer::{Ordinary, Pointer, Writable};

/// A list of pointers. It also seals the public operand traits.
pub trait Operand {
    type Pointer: Pointer;
    /// Whether the count is always one, so that the code for more need not be compiled.
    const SINGLE: bool = false;

    fn count(&self) -> u32;
    fn get(&self, index: u32) -> Self::Pointer;

    /// Where a round of stores begins. Ranks differ in it, so that they load different links.
    #[inline(always)]
    fn first_to_store(&self) -> u32 {
        0
    }

    /// The low address bits in which any two pointers may differ.
    #[inline(always)]
    fn differing_bits(&self) -> u32 {
        let first = self.get(0).address() as u32;
        (1..self.count()).fold(0, |bits, index| {
            thread::keep_rolled();
            bits | (self.get(index).address() as u32 ^ first)
        })
    }

    /// The check that a GPU makes even without the `checks` feature: whether it has `count` elements.
    #[inline(always)]
    fn has_room(&self, _count: u64) -> bool {
        true
    }

    /// Checks what the operand knows of its windows.
    #[inline(always)]
    fn check(&self, bytes: u64) -> bool {
        (0..self.count()).all(|index| self.get(index).check(bytes))
    }
}

/// Ordinary memory to read `T`s from: a `*const T` or `*mut T`, a [`Slice`](crate::Slice), [`SymPtr::over`](crate::SymPtr::over),
/// [`strided`], or [`from_fn`] with a closure that returns such pointers.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an ordinary source of `{T}`",
    label = "expected a raw pointer, `sym_ptr.over(team)`, `strided(..)` or `from_fn(..)`",
    note = "a multicast pointer can be read only by the `multimem_reduce_sum*` functions: the switch adds, and runs no other operator"
)]
pub trait Source<T>: Operand<Pointer: Ordinary<Element = T>> {}

#[diagnostic::do_not_recommend]
impl<T, O: Operand<Pointer: Ordinary<Element = T>>> Source<T> for O {}

/// Ordinary memory to write `T`s to: a `*mut T`, a [`SliceMut`](crate::SliceMut), [`SymPtr::over`](crate::SymPtr::over),
/// [`strided`], or [`from_fn`] with a closure that returns `*mut T`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an ordinary destination of `{T}`",
    label = "expected a `*mut` pointer, `sym_ptr.over(team)`, `strided(..)` or `from_fn(..)`",
    note = "a multicast pointer can be written only by the functions whose names end in `multimem_copy`"
)]
pub trait Destination<T>: Operand<Pointer: Writable<Element = T>> {}

#[diagnostic::do_not_recommend]
impl<T, O: Operand<Pointer: Writable<Element = T>>> Destination<T> for O {}

impl<P: Pointer> Operand for P {
    type Pointer = P;
    const SINGLE: bool = true;

    #[inline(always)]
    fn count(&self) -> u32 {
        1
    }

    #[inline(always)]
    fn get(&self, _: u32) -> P {
        *self
    }
}

/// The pointers that a closure gives, from [`from_fn`].
#[derive(Clone, Copy, Debug)]
pub struct FromFn<F> {
    count: u32,
    pointer: F,
}

/// The `count` pointers `pointer(0)`, `pointer(1)` and so on. They may mix local and remote memory,
/// or all be [`MulticastPtr`](crate::MulticastPtr)s.
///
/// The closure is called often, so it should only compute. Destinations are stored to in its order:
/// have it start at the calling rank, so that the ranks do not all use one link at a time.
#[inline(always)]
pub fn from_fn<P, F: Fn(u32) -> P>(count: u32, pointer: F) -> FromFn<F> {
    FromFn { count, pointer }
}

impl<P: Pointer, F: Fn(u32) -> P> Operand for FromFn<F> {
    type Pointer = P;

    #[inline(always)]
    fn count(&self) -> u32 {
        self.count
    }

    #[inline(always)]
    fn get(&self, index: u32) -> P {
        (self.pointer)(index)
    }
}

/// Evenly spaced buffers, from [`strided`] or [`strided_bytes`].
#[derive(Clone, Copy, Debug)]
pub struct Strided<P> {
    base: P,
    stride_bytes: u64,
    count: u32,
}

/// `count` buffers that start `stride` elements apart, from a `*const T` or a `*mut T`. This is what
/// NCCL's code does with `displ`.
#[inline(always)]
pub fn strided<P: Ordinary>(base: P, stride: u64, count: u32) -> Strided<P> {
    strided_bytes(base, stride * size_of::<P::Element>() as u64, count)
}

/// `count` buffers that start `stride_bytes` apart. This is what NCCL's manual says of `displ`.
#[inline(always)]
pub fn strided_bytes<P: Ordinary>(base: P, stride_bytes: u64, count: u32) -> Strided<P> {
    Strided { base, stride_bytes, count }
}

impl<P: Ordinary> Operand for Strided<P> {
    type Pointer = P;

    #[inline(always)]
    fn count(&self) -> u32 {
        self.count
    }

    #[inline(always)]
    fn get(&self, index: u32) -> P {
        P::at(self.base.address() + u64::from(index) * self.stride_bytes)
    }

    #[inline(always)]
    fn differing_bits(&self) -> u32 {
        // Multiples of the stride can differ in its lowest set bit and in all above.
        let stride = self.stride_bytes as u32;
        if self.count > 1 { stride | stride.wrapping_neg() } else { 0 }
    }
}
