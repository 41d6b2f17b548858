//! Atomic accesses and fences, which the simulator makes and follows.

use symfuse_simulator as simulator;

use super::math::{add_f32, flushed};
use super::simulated as thread;
use crate::arch::order::{Scope, Strong};

pub fn simulated(Strong { address, halves: [acquires, releases], scope }: Strong, bytes: usize) -> thread::Strong {
    let scope = match scope {
        Scope::Block => simulator::Scope::Block,
        Scope::Gpu => simulator::Scope::Gpu,
        Scope::System => simulator::Scope::System,
    };
    thread::Strong { address, bytes: bytes as u64, order: simulator::Order { acquires, releases }, scope }
}

macro_rules! load {
    ($at:ident, $bits:ty, $_register:ident, $_size:literal) => {
        $crate::arch::cpu::atomic::load_as::<$bits>($at)
    };
}

macro_rules! store {
    ($at:ident, $_register:ident, $size:literal, $bits:expr) => {
        $crate::arch::cpu::atomic::simulated($at, $size / 8).store($crate::arch::pack::into_word($bits))
    };
}

macro_rules! update {
    ($at:ident, $bits:ty, $_register:ident, $_text:expr, $_values:tt, $change:expr) => {{
        use $crate::arch::pack::{from_word, into_word};
        let change = |old, is_shared| $change(from_word(old), is_shared).map(into_word);
        from_word::<$bits>($crate::arch::cpu::atomic::simulated($at, size_of::<$bits>()).update(&change))
    }};
}

pub(crate) use {load, store, update};

/// It is `unsafe` because the GPU's is.
pub unsafe fn load_as<B: bytemuck::Pod>(at: Strong) -> B {
    crate::arch::pack::from_word(simulated(at, size_of::<B>()).load(simulator::Access::Poll))
}

pub fn fence(halves: [bool; 2], scope: Scope, is_sequential: bool) {
    let thread::Strong { order, scope, .. } = simulated(Strong { address: 0, halves, scope }, 0);
    thread::fence(order, scope, is_sequential);
}

/// In global memory the GPU takes subnormal operands and results for zeros.
pub fn add_f32_in(is_shared: bool, a: f32, b: f32) -> f32 {
    if is_shared { add_f32(a, b) } else { flushed(add_f32(flushed(a), flushed(b))) }
}
