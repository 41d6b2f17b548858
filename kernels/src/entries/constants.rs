//! Operators that combine their first source with a constant, and ignore the others.

use core::num::NonZeroU32;

use crate::average::MayOverflow;
use crate::op::Fold;
use crate::pack::Pack;
use crate::{Element, Product, SumOver, bf16};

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

/// The last step of an average across nodes. Floats have been divided by the power of two `so_far`, which
/// is exact and keeps their sums finite.
#[derive(Clone, Copy)]
pub struct Over {
    pub whole: SumOver,
    pub so_far: u32,
}

macro_rules! quotients {
    ($($($type:ty),+: |$over:ident, $first:ident| $quotient:expr;)*) => {$($(
        impl Fold<$type> for Over {
            type Accumulator = Pack;

            #[inline(always)]
            fn start(&self, $first: Pack) -> Pack {
                type T = $type;
                let $over = self;
                $quotient
            }

            #[inline(always)]
            fn fold(&self, so_far: Pack, _: Pack) -> Pack {
                so_far
            }

            #[inline(always)]
            fn finish(&self, result: Pack) -> Pack {
                result
            }
        }
    )+)*};
}

quotients! {
    i8, u8, i32, u32, i64, u64: |over, first| Fold::<T>::finish(&over.whole, Fold::<T>::start(&over.whole, first));
    f32, f64, bf16: |over, first| T::finish_average(first, over.whole.0, over.so_far);
}
