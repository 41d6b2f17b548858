//! The operators on the host's own memory, for the CPU back end's stand-in for NCCL.

use core::num::NonZeroU32;
use std::vec::Vec;

use crate::op::Fold;
use crate::pack::{PACK_BYTES, Pack};
use crate::{Element, F8E4M3, F8E5M2, Max, Min, Product, Sum, SumOver, bf16, f16};

/// Folds sources of one length in order. The operator and the element are named as in the entries.
pub fn fold_on_host(op: &str, element: &str, sources: &[Vec<u8>]) -> Option<Vec<u8>> {
    let count = NonZeroU32::new(sources.len() as u32)?;
    macro_rules! each_type {
        ($($type:ty),*) => {$(
            if element == <$type>::NAME {
                return Some(match op {
                    "sum" => fold::<$type>(Sum, sources),
                    "product" => fold::<$type>(Product, sources),
                    "min" => fold::<$type>(Min, sources),
                    "max" => fold::<$type>(Max, sources),
                    "average" => fold::<$type>(SumOver(count), sources),
                    _ => return None,
                });
            }
        )*};
    }
    each_type!(f32, f64, f16, bf16, F8E4M3, F8E5M2, i8, u8, i32, u32, i64, u64);
    None
}

fn fold<T>(op: impl Fold<T>, sources: &[Vec<u8>]) -> Vec<u8> {
    let mut result = sources[0].clone();
    for (index, chunk) in result.chunks_mut(PACK_BYTES as usize).enumerate() {
        let (start, len) = (index * PACK_BYTES as usize, chunk.len());
        let pack = |source: &Vec<u8>| {
            let mut pack = Pack::default();
            bytemuck::bytes_of_mut(&mut pack)[..len].copy_from_slice(&source[start..start + len]);
            pack
        };
        let folded = sources[1..].iter().map(pack).fold(op.start(pack(&sources[0])), |a, b| op.fold(a, b));
        chunk.copy_from_slice(&bytemuck::bytes_of(&op.finish(folded))[..len]);
    }
    result
}
