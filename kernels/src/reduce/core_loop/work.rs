//! What the loop does between its loads and its stores.

use crate::arch::pack::Pack;
use crate::arch::thread;
use crate::types::element::{Element, Registers};
use crate::types::op::Fold;

/// Which elements of the call a pack holds: `count` of them, `step` apart.
#[derive(Clone, Copy)]
pub struct At {
    pub first: u64,
    pub step: u64,
    pub count: usize,
}

pub trait Work<T: Element> {
    type Output: Element;
    type Accumulator: Copy;
    /// The elements of one pack of `T`, as `Output`s.
    type Result: Copy + Default;

    /// Whether it runs the caller's hooks, which must see each element once and nothing else.
    const HOOKED: bool = true;
    /// See [`Fold::TOTAL`].
    const TOTAL: bool = false;
    const RESIZES: bool = T::BYTES != Self::Output::BYTES;

    fn start(&self, first: Pack, at: At) -> Self::Accumulator;
    fn fold(&self, so_far: Self::Accumulator, next: Pack, source: u32, at: At) -> Self::Accumulator;
    fn finish(&self, so_far: Self::Accumulator, at: At) -> Self::Result;

    /// The result where there is one source.
    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    #[cfg_attr(not(target_arch = "nvptx64"), inline(never))]
    fn alone(&self, only: Pack, at: At) -> Self::Result {
        self.finish(self.start(only, at), at)
    }

    /// Has a result computed here, which frees the wide registers.
    fn pinned(result: Self::Result) -> Self::Result;
    /// A result is one pack, unless the output is the larger type.
    fn pack(result: &Self::Result, index: usize) -> Pack;

    /// The output's bytes for so many of the input's.
    #[inline(always)]
    fn resized(bytes: u64) -> u64 {
        if Self::RESIZES { bytes / T::BYTES * Self::Output::BYTES } else { bytes }
    }
}

/// An operator with no hooks.
pub struct Plain<O>(pub O);

impl<T: Element, O: Fold<T>> Work<T> for Plain<O> {
    type Output = T;
    type Accumulator = O::Accumulator;
    type Result = Pack;

    const HOOKED: bool = false;
    const TOTAL: bool = O::TOTAL;

    #[inline(always)]
    fn alone(&self, only: Pack, _: At) -> Pack {
        only
    }

    #[inline(always)]
    fn start(&self, first: Pack, _: At) -> O::Accumulator {
        self.0.start(first)
    }

    #[inline(always)]
    fn fold(&self, so_far: O::Accumulator, next: Pack, _: u32, _: At) -> O::Accumulator {
        self.0.fold(so_far, next)
    }

    #[inline(always)]
    fn finish(&self, so_far: O::Accumulator, _: At) -> Pack {
        self.0.finish(so_far)
    }

    #[inline(always)]
    fn pinned(result: Pack) -> Pack {
        Pack(result.map(thread::pinned_32))
    }

    #[inline(always)]
    fn pack(result: &Pack, _: usize) -> Pack {
        *result
    }
}
