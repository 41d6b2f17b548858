//! A pack's elements in their [wide type](Element::Wide), one by one.

use core::marker::PhantomData;

use bytemuck::must_cast;

use crate::arch::pack::Pack;
use crate::arch::unrolled;
use crate::types::element::{Element, Registers};
use crate::types::op::Fold;

/// Up to `PACKS` packs of `T`. Every index is a constant once inlined, so the unused ones cost nothing.
#[derive(Clone, Copy)]
pub struct Values<T, const PACKS: usize>(pub [Pack; PACKS], PhantomData<T>);

impl<T: Element, const PACKS: usize> Default for Values<T, PACKS> {
    #[inline(always)]
    fn default() -> Self {
        Self::new([Pack::default(); PACKS])
    }
}

impl<T: Element, const PACKS: usize> Values<T, PACKS> {
    #[inline(always)]
    pub fn new(packs: [Pack; PACKS]) -> Self {
        Self(packs, PhantomData)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> T {
        must_cast::<_, T::Lanes>(self.0[index / T::PER_PACK])[index % T::PER_PACK]
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, value: T) {
        let mut lanes: T::Lanes = must_cast(self.0[index / T::PER_PACK]);
        lanes[index % T::PER_PACK] = value;
        self.0[index / T::PER_PACK] = must_cast(lanes);
    }
}

/// One pack of `T`, widened.
pub type Widened<T> = Values<<T as Element>::Wide, 4>;

/// Rounds `value(0)` to `value(COUNT - 1)` to `T`. The lanes after them are zero.
#[inline(always)]
pub fn narrowed<T: Element, N: Length, const PACKS: usize>(
    mut value: impl FnMut(usize) -> T::Wide,
) -> Values<T, PACKS> {
    let (mut packs, mut wide) = (Values::default(), Widened::<T>::default());
    unrolled!(index < N::COUNT => {
        wide.set(index % T::PER_PACK, value(index));
        if (index + 1).is_multiple_of(T::PER_PACK) || index + 1 == N::COUNT {
            packs.0[index / T::PER_PACK] = T::narrow(wide.0);
        }
    });
    packs
}

/// A number of elements, up to 16, that a type stands for. Stable Rust cannot compute a const argument.
pub trait Length {
    const COUNT: usize;
}

impl<T: Element> Length for T {
    const COUNT: usize = T::PER_PACK;
}

/// An operator's accumulators `A` for `N` wide values.
#[derive(Clone, Copy)]
pub struct Folding<W, A, N>([A; 4], PhantomData<(W, N)>);

impl<W: Element, A: Copy, N: Length> Folding<W, A, N> {
    const PACKS: usize = N::COUNT.div_ceil(<W as Registers>::PER_PACK);

    #[inline(always)]
    pub fn start(op: &impl Fold<W, Accumulator = A>, first: Values<W, 4>) -> Self {
        let mut results = [op.start(first.0[0]); 4];
        unrolled!(pack < Self::PACKS => { results[pack] = op.start(first.0[pack]) });
        Self(results, PhantomData)
    }

    #[inline(always)]
    pub fn fold(mut self, op: &impl Fold<W, Accumulator = A>, next: Values<W, 4>) -> Self {
        unrolled!(pack < Self::PACKS => { self.0[pack] = op.fold(self.0[pack], next.0[pack]) });
        self
    }

    #[inline(always)]
    pub fn finish(self, op: &impl Fold<W, Accumulator = A>) -> Values<W, 4> {
        let mut results = Values::default();
        unrolled!(pack < Self::PACKS => { results.0[pack] = op.finish(self.0[pack]) });
        results
    }
}
