//! Closures that run inside the core loop.

#![allow(clippy::type_complexity, reason = "the signatures spell out what the closures take")]

use core::marker::PhantomData;

use bytemuck::Zeroable;

use crate::arch::pack::Pack;
use crate::arch::{thread, trace, unrolled};
use crate::coop::Coop;
use crate::memory::operand::{Destination, Source};
use crate::reduce::core_loop::work::{At, Work};
use crate::reduce::core_loop::{Turn, run};
use crate::types::count::Count;
use crate::types::element::Element;
use crate::types::op::Op;
use crate::types::wide::{Folding, Values, Widened, narrowed};

/// An operator on the wide type `W`, and the closures around it. [`hooks`] makes one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Hooks<W, O, B, A> {
    op: O,
    before: B,
    after: A,
    wide: PhantomData<W>,
}

/// The operator `op`, to which [`before`](Hooks::before) and [`after`](Hooks::after) add closures.
/// One that is left out costs nothing.
#[inline(always)]
pub fn hooks<W: Element, O: Op<W>>(
    op: O,
) -> Hooks<W, O, impl Fn(W, u32, u64) -> W + Copy, impl Fn(W, u64) -> W + Copy> {
    Hooks { op, before: |value, _, _| value, after: |value, _| value, wide: PhantomData }
}

impl<W, O, B, A> Hooks<W, O, B, A> {
    /// Has `before(value, source, index)` replace each source's values before they are reduced.
    #[inline(always)]
    pub fn before<F: Fn(W, u32, u64) -> W>(self, before: F) -> Hooks<W, O, F, A> {
        Hooks { op: self.op, before, after: self.after, wide: PhantomData }
    }

    /// Has `after(value, index)` replace each reduced value before it is rounded and stored. It
    /// returns the wide type of the destinations' element.
    #[inline(always)]
    pub fn after<V, F: Fn(W, u64) -> V>(self, after: F) -> Hooks<W, O, B, F> {
        Hooks { op: self.op, before: self.before, after, wide: PhantomData }
    }
}

/// Folds `count` elements of all sources in their order, with the [`hooks`] around the operator, and
/// stores the result to every destination, whose element type may be another.
///
/// All of it happens in registers, in the [wide type](Element::Wide), and the result is rounded
/// once. Each hook is called once for each value, by some thread of the group; `index` counts from
/// the start of the call. The operator's last step, such as an average's division, runs for one source too.
///
/// ```
/// use symfuse_kernels::*;
///
/// /// Adds a bias to the sum over all ranks, and stores the positive part in half the bytes.
/// unsafe fn bias_relu(comm: &DevComm, parts: SymPtr<f32>, bias: *const f32, out: *mut bf16, count: u32) {
///     let epilogue = hooks(Sum).after(|sum: f32, index| (sum + unsafe { *bias.add(index as usize) }).max(0.0));
///     unsafe { lsa_reduce_map_copy(Block::this(), parts.over(comm), out, epilogue, count) }
/// }
/// ```
///
/// # Safety
///
/// The [contract of the primitives](crate#the-contract-of-the-primitives). A destination
/// is a source only if their elements have one size. A hook does not synchronise, and touches no
/// other element of a destination than its own.
#[inline(always)]
#[track_caller]
pub unsafe fn lsa_reduce_map_copy<T: Element, U: Element>(
    coop: impl Coop,
    sources: impl Source<T>,
    destinations: impl Destination<U>,
    hooks: Hooks<T::Wide, impl Op<T::Wide>, impl Fn(T::Wide, u32, u64) -> T::Wide, impl Fn(T::Wide, u64) -> U::Wide>,
    count: impl Count,
) {
    let _line = trace::line();
    // SAFETY: the same contract.
    unsafe { Turn::ALONE.reduce_map_copy(coop, sources, destinations, hooks, count) }
}

impl Turn {
    /// Does this group's share of an [`lsa_reduce_map_copy`] of `count` elements.
    ///
    /// # Safety
    ///
    /// As for that and for [`reduce_copy`](Self::reduce_copy).
    #[inline(always)]
    #[track_caller]
    pub unsafe fn reduce_map_copy<T: Element, U: Element, C: Coop, B, A>(
        self,
        coop: C,
        sources: impl Source<T>,
        destinations: impl Destination<U>,
        hooks: Hooks<T::Wide, impl Op<T::Wide>, B, A>,
        count: impl Count,
    ) where
        B: Fn(T::Wide, u32, u64) -> T::Wide,
        A: Fn(T::Wide, u64) -> U::Wide,
    {
        let _line = trace::line();
        let work = Hooked::<U, _>(hooks, PhantomData);
        // SAFETY: the same contract.
        unsafe {
            // Results that are much larger than their sources leave registers for fewer loads.
            if const { C::UNROLL > 4 && U::BYTES >= 8 * T::BYTES } {
                run(coop.unroll::<4>(), self, sources, destinations, work, count);
            } else if const { C::UNROLL > 8 && U::BYTES > T::BYTES } {
                run(coop.unroll::<8>(), self, sources, destinations, work, count);
            } else {
                run(coop, self, sources, destinations, work, count);
            }
        }
    }
}

/// Hooks whose results are stored as `U`.
struct Hooked<U, H>(H, PhantomData<U>);

impl At {
    #[inline(always)]
    fn index(self, lane: usize) -> u64 {
        self.first + lane as u64 * self.step
    }
}

#[inline(always)]
fn enter<T: Element>(before: impl Fn(T::Wide, u32, u64) -> T::Wide, pack: Pack, source: u32, at: At) -> Widened<T> {
    let mut values = Widened::<T>::new(T::widen(pack));
    unrolled!(lane < T::PER_PACK => {
        // An edge repeats its one element, so that an operator sees real data in every lane.
        let value = if lane < at.count { before(values.get(lane), source, at.index(lane)) } else { values.get(0) };
        values.set(lane, value);
    });
    values
}

impl<T, U, O, B, A> Work<T> for Hooked<U, Hooks<T::Wide, O, B, A>>
where
    T: Element,
    U: Element,
    O: Op<T::Wide>,
    B: Fn(T::Wide, u32, u64) -> T::Wide,
    A: Fn(T::Wide, u64) -> U::Wide,
{
    type Output = U;
    type Accumulator = Folding<T::Wide, O::Accumulator, T>;
    type Result = Values<U, 8>;

    #[inline(always)]
    fn start(&self, first: Pack, at: At) -> Self::Accumulator {
        Folding::start(&self.0.op, enter::<T>(&self.0.before, first, 0, at))
    }

    #[inline(always)]
    fn fold(&self, so_far: Self::Accumulator, next: Pack, source: u32, at: At) -> Self::Accumulator {
        so_far.fold(&self.0.op, enter::<T>(&self.0.before, next, source, at))
    }

    #[inline(always)]
    fn finish(&self, so_far: Self::Accumulator, at: At) -> Self::Result {
        let values = so_far.finish(&self.0.op);
        narrowed::<U, T, 8>(
            #[inline(always)]
            |lane| if lane < at.count { (self.0.after)(values.get(lane), at.index(lane)) } else { Zeroable::zeroed() },
        )
    }

    #[inline(always)]
    fn pinned(mut result: Self::Result) -> Self::Result {
        unrolled!(pack < T::PER_PACK.div_ceil(U::PER_PACK) => {
            unrolled!(word < 4 => {
                if 4 * word < T::PER_PACK * size_of::<U>() {
                    result.0[pack].0[word] = thread::pinned_32(result.0[pack].0[word]);
                }
            });
        });
        result
    }

    #[inline(always)]
    fn pack(result: &Self::Result, index: usize) -> Pack {
        result.0[index]
    }
}
