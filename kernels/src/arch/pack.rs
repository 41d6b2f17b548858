//! The 16 bytes that one access moves.

use bytemuck::{Pod, Zeroable};

pub const PACK_BYTES: u64 = 16;

/// Sixteen bytes in four registers, lowest address first.
#[repr(transparent)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Pack(pub [u32; 4]);

impl Pack {
    /// Repeats a `bytes`-wide value, so that an operator sees real data in every lane.
    #[inline(always)]
    pub fn splat(bits: u64, bytes: u64) -> Self {
        let (low, high) = (bits as u32, (bits >> 32) as u32);
        match bytes {
            1 => Self([(low & 0xff) * 0x0101_0101; 4]),
            2 => Self([(low & 0xffff) * 0x0001_0001; 4]),
            4 => Self([low; 4]),
            _ => Self([low, high, low, high]),
        }
    }

    /// The value of the first `bytes` bytes, from 1 to 8.
    #[inline(always)]
    pub fn first(self, bytes: u64) -> u64 {
        (u64::from(self.0[0]) | u64::from(self.0[1]) << 32) & u64::MAX >> (64 - 8 * bytes)
    }

    /// The 16 bytes that start `skip` bytes into `self` and run on into `next`. `skip` is below 16.
    #[inline(always)]
    pub fn shifted(self, next: Self, skip: u32) -> Self {
        let ([a, b, c, d], [e, f, g, h]) = (self.0, next.0);
        // Selects rather than an index, which would send the words to local memory.
        let [a, b, c, d, e, f] = if skip & 8 == 0 { [a, b, c, d, e, f] } else { [c, d, e, f, g, h] };
        let [a, b, c, d, e] = if skip & 4 == 0 { [a, b, c, d, e] } else { [b, c, d, e, f] };
        let bits = 8 * (skip & 3);
        let join = |low: u32, high: u32| ((u64::from(high) << 32 | u64::from(low)) >> bits) as u32;
        Self([join(a, b), join(b, c), join(c, d), join(d, e)])
    }

    #[inline(always)]
    pub fn map<L>(self, widen: impl Fn(u32) -> L) -> [L; 4] {
        let [a, b, c, d] = self.0;
        [widen(a), widen(b), widen(c), widen(d)]
    }

    #[inline(always)]
    pub fn collect<L>([a, b, c, d]: [L; 4], narrow: impl Fn(L) -> u32) -> Self {
        Self([narrow(a), narrow(b), narrow(c), narrow(d)])
    }
}

/// A value of up to 8 bytes, in the low bytes of a word.
#[inline(always)]
pub fn into_word<V: Pod>(value: V) -> u64 {
    const { assert!(size_of::<V>() <= 8, "the value has more than 8 bytes; pass its parts one by one") };
    let mut word = 0;
    bytemuck::bytes_of_mut(&mut word)[..size_of::<V>()].copy_from_slice(bytemuck::bytes_of(&value));
    word
}

#[inline(always)]
pub fn from_word<V: Pod>(word: u64) -> V {
    bytemuck::pod_read_unaligned(&word.to_le_bytes()[..size_of::<V>()])
}
