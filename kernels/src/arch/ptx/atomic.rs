//! Atomic accesses and fences. Once a call is inlined its order and scope are constants, and one instruction is left.

use crate::arch::order::Scope;

/// One `asm!` for each scope, which goes between two texts.
macro_rules! scoped {
    ($scope:expr, $before:expr, $after:expr $(, $($operands:tt)*)?) => {{
        use $crate::arch::order::Scope;
        match $scope {
            Scope::Block => core::arch::asm!(concat!($before, ".cta", $after), $($($operands)*,)? options(nostack)),
            Scope::Gpu => core::arch::asm!(concat!($before, ".gpu", $after), $($($operands)*,)? options(nostack)),
            Scope::System => core::arch::asm!(concat!($before, ".sys", $after), $($($operands)*,)? options(nostack)),
        }
    }};
}

/// And for each of an instruction's orders.
macro_rules! ordered {
    ($at:ident, [$($halves:pat => $before:literal),*], $after:expr, $operands:tt) => {
        match $at.halves {
            $($halves => $crate::arch::ptx::atomic::ordered!(@one $at, $before, $after, $operands),)*
        }
    };
    (@one $at:ident, $before:literal, $after:expr, ($($operands:tt)*)) => {
        $crate::arch::ptx::atomic::scoped!($at.scope, $before, $after, $($operands)*)
    };
}

macro_rules! load {
    ($at:ident, $bits:ty, $register:ident, $size:literal) => {{
        let bits: $bits;
        $crate::arch::ptx::atomic::ordered!(
            $at,
            [[false, _] => "ld.relaxed", [true, _] => "ld.acquire"],
            concat!(".b", $size, " {}, [{}];"),
            (out($register) bits, in(reg64) $at.address)
        );
        bits
    }};
}

macro_rules! store {
    ($at:ident, $register:ident, $size:literal, $bits:expr) => {
        $crate::arch::ptx::atomic::ordered!(
            $at,
            [[_, false] => "st.relaxed", [_, true] => "st.release"],
            concat!(".b", $size, " [{}], {};"),
            (in(reg64) $at.address, in($register) $bits)
        )
    };
}

macro_rules! update {
    ($at:ident, $bits:ty, $register:ident, $text:expr, [$($value:ident),*], $_on_cpu:expr) => {{
        let old: $bits;
        $crate::arch::ptx::atomic::ordered!(
            $at,
            [
                [false, false] => "atom.relaxed",
                [true, false] => "atom.acquire",
                [false, true] => "atom.release",
                [true, true] => "atom.acq_rel"
            ],
            concat!(".", $text, " {}, [{}]", $(", {", stringify!($value), "}",)* ";"),
            (out($register) old, in(reg64) $at.address $(, $value = in($register) must_cast::<_, $bits>($value))*)
        );
        old
    }};
}

pub(crate) use {load, ordered, scoped, store, update};

/// PTX before 8.6 has no fence that only acquires or only releases.
#[inline(always)]
pub fn fence(_halves: [bool; 2], scope: Scope, is_sequential: bool) {
    // SAFETY: a fence only waits.
    unsafe { if is_sequential { scoped!(scope, "fence.sc", ";") } else { scoped!(scope, "fence.acq_rel", ";") } }
}
