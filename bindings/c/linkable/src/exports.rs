//! The symbols: `symfuse_FUNCTION_TYPE_SCOPE`.

use symfuse_kernels::{F8E4M3, F8E5M2, Team, bf16, f16};

use crate::{Scope, functions};

macro_rules! export {
    ($name:ident, $label:literal, $parameters:tt) => {
        export!($name, $label, $parameters, "thread" Thread);
        export!($name, $label, $parameters, "warp" Warp);
        export!($name, $label, $parameters, "block" Block);
        export!($name, $label, $parameters, "lean_warp" LeanWarp);
        export!($name, $label, $parameters, "lean_block" LeanBlock);
    };
    ($name:ident, $label:literal, ($($parameter:ident: $type:ty),*), $suffix:literal $scope:ident) => {
        const _: () = {
            #[unsafe(export_name = concat!("symfuse_", stringify!($name), "_", $label, "_", $suffix))]
            unsafe extern "C" fn function($($parameter: $type,)* count: u64) {
                // SAFETY: the caller keeps the crate's contract.
                unsafe { functions::$name::<T>(Scope::$scope, $($parameter,)* count) }
            }
        };
    };
}

/// Signed sums have the bits of unsigned ones, and use their loops.
macro_rules! types {
    ($($label:literal = $same_bits:ty $(, added unless $lack:literal)?;)*) => {$(
        functions::ordinary!($label, $same_bits);
        #[cfg(not(symfuse_lacks = "multimem"))]
        functions::to_the_switch!($label, $same_bits);
        $(#[cfg(not(symfuse_lacks = $lack))]
        functions::from_the_switch!($label, $same_bits);)?
    )*};
}

types! {
    "f32" = f32, added unless "multimem";
    "f64" = f64, added unless "multimem";
    "f16" = f16, added unless "multimem";
    "bf16" = bf16, added unless "multimem";
    "e4m3" = F8E4M3, added unless "fp8_multimem";
    "e5m2" = F8E5M2, added unless "fp8_multimem";
    "i8" = u8;
    "u8" = u8;
    "i16" = u16;
    "u16" = u16;
    "i32" = u32, added unless "multimem";
    "u32" = u32, added unless "multimem";
    "i64" = u64, added unless "multimem";
    "u64" = u64, added unless "multimem";
}
