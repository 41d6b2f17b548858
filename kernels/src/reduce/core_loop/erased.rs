//! A call's operands and work behind references, with only the sizes left of their types.
//!
//! The CPU back end hands these to the loop and the mailbox, which then run as on the GPU, but are
//! compiled once for each size and group, rather than for each element, operator and kind of operand.

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::work::{At, Work};
use crate::arch::pack::Pack;
use crate::memory::operand::Operand;
use crate::memory::pointer::Pointer;
use crate::types::element::{Element, Registers};
use crate::types::op::Fold;

/// Room for any work's accumulator.
type Accumulator = MaybeUninit<[Pack; 8]>;
/// And for its result.
type Packs = [Pack; 8];

trait AnyOperand {
    fn pointers(&self) -> u32;
    fn address_of(&self, index: u32) -> u64;
    fn first(&self) -> u32;
    fn differing(&self) -> u32;
    fn holds(&self, bytes: u64) -> bool;
}

impl<O: Operand> AnyOperand for O {
    fn pointers(&self) -> u32 {
        self.count()
    }

    fn address_of(&self, index: u32) -> u64 {
        self.get(index).address()
    }

    fn first(&self) -> u32 {
        self.first_to_store()
    }

    fn differing(&self) -> u32 {
        self.differing_bits()
    }

    fn holds(&self, bytes: u64) -> bool {
        self.check(bytes)
    }
}

/// Ordinary pointers to elements of the size of `B`.
pub struct ErasedOperand<'a, B, const SINGLE: bool>(&'a dyn AnyOperand, PhantomData<B>);

impl<'a, B, const SINGLE: bool> ErasedOperand<'a, B, SINGLE> {
    pub fn of(operand: &'a impl Operand) -> Self {
        Self(operand, PhantomData)
    }
}

impl<B: Element, const SINGLE: bool> Operand for ErasedOperand<'_, B, SINGLE> {
    type Pointer = *mut B;
    const SINGLE: bool = SINGLE;

    fn count(&self) -> u32 {
        self.0.pointers()
    }

    fn get(&self, index: u32) -> *mut B {
        self.0.address_of(index) as *mut B
    }

    fn first_to_store(&self) -> u32 {
        self.0.first()
    }

    fn differing_bits(&self) -> u32 {
        self.0.differing()
    }

    fn check(&self, bytes: u64) -> bool {
        self.0.holds(bytes)
    }
}

/// An accumulator comes from an earlier call on the same work.
trait AnyWork {
    fn start(&self, first: Pack, at: At) -> Accumulator;
    unsafe fn fold(&self, so_far: &mut Accumulator, next: Pack, source: u32, at: At);
    unsafe fn finish(&self, so_far: &Accumulator, at: At) -> Packs;
}

/// Work on `T`s.
pub struct Typed<T, W>(W, PhantomData<T>);

impl<T: Element, W: Work<T>> Typed<T, W> {
    pub fn new(work: W) -> Self {
        const { assert!(size_of::<W::Accumulator>() <= size_of::<Accumulator>()) };
        Self(work, PhantomData)
    }

    pub fn erased(&self) -> ErasedWork<'_, <W::Output as Registers>::Bits> {
        ErasedWork(self, PhantomData)
    }
}

impl<T: Element, W: Work<T>> AnyWork for Typed<T, W> {
    fn start(&self, first: Pack, at: At) -> Accumulator {
        let mut so_far = Accumulator::uninit();
        // SAFETY: `new` has asserted that it fits.
        unsafe { so_far.as_mut_ptr().cast::<W::Accumulator>().write_unaligned(self.0.start(first, at)) };
        so_far
    }

    unsafe fn fold(&self, so_far: &mut Accumulator, next: Pack, source: u32, at: At) {
        let so_far = so_far.as_mut_ptr().cast::<W::Accumulator>();
        // SAFETY: `start` has put one there.
        unsafe { so_far.write_unaligned(self.0.fold(so_far.read_unaligned(), next, source, at)) }
    }

    unsafe fn finish(&self, so_far: &Accumulator, at: At) -> Packs {
        // SAFETY: `start` has put one there.
        let result = self.0.finish(unsafe { so_far.as_ptr().cast::<W::Accumulator>().read_unaligned() }, at);
        let mut packs = Packs::default();
        for (index, pack) in packs[..W::Output::BYTES.div_ceil(T::BYTES) as usize].iter_mut().enumerate() {
            *pack = W::pack(&result, index);
        }
        packs
    }
}

/// Work whose results have elements of the size of `B`. A call has one work, so accumulators cannot be mixed up.
pub struct ErasedWork<'a, B>(&'a dyn AnyWork, PhantomData<B>);

/// Work with no hooks does not look at it.
const ANYWHERE: At = At { first: 0, step: 0, count: 0 };

impl<T, B> Fold<T> for ErasedWork<'_, B> {
    const TOTAL: bool = false;
    type Accumulator = Accumulator;

    fn start(&self, first: Pack) -> Accumulator {
        self.0.start(first, ANYWHERE)
    }

    fn fold(&self, mut so_far: Accumulator, next: Pack) -> Accumulator {
        // SAFETY: it is this work's.
        unsafe { self.0.fold(&mut so_far, next, 0, ANYWHERE) };
        so_far
    }

    #[inline(never)]
    fn finish(&self, so_far: Accumulator) -> Pack {
        // SAFETY: it is this work's.
        unsafe { self.0.finish(&so_far, ANYWHERE)[0] }
    }
}

impl<T: Element, B: Element> Work<T> for ErasedWork<'_, B> {
    type Output = B;
    type Accumulator = Accumulator;
    type Result = Packs;

    fn start(&self, first: Pack, at: At) -> Accumulator {
        self.0.start(first, at)
    }

    fn fold(&self, mut so_far: Accumulator, next: Pack, source: u32, at: At) -> Accumulator {
        // SAFETY: it is this work's.
        unsafe { self.0.fold(&mut so_far, next, source, at) };
        so_far
    }

    #[inline(never)]
    fn finish(&self, so_far: Accumulator, at: At) -> Packs {
        // SAFETY: it is this work's.
        unsafe { self.0.finish(&so_far, at) }
    }

    fn pinned(result: Packs) -> Packs {
        result
    }

    fn pack(result: &Packs, index: usize) -> Pack {
        result[index]
    }
}
