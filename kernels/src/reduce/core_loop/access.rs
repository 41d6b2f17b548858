//! The ways in which the hot loop reaches a pack, by how the pointers are aligned.

use core::marker::PhantomData;

use bytemuck::must_cast;

use crate::arch::pack::{PACK_BYTES, Pack};
use crate::arch::unroll::inlined;
use crate::arch::{thread, trace, unrolled};
use crate::coop::Coop;
use crate::memory::pointer::{Load, Pointer, Store};
use crate::types::element::Element;

/// How packs are reached. The contract of each access: the pack is in the call's body.
pub trait Access {
    const ALIGNED: bool = false;
    /// How many packs of registers one pack takes while it is loaded.
    const LOADS: usize;
    /// How far apart neighbouring lanes' packs start.
    const LANE_BYTES: u64 = PACK_BYTES;
    /// How many elements apart those of a pack are.
    const ELEMENT_STEP: u64 = 1;
    type Loaded: Copy + Default;

    unsafe fn load(source: impl Load, offset: u64) -> Self::Loaded;
    fn unpack(loaded: Self::Loaded, source: impl Load, offset: u64) -> Pack;
    /// Stores the first `bytes`, which are fewer than all only where the output's type is the smaller.
    unsafe fn store<P: Store>(destination: P, offset: u64, pack: Pack, bytes: u64);
}

/// All pointers agree modulo 16.
pub struct Aligned;

impl Access for Aligned {
    const ALIGNED: bool = true;
    const LOADS: usize = 1;
    type Loaded = Pack;

    #[inline(always)]
    unsafe fn load(source: impl Load, offset: u64) -> Pack {
        // SAFETY: every pointer is aligned in the body.
        unsafe { source.load_pack(offset) }
    }

    #[inline(always)]
    fn unpack(loaded: Pack, _: impl Load, _: u64) -> Pack {
        loaded
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn store<P: Store>(destination: P, offset: u64, pack: Pack, bytes: u64) {
        // SAFETY: every pointer is aligned in the body.
        unsafe {
            if bytes == PACK_BYTES {
                destination.store_pack(offset, pack)
            } else {
                destination.store_grain(offset, bytes, pack.first(bytes))
            }
        }
    }
}

/// For elements of 4 or 8 bytes at any alignment. A pack is every `LANES`th element of a row, so
/// the lanes still access neighbouring elements together. The body is whole rows.
pub struct Interleaved<T, C>(PhantomData<(T, C)>);

impl<T: Element, C: Coop> Interleaved<T, C> {
    pub const APPLIES: bool = T::BYTES >= 4;
    const STRIDE: u64 = C::LANES as u64 * T::BYTES;
}

impl<T: Element, C: Coop> Access for Interleaved<T, C> {
    const LOADS: usize = 1;
    const LANE_BYTES: u64 = T::BYTES;
    const ELEMENT_STEP: u64 = C::LANES as u64;
    type Loaded = Pack;

    #[inline(always)]
    unsafe fn load(source: impl Load, offset: u64) -> Pack {
        // SAFETY: the pack's row is in the body.
        let element = |index: u64| unsafe { source.load_element(offset + index * Self::STRIDE) };
        if T::BYTES == 8 {
            must_cast([element(0), element(1)])
        } else {
            Pack([element(0) as u32, element(1) as u32, element(2) as u32, element(3) as u32])
        }
    }

    #[inline(always)]
    fn unpack(loaded: Pack, _: impl Load, _: u64) -> Pack {
        loaded
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn store<P: Store>(destination: P, offset: u64, pack: Pack, _whole: u64) {
        unrolled!(index < if T::BYTES == 8 { 2 } else { 4 } => {
            let bits = if T::BYTES == 8 { must_cast::<_, [u64; 2]>(pack)[index] } else { pack.0[index].into() };
            // SAFETY: the pack's row is in the body.
            unsafe { destination.store_grain(offset + index as u64 * Self::STRIDE, T::BYTES, bits) };
        });
    }
}

/// For narrower elements, and for an output of another size. Only the first destination is known to
/// be aligned. A source's pack is cut from the two aligned ones around it; the second is the next
/// thread's first, so the cache has it, unless the switch made it.
pub struct Skewed;

#[inline(always)]
fn skew(pointer: impl Pointer, offset: u64) -> u32 {
    (pointer.address() as u32).wrapping_add(offset as u32) % PACK_BYTES as u32
}

impl Access for Skewed {
    const LOADS: usize = 2;
    type Loaded = [Pack; 2];

    #[inline(always)]
    unsafe fn load(source: impl Load, offset: u64) -> [Pack; 2] {
        let skew = skew(source, offset);
        let below = offset.wrapping_sub(skew.into());
        // In place, the neighbouring threads may be storing to the bytes that are dropped.
        let mut load = inlined(
            #[inline(always)]
            |(at, kept)| {
                // SAFETY: the body's margins keep both packs in the caller's range.
                trace::keeping(
                    kept,
                    #[inline(always)]
                    || unsafe { source.load_pack(at) },
                )
            },
        );
        [
            load((below, skew.into()..PACK_BYTES)),
            if skew == 0 { Pack::default() } else { load((below.wrapping_add(PACK_BYTES), 0..skew.into())) },
        ]
    }

    #[inline(always)]
    fn unpack([low, high]: [Pack; 2], source: impl Load, offset: u64) -> Pack {
        low.shifted(high, skew(source, offset))
    }

    #[cfg_attr(target_arch = "nvptx64", inline(always))]
    unsafe fn store<P: Store>(destination: P, offset: u64, mut pack: Pack, bytes: u64) {
        if skew(destination, offset).is_multiple_of(bytes as u32) {
            // SAFETY: the pack is in range and aligned.
            return unsafe { Aligned::store(destination, offset, pack, bytes) };
        }
        let (grain, mut at) = (P::GRAIN, 0);
        while at < bytes as u32 {
            thread::keep_rolled();
            // SAFETY: the pack is in range.
            unsafe { destination.store_grain(offset + u64::from(at), grain, pack.first(grain)) };
            pack = pack.shifted(pack, grain as u32);
            at += grain as u32;
        }
    }
}
