//! The GPU's instructions, as inline PTX.
//!
//! `core::sync::atomic` is never used here: the NVPTX back end drops orders and scopes from it.

pub mod atomic;
#[cfg(not(symfuse_lacks = "bulk_copy"))]
pub mod bulk;
pub mod math;
pub mod memory;
pub mod thread;

/// Defines functions that are one `asm!` each, with the given options. Its text refers to the parameters
/// and the result by their names, and either may be an array of names.
macro_rules! instructions {
    (options $options:tt; $(
        $(#[$attribute:meta])*
        $($word:ident)+($($parameter:tt: $type:tt),*) $(-> $result:tt: $result_type:tt)? = $text:expr;
    )*) => {$(
        $(#[$attribute])*
        #[inline(always)]
        $($word)+($($parameter: $type),*) $(-> $result_type)? {
            $(let $result: $result_type;)?
            // SAFETY: each table says why.
            unsafe { instructions!(@asm $text, $options [] $(out $result: $result_type,)? $(in $parameter: $type,)*) };
            $($result)?
        }
    )*};
    // These give each operand in turn the registers of its type.
    (@asm $text:expr, $options:tt $done:tt $way:tt [$($name:ident),*]: [$type:tt; $_:literal], $($rest:tt)*) => {
        instructions!(@asm $text, $options $done $($way $name: $type,)* $($rest)*)
    };
    (@asm $text:expr, $options:tt [$($done:tt)*] $way:tt $name:ident: u16, $($rest:tt)*) => {
        instructions!(@asm $text, $options [$($done)* $name = $way(reg16) $name,] $($rest)*)
    };
    (@asm $text:expr, $options:tt [$($done:tt)*] $way:tt $name:ident: u64, $($rest:tt)*) => {
        instructions!(@asm $text, $options [$($done)* $name = $way(reg64) $name,] $($rest)*)
    };
    (@asm $text:expr, $options:tt [$($done:tt)*] $way:tt $name:ident: $_:ident, $($rest:tt)*) => {
        instructions!(@asm $text, $options [$($done)* $name = $way(reg32) $name,] $($rest)*)
    };
    (@asm $text:expr, $options:tt [$($done:tt)*]) => {
        core::arch::asm!($text, $($done)* options $options)
    };
}

pub(super) use instructions;
