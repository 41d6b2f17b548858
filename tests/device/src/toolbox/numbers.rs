use symfuse_kernels::math::{self, fast};
use symfuse_kernels::*;

use super::own_index;

macro_rules! functions {
    ($($number:literal => $function:expr,)*) => {
        /// What [`evaluate`] does for each number.
        pub const FUNCTIONS: &[&str] = &[$(stringify!($function)),*];

        kernel! {
            pub unsafe fn evaluate(_comm: DevComm, values: Slice<f32>, results: SliceMut<f32>, function: u32) {
                for index in (u64::from(own_index())..values.len()).step_by(Block::this().size() as usize) {
                    let value = values.read(index);
                    results.write(index, match function { $($number => $function(value),)* _ => value });
                }
            }
        }
    };
}

fn power(value: f32) -> f32 {
    math::powf(value, 1.7)
}

functions! {
    0 => math::exp, 1 => math::exp2, 2 => math::exp_m1, 3 => math::ln, 4 => math::ln_1p, 5 => math::log2, 6 => power,
    7 => math::tanh, 8 => math::erf, 9 => math::sin, 10 => math::cos, 11 => math::rsqrt, 12 => math::round,
    13 => math::round_ties_even, 14 => math::floor, 15 => math::ceil, 16 => math::trunc,
    17 => fast::exp2, 18 => fast::log2, 19 => fast::tanh, 20 => fast::rsqrt, 21 => fast::recip, 22 => fast::sin,
    23 => fast::cos, 24 => fast::exp, 25 => fast::ln,
}

kernel! {
    /// Each thread scales one element.
    #[instances(f16, bf16, F8E4M3)]
    pub unsafe fn scale<T: Element<Wide = f32>>(_comm: DevComm, data: SliceMut<T>, factor: f32) {
        data.write(own_index(), T::from_wide(data.read(own_index()).to_wide() * factor));
    }

    /// The same for one element with no check, whose statements are counted.
    #[instances(f16, bf16)]
    pub unsafe fn scale_one<T: Element<Wide = f32>>(_comm: DevComm, address: u64, factor: f32) {
        *(address as *mut T) = T::from_wide((*(address as *mut T)).to_wide() * factor);
    }
}
