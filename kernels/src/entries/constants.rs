//! Operators that combine their first source with a constant, and ignore the others.

use core::num::NonZeroU32;

use crate::op::Fold;
use crate::pack::Pack;
use crate::{Element, Product, SumOver};

#[inline(always)]
pub fn sum_over(divisor: u32) -> SumOver {
    SumOver(NonZeroU32::new(divisor).unwrap_or(NonZeroU32::MIN))
}

#[derive(Clone, Copy)]
pub struct Times(pub Pack);

impl<T: Element> Fold<T> for Times {
    type Accumulator = T::Sums;

    #[inline(always)]
    fn start(&self, first: Pack) -> T::Sums {
        Fold::<T>::fold(&Product, Fold::<T>::start(&Product, first), self.0)
    }

    #[inline(always)]
    fn fold(&self, so_far: T::Sums, _: Pack) -> T::Sums {
        so_far
    }

    #[inline(always)]
    fn finish(&self, result: T::Sums) -> Pack {
        Fold::<T>::finish(&Product, result)
    }
}

#[derive(Clone, Copy)]
pub struct Over(pub SumOver);

impl<T> Fold<T> for Over
where
    SumOver: Fold<T>,
{
    type Accumulator = <SumOver as Fold<T>>::Accumulator;

    #[inline(always)]
    fn start(&self, first: Pack) -> Self::Accumulator {
        self.0.start(first)
    }

    #[inline(always)]
    fn fold(&self, so_far: Self::Accumulator, _: Pack) -> Self::Accumulator {
        so_far
    }

    #[inline(always)]
    fn finish(&self, result: Self::Accumulator) -> Pack {
        self.0.finish(result)
    }
}
