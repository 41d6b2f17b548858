//! The primitives: NCCL's fifteen names. They differ in the operands they accept, and share one loop.

use crate::arch::trace;
use crate::coop::Coop;
use crate::memory::multimem::{Multimem, MultimemCopy, MultimemSum};
use crate::memory::operand::{Destination, Source};
use crate::reduce::core_loop::work::Plain;
use crate::reduce::core_loop::{Turn, run};
use crate::types::count::Count;
use crate::types::element::Element;
use crate::types::op::{Op, Sum};

macro_rules! primitives {
    ($(
        $(#[$doc:meta])*
        $alias:literal $name:ident<T: $element:ident>($source:ty, $destination:ty $(, $op:ident: $op_type:ty)?);
    )*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        ///
        /// The [contract of the primitives](crate#the-contract-of-the-primitives).
        #[doc(alias = $alias)]
        #[inline(always)]
        #[track_caller]
        pub unsafe fn $name<T: $element>(
            coop: impl Coop,
            source: $source,
            destination: $destination,
            $($op: $op_type,)?
            count: impl Count,
        ) {
            let _line = trace::line();
            // SAFETY: the same contract.
            unsafe { run::<T, _, _, _, _>(coop, Turn::ALONE, source, destination, primitives!(@work $($op)?), count) }
        }
    )*};
    (@work) => { Plain(Sum) };
    (@work $op:ident) => { Plain($op) };
}

primitives! {
    /// Sums `count` elements of all sources, in their order, into local memory.
    "ncclLsaReduceSum" lsa_reduce_sum<T: Element>(impl Source<T>, *mut T);

    /// Has the switch sum `count` elements of all ranks into local memory.
    "ncclMultimemReduceSum" multimem_reduce_sum<T: MultimemSum>(impl Multimem<T>, *mut T);

    /// [`lsa_reduce_sum`] for sources on this rank, such as [`strided`](crate::strided) buffers.
    "ncclLocalReduceSum" local_reduce_sum<T: Element>(impl Source<T>, *mut T);

    /// Copies `count` local elements to every destination, bit for bit.
    "ncclLsaCopy" lsa_copy<T: Element>(*const T, impl Destination<T>);

    /// Has the switch copy `count` local elements to all ranks, bit for bit.
    "ncclMultimemCopy" multimem_copy<T: MultimemCopy>(*const T, impl Multimem<T>);

    /// [`lsa_copy`] for destinations on this rank, such as [`strided`](crate::strided) buffers.
    "ncclLocalCopy" local_copy<T: Element>(*const T, impl Destination<T>);

    /// Sums `count` elements of all sources, in their order, and stores the sum to every
    /// destination. The two sides may have different teams.
    "ncclLsaReduceSumCopy" lsa_reduce_sum_copy<T: Element>(impl Source<T>, impl Destination<T>);

    /// Has the switch sum `count` elements of all ranks and copy the sum to all ranks.
    "ncclMultimemReduceSumCopy" multimem_reduce_sum_copy<T: MultimemSum>(impl Multimem<T>, impl Multimem<T>);

    /// [`lsa_reduce_sum_copy`] for sources and destinations on this rank.
    "ncclLocalReduceSumCopy" local_reduce_sum_copy<T: Element>(impl Source<T>, impl Destination<T>);

    /// NCCL's name for [`lsa_reduce_sum_copy`] with [closures](crate::from_fn).
    "ncclLsaReduceSumLsaCopy" lsa_reduce_sum_lsa_copy<T: Element>(impl Source<T>, impl Destination<T>);

    /// Sums `count` elements of all sources, in their order, and has the switch copy the sum to all ranks.
    "ncclLsaReduceSumMultimemCopy" lsa_reduce_sum_multimem_copy<T: MultimemCopy>(impl Source<T>, impl Multimem<T>);

    /// Has the switch sum `count` elements of all ranks, and stores the sum to every destination.
    "ncclMultimemReduceSumLsaCopy" multimem_reduce_sum_lsa_copy<T: MultimemSum>(impl Multimem<T>, impl Destination<T>);

    /// NCCL's name for [`multimem_reduce_sum_copy`] with [closures](crate::from_fn). With several
    /// sources, the switch rounds each to `T` before they are added in their order.
    "ncclMultimemReduceSumMultimemCopy" multimem_reduce_sum_multimem_copy<T: MultimemSum>(impl Multimem<T>, impl Multimem<T>);

    /// Folds `count` elements of all sources with `op`, in their order, and stores the result to
    /// every destination.
    "ncclLsaReduceLsaCopy" lsa_reduce_lsa_copy<T: Element>(impl Source<T>, impl Destination<T>, op: impl Op<T>);

    /// Folds `count` elements of all sources with `op`, in their order, and has the switch copy the
    /// result to all ranks.
    "ncclLsaReduceMultimemCopy" lsa_reduce_multimem_copy<T: MultimemCopy>(impl Source<T>, impl Multimem<T>, op: impl Op<T>);
}
