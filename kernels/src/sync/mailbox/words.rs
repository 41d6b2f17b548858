//! A caller's elements, seen as the 8-byte words that packets carry.

use core::marker::PhantomData;

use crate::arch::{memory, thread, unrolled};
use crate::types::element::Element;

pub const WORD_BYTES: u32 = 8;

/// The address of a range, and the index of a word in it. Words count from the range's first
/// element, so ranks need not agree on alignment.
pub type Place = (u64, u32);

/// The way into ranges of one length.
#[derive(Clone, Copy)]
pub struct Words<T> {
    bytes: u32,
    whole: bool,
    element: PhantomData<T>,
}

impl<T: Element> Words<T> {
    const ELEMENT_BYTES: u32 = T::BYTES as u32;

    /// Whether ranges of `bytes`, whose addresses have no low bits but `address_bits`, are whole, aligned words.
    #[inline(always)]
    pub fn are_whole(bytes: u32, address_bits: u32) -> bool {
        Self::ELEMENT_BYTES == WORD_BYTES || (bytes | address_bits).is_multiple_of(WORD_BYTES)
    }

    /// For ranges of `bytes`, which are at least one element.
    #[inline(always)]
    pub fn new(bytes: u32, whole: bool) -> Self {
        Self { bytes, whole, element: PhantomData }
    }

    /// Whether any of `word` is in a range.
    #[inline(always)]
    pub fn has(self, word: u32) -> bool {
        word * WORD_BYTES < self.bytes
    }

    /// Loads the words at the first `count` places. A last, partial word repeats its last element,
    /// so that an operator sees real data in every lane.
    ///
    /// # Safety
    ///
    /// The ranges can be read, and [have](Self::has) the words.
    #[inline(always)]
    pub unsafe fn load<const N: usize>(self, count: u32, place: impl Fn(usize) -> Place) -> [u64; N] {
        let mut words = [0; N];
        self.in_pieces(
            #[inline(always)]
            |at, bytes| {
                unrolled!(slot < N => {
                    if slot == 0 || (slot as u32) < count {
                        let (start, word) = place(slot);
                        let offset = word * WORD_BYTES + at;
                        let offset = if bytes == WORD_BYTES { offset } else { offset.min(self.bytes - bytes) };
                        // SAFETY: the piece is aligned, and inside the range.
                        let piece = unsafe { memory::load_bits(start + u64::from(offset), bytes.into()) };
                        words[slot] |= piece << (8 * at);
                    }
                });
            },
        );
        words
    }

    /// Stores to the first `count` places, and drops what lies past a range's end.
    ///
    /// # Safety
    ///
    /// The ranges can be written.
    #[inline(always)]
    pub unsafe fn store<const N: usize>(self, count: u32, place: impl Fn(usize) -> Place, words: [u64; N]) {
        self.in_pieces(
            #[inline(always)]
            |at, bytes| {
                unrolled!(slot < N => {
                    if slot == 0 || (slot as u32) < count {
                        let (start, word) = place(slot);
                        let (offset, piece) = (word * WORD_BYTES + at, words[slot] >> (8 * at));
                        if offset < self.bytes {
                            // SAFETY: the piece is aligned, and inside the range.
                            unsafe { memory::store_bits(start + u64::from(offset), bytes.into(), piece) };
                        }
                    }
                });
            },
        );
    }

    /// Visits the offset and length of each access that a word takes.
    #[inline(always)]
    fn in_pieces(self, mut visit: impl FnMut(u32, u32)) {
        if self.whole {
            return visit(0, WORD_BYTES);
        }
        let mut at = thread::opaque_32(0);
        while at < WORD_BYTES {
            thread::keep_rolled();
            visit(at, Self::ELEMENT_BYTES);
            at += Self::ELEMENT_BYTES;
        }
    }
}
