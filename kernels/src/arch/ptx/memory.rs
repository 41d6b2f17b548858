//! Loads, stores and fences. Every ordered access has system scope, as peers are other GPUs.

use core::arch::asm;

use crate::pack::Pack;

/// `GLOBAL` promises global memory; otherwise the address may be of shared or local memory too.
#[inline(always)]
pub unsafe fn load_pack<const GLOBAL: bool>(address: u64) -> Pack {
    let (a, b, c, d);
    macro_rules! load {
        ($instruction:literal) => {
            asm!(
                concat!($instruction, " {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
                options(nostack, readonly),
            )
        };
    }
    // SAFETY: the caller's address is valid and aligned.
    unsafe { if GLOBAL { load!("ld.global.v4.b32") } else { load!("ld.v4.b32") } }
    Pack([a, b, c, d])
}

#[inline(always)]
pub unsafe fn store_pack<const GLOBAL: bool>(address: u64, Pack([a, b, c, d]): Pack) {
    macro_rules! store {
        ($instruction:literal) => {
            asm!(
                concat!($instruction, " [{}], {{{}, {}, {}, {}}};"),
                in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                options(nostack),
            )
        };
    }
    // SAFETY: the caller's address is valid and aligned.
    unsafe { if GLOBAL { store!("st.global.v4.b32") } else { store!("st.v4.b32") } }
}

/// Loads 1, 2, 4 or 8 bytes.
#[inline(always)]
pub unsafe fn load_bits(address: u64, bytes: u64) -> u64 {
    // SAFETY: the caller's address is valid and aligned.
    unsafe {
        match bytes {
            1 => (address as *const u8).read().into(),
            2 => (address as *const u16).read().into(),
            4 => (address as *const u32).read().into(),
            _ => (address as *const u64).read(),
        }
    }
}

/// Stores the low 1, 2, 4 or 8 bytes of `bits`.
#[inline(always)]
pub unsafe fn store_bits(address: u64, bytes: u64, bits: u64) {
    // SAFETY: the caller's address is valid and aligned.
    unsafe {
        match bytes {
            1 => (address as *mut u8).write(bits as u8),
            2 => (address as *mut u16).write(bits as u16),
            4 => (address as *mut u32).write(bits as u32),
            _ => (address as *mut u64).write(bits),
        }
    }
}

#[inline(always)]
pub unsafe fn load_flag<const ACQUIRE: bool>(address: u64) -> u32 {
    let value;
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe {
        if ACQUIRE {
            asm!("ld.acquire.sys.global.u32 {}, [{}];", out(reg32) value, in(reg64) address, options(nostack));
        } else {
            asm!("ld.relaxed.sys.global.u32 {}, [{}];", out(reg32) value, in(reg64) address, options(nostack));
        }
    }
    value
}

/// A relaxed store.
#[inline(always)]
pub unsafe fn store_flag(address: u64, value: u32) {
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe { asm!("st.relaxed.sys.global.u32 [{}], {};", in(reg64) address, in(reg32) value, options(nostack)) }
}

/// An acquiring load of an 8-byte flag.
#[inline(always)]
pub unsafe fn load_word(address: u64) -> u64 {
    let value;
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe { asm!("ld.acquire.sys.global.b64 {}, [{}];", out(reg64) value, in(reg64) address, options(nostack)) };
    value
}

/// A relaxed load of one, aside from a call's work.
#[inline(always)]
pub unsafe fn peek_word(address: u64) -> u64 {
    let value;
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe { asm!("ld.relaxed.sys.global.b64 {}, [{}];", out(reg64) value, in(reg64) address, options(nostack)) };
    value
}

/// A relaxed store of one.
#[inline(always)]
pub unsafe fn store_word(address: u64, value: u64) {
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe { asm!("st.relaxed.sys.global.b64 [{}], {};", in(reg64) address, in(reg64) value, options(nostack)) }
}

/// A relaxed addition that returns the old value.
#[inline(always)]
pub unsafe fn add_to_flag(address: u64, value: u32) -> u32 {
    let old;
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe {
        asm!(
            "atom.relaxed.sys.global.add.u32 {}, [{}], {};",
            out(reg32) old, in(reg64) address, in(reg32) value,
            options(nostack),
        );
    }
    old
}

/// Orders earlier accesses, and those of threads synchronised with, before later flag stores.
#[inline(always)]
pub fn release_fence() {
    // SAFETY: a fence has no operands.
    unsafe { asm!("fence.acq_rel.sys;", options(nostack)) }
}

/// Two relaxed 8-byte loads, each of which sees a store whole.
#[inline(always)]
pub unsafe fn load_packet(address: u64) -> [u64; 2] {
    let (low, high);
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe {
        asm!(
            "ld.relaxed.sys.global.v2.b64 {{{}, {}}}, [{}];",
            out(reg64) low, out(reg64) high, in(reg64) address,
            options(nostack),
        );
    }
    [low, high]
}

/// Two relaxed 8-byte stores.
#[inline(always)]
pub unsafe fn store_packet(address: u64, [low, high]: [u64; 2]) {
    // SAFETY: the caller's address is valid, aligned and global.
    unsafe {
        asm!(
            "st.relaxed.sys.global.v2.b64 [{}], {{{}, {}}};",
            in(reg64) address, in(reg64) low, in(reg64) high,
            options(nostack),
        );
    }
}
