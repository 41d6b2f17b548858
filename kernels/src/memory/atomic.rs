//! Atomic accesses and fences, with an order and a scope.

use core::marker::PhantomData;

use crate::arch::atomic::{self, Integers, Numbers, Sums, Words};
use crate::arch::order::{Order, Scope, Strong};
use crate::arch::pack::into_word;
use crate::arch::trace;

/// A number that threads use at the same time, in this rank's global memory, a peer's, or shared memory.
///
/// Its loads acquire, its stores release, and its other operations do both, for the whole system. [`order`](Self::order)
/// and [`scope`](Self::scope) weaken that.
///
/// | Operations | Types |
/// |---|---|
/// | `load`, `store`, `compare_exchange`, `fetch_add` | All below, [`f16`](struct@crate::f16) and [`bf16`](crate::bf16). sm_80 cannot add `bf16` |
/// | `swap` | All below, `f32` and `f64` |
/// | `fetch_min`, `fetch_max`, `fetch_and`, `fetch_or`, `fetch_xor` | `u32`, `i32`, `u64` and `i64` |
///
/// ```
/// # use symfuse_kernels::*;
/// kernel! {
///     /// Counts the positive `values`.
///     pub unsafe fn count(_comm: DevComm, values: Slice<f32>, total: SliceMut<u32>) {
///         let block = Block::this();
///         let index = block.index() * block.size() + block.thread_rank();
///         // SAFETY: nothing writes the values, and only this kernel uses the total.
///         unsafe {
///             if u64::from(index) < values.len() && values.read(index) > 0.0 {
///                 total.atomic(0).order(Order::Relaxed).scope(Scope::Gpu).fetch_add(1);
///             }
///         }
///     }
/// }
/// ```
#[doc(alias = "atomic_ref")]
#[derive(Clone, Copy, Debug)]
pub struct Atomic<T> {
    address: u64,
    order: Order,
    scope: Scope,
    value: PhantomData<T>,
}

/// Defines operations that give the old value.
macro_rules! updates {
    ($($(#[$doc:meta])* $name:ident = $trait:ident::$operation:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        #[track_caller]
        pub fn $name(self, value: T) -> T
        where
            T: $trait,
        {
            let _line = trace::line();
            // SAFETY: the contract of `new`.
            unsafe { T::$operation(self.begin(), value) }
        }
    )*};
}

impl<T: Numbers> Atomic<T> {
    /// The number at `pointer`. [`SliceMut::atomic`](crate::SliceMut::atomic) checks the bounds too.
    ///
    /// # Safety
    ///
    /// The pointer is aligned, and valid for as long as the result is used. It is not to a thread's own variable, and
    /// is no multicast address. No plain access races with those made here.
    #[inline(always)]
    pub unsafe fn new(pointer: *mut T) -> Self {
        Self { address: pointer as u64, order: Order::AcqRel, scope: Scope::System, value: PhantomData }
    }

    /// The same number, with another order than [`Order::AcqRel`].
    #[inline(always)]
    #[must_use]
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// The same number, for fewer threads than [`Scope::System`] has.
    #[inline(always)]
    #[must_use]
    pub fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// A sequentially consistent access is such a fence, and then an access that need not release.
    #[inline(always)]
    fn begin(self) -> Strong {
        let Self { address, order, scope, .. } = self;
        if order == Order::SeqCst {
            atomic::fence(order.halves(), scope, true);
            return Strong { address, halves: Order::Acquire.halves(), scope };
        }
        Strong { address, halves: order.halves(), scope }
    }

    /// Reads it. A loop that waits for a value has no deadline on a GPU; [`Signals`](crate::Signals) have one.
    #[inline(always)]
    #[track_caller]
    pub fn load(self) -> T {
        let _line = trace::line();
        // SAFETY: the contract of `new`.
        unsafe { T::load(self.begin()) }
    }

    /// Writes it.
    #[inline(always)]
    #[track_caller]
    pub fn store(self, value: T) {
        let _line = trace::line();
        // SAFETY: the contract of `new`.
        unsafe { T::store(self.begin(), value) }
    }

    /// Writes `value` if the number has the bits of `expected`, and gives the old one.
    ///
    /// # Errors
    ///
    /// The number, if it has other bits.
    #[inline(always)]
    #[track_caller]
    pub fn compare_exchange(self, expected: T, value: T) -> Result<T, T> {
        let _line = trace::line();
        // SAFETY: the contract of `new`.
        let old = unsafe { T::compare_exchange(self.begin(), expected, value) };
        if into_word(old) == into_word(expected) { Ok(old) } else { Err(old) }
    }

    updates! {
        /// Writes `value`, and gives the old one.
        swap = Words::exchange;
        /// Adds `value`, and gives the old one. Integers wrap. An `f32` in global memory takes subnormal operands and
        /// sums for zeros, and a float's total depends on the order in which the threads come.
        fetch_add = Sums::add;
        /// Keeps the lesser, and gives the old one.
        fetch_min = Integers::min;
        /// Keeps the greater, and gives the old one.
        fetch_max = Integers::max;
        /// Clears the bits that `value` lacks, and gives the old ones.
        fetch_and = Integers::and;
        /// Sets the bits of `value`, and gives the old ones.
        fetch_or = Integers::or;
        /// Flips the bits of `value`, and gives the old ones.
        fetch_xor = Integers::xor;
    }
}

/// Makes this thread's earlier [`Atomic`] loads acquire, or its later stores release, or both.
#[doc(alias = "__threadfence", alias = "atomic_thread_fence")]
#[inline(always)]
pub fn fence(order: Order, scope: Scope) {
    if order != Order::Relaxed {
        atomic::fence(order.halves(), scope, order == Order::SeqCst);
    }
}
