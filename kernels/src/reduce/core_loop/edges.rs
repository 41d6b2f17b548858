//! The head and the tail of a call, in one pass.

use core::ops::Range;

use super::Call;
use super::work::{At, Work};
use crate::arch::pack::Pack;
use crate::arch::{thread, unrolled};
use crate::coop::Coop;
use crate::memory::operand::Operand;
use crate::memory::pointer::{Load, Pointer, Store};
use crate::types::element::Element;

const SOURCES_IN_FLIGHT: usize = 4;

impl<T, C, S, D, O> Call<T, C, S, D, O>
where
    T: Element,
    C: Coop,
    S: Operand<Pointer: Load<Element = T>>,
    D: Operand<Pointer: Store<Element = O::Output>>,
    O: Work<T>,
{
    /// Moves what lies outside `body`, one grain of the destination per thread.
    ///
    /// # Safety
    ///
    /// All operands are valid for `bytes`, and `body` comes from [`Call::cut`].
    #[inline(always)]
    pub(super) unsafe fn edges(&self, body: Range<u64>, bytes: u64) {
        // Positions count the edges' bytes as if there were no body, from the start of the grain
        // that holds the first byte. The body is whole grains, so none straddles it.
        let grain = Self::GRAIN as u32;
        let lead = if grain > T::BYTES as u32 { self.destinations.get(0).address() as u32 % grain } else { 0 };
        let body_bytes = body.end - body.start;
        let end = lead + (bytes - body_bytes) as u32;

        let mut position = (self.coop.size() - 1 - self.coop.thread_rank()) * grain;
        while position < end {
            thread::keep_rolled();
            let from = position.max(lead);
            let length = if grain > T::BYTES as u32 { u64::from(end.min(position + grain) - from) } else { T::BYTES };
            let in_edges = u64::from(from - lead);
            let offset = if in_edges < body.start { in_edges } else { in_edges + body_bytes };

            let mut bits = 0;
            for index in 0..length / T::BYTES {
                // SAFETY: the element is in the caller's range.
                bits |= unsafe { self.reduce_element(offset + index * T::BYTES) } << (8 * index * T::BYTES);
            }
            // SAFETY: the elements are in the caller's range, and no more than a grain.
            self.for_each_destination(|destination| unsafe {
                destination.store_grain(O::resized(offset), O::resized(length), bits)
            });
            position += self.coop.size() * grain;
        }
    }

    #[inline(always)]
    unsafe fn reduce_element(&self, offset: u64) -> u64 {
        // SAFETY: the caller's element is in range.
        let load = |source: u32| Pack::splat(unsafe { self.sources.get(source).load_element(offset) }, T::BYTES);
        let (first, count) = (load(0), self.sources.count());
        let at = At { first: offset / T::BYTES, step: 0, count: 1 };
        let bits = |result: O::Result| O::pack(&result, 0).first(O::resized(T::BYTES));
        if const { S::SINGLE } || count == 1 {
            return bits(self.op.alone(first, at));
        }
        let mut result = None;
        let mut next = 1;
        loop {
            thread::keep_rolled();
            let mut loaded = [Pack::default(); SOURCES_IN_FLIGHT];
            unrolled!(slot < SOURCES_IN_FLIGHT => {
                if next + (slot as u32) < count {
                    loaded[slot] = load(next + slot as u32);
                }
            });
            // Starting here, not before the loop, lets the first load overlap the others.
            let mut so_far = result.unwrap_or_else(|| self.op.start(first, at));
            unrolled!(slot < SOURCES_IN_FLIGHT => {
                if next + (slot as u32) < count {
                    so_far = self.op.fold(so_far, loaded[slot], next + slot as u32, at);
                }
            });
            next += SOURCES_IN_FLIGHT as u32;
            if next >= count {
                return bits(self.op.finish(so_far, at));
            }
            result = Some(so_far);
        }
    }
}
