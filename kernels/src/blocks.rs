//! NCCL's fifteen names. They differ in the operands they accept, and share one loop.

use crate::reduce_copy::{Turn, reduce_copy};
use crate::{Coop, Count, Destination, Element, Multimem, MultimemCopy, MultimemSum, Op, Source, Sum};

macro_rules! blocks {
    ($(
        $(#[$doc:meta])*
        $alias:literal $name:ident<T: $element:ident>($source:ty, $destination:ty $(, $op:ident: $op_type:ty)?);
    )*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        ///
        /// The [contract of the building blocks](crate#the-contract-of-the-building-blocks).
        #[doc(alias = $alias)]
        #[inline(always)]
        pub unsafe fn $name<T: $element>(
            coop: impl Coop,
            source: $source,
            destination: $destination,
            $($op: $op_type,)?
            count: impl Count,
        ) {
            // SAFETY: the same contract.
            unsafe { reduce_copy::<T, _, _, _, _>(coop, Turn::ALONE, source, destination, blocks!(@op $($op)?), count) }
        }
    )*};
    (@op) => { Sum };
    (@op $op:ident) => { $op };
}

blocks! {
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
