//! Operators as values.

/// An operator that is chosen at run time. [`Sum`](crate::Sum) and its like say what each does with NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    #[default]
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The smallest value.
    Min,
    /// The largest value.
    Max,
    /// The sum divided by the number of ranks, as by [`SumOver`](crate::SumOver).
    Average,
}

impl ReduceOp {
    /// Its name in messages and kernel entries: `sum`, `product`, `min`, `max` or `average`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Average => "average",
        }
    }
}

#[cfg(not(target_arch = "nvptx64"))]
mod on_host {
    use core::num::NonZeroU32;
    use std::vec::Vec;

    use float8::{F8E4M3, F8E5M2};
    use half::{bf16, f16};

    use super::ReduceOp;
    use crate::arch::pack::{PACK_BYTES, Pack};
    use crate::types::average::SumOver;
    use crate::types::element::{Element, ElementType};
    use crate::types::op::{Fold, Max, Min, Product, Sum};

    impl ReduceOp {
        /// Folds arrays in the host's own memory in their order, with a kernel's arithmetic. The result is
        /// as long as the shortest.
        ///
        /// ```
        /// # use symfuse_kernels::{ElementType, ReduceOp};
        /// let sources = [vec![1, 0xff], vec![4, 3]];
        /// assert_eq!(ReduceOp::Max.fold_bytes(ElementType::I8, &sources), [4, 3]);
        /// assert_eq!(ReduceOp::Average.fold_bytes(ElementType::U16, &sources), [2, 1]);
        /// ```
        pub fn fold_bytes(self, element: ElementType, sources: &[Vec<u8>]) -> Vec<u8> {
            let fold = match element {
                ElementType::F32 => fold_as::<f32>,
                ElementType::Bf16 => fold_as::<bf16>,
                ElementType::F16 => fold_as::<f16>,
                ElementType::F64 => fold_as::<f64>,
                ElementType::E4m3 => fold_as::<F8E4M3>,
                ElementType::E5m2 => fold_as::<F8E5M2>,
                ElementType::I8 => fold_as::<i8>,
                ElementType::U8 => fold_as::<u8>,
                ElementType::I16 => fold_as::<i16>,
                ElementType::U16 => fold_as::<u16>,
                ElementType::I32 => fold_as::<i32>,
                ElementType::U32 => fold_as::<u32>,
                ElementType::I64 => fold_as::<i64>,
                ElementType::U64 => fold_as::<u64>,
            };
            let mut result = std::vec![0; sources.iter().map(Vec::len).min().unwrap_or(0)];
            let mut packs = std::vec![Pack::default(); sources.len()];
            for (start, bytes) in (0..).step_by(PACK_BYTES as usize).zip(result.chunks_mut(PACK_BYTES as usize)) {
                for (pack, source) in packs.iter_mut().zip(sources) {
                    bytemuck::bytes_of_mut(pack)[..bytes.len()].copy_from_slice(&source[start..][..bytes.len()]);
                }
                bytes.copy_from_slice(&bytemuck::bytes_of(&fold(self, packs[0], &packs[1..]))[..bytes.len()]);
            }
            result
        }
    }

    fn fold_as<T: Element>(op: ReduceOp, first: Pack, rest: &[Pack]) -> Pack
    where
        SumOver: Fold<T>,
    {
        match op {
            ReduceOp::Sum => fold::<T>(Sum, first, rest),
            ReduceOp::Product => fold::<T>(Product, first, rest),
            ReduceOp::Min => fold::<T>(Min, first, rest),
            ReduceOp::Max => fold::<T>(Max, first, rest),
            ReduceOp::Average => fold::<T>(SumOver(NonZeroU32::MIN.saturating_add(rest.len() as u32)), first, rest),
        }
    }

    fn fold<T>(op: impl Fold<T>, first: Pack, rest: &[Pack]) -> Pack {
        let mut so_far = op.start(first);
        for &next in rest {
            so_far = op.fold(so_far, next);
        }
        op.finish(so_far)
    }
}
