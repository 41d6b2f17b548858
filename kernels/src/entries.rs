//! The ready-made kernels that the host crate launches.

use crate::{
    Block, Coop, DevComm, F8E4M3, F8E5M2, Max, Min, Product, Sum, SymPtr, Timeout, all_reduce, bf16, f16, kernel,
};

/// The parameters of every all-reduce entry: the two buffers, and the count in elements.
pub type AllReduceArgs = (SymPtr<u8>, SymPtr<u8>, u64);

#[inline(always)]
fn typed<T>(bytes: SymPtr<u8>) -> SymPtr<T> {
    bytes.window().at_byte(bytes.byte_offset())
}

/// Declares one entry per element type, and for the host a list of them.
macro_rules! all_reduce_entries {
    ($list:ident, $body:ident($block:expr $(, $op:ident)?): $($name:ident = $type:ty),* $(,)?) => {
        all_reduce_entries!(@each $body, $block, ($($op,)?), $($name = $type),*);

        #[cfg(not(target_arch = "nvptx64"))]
        const $list: &[crate::Kernel<AllReduceArgs>] = &[$($name),*];
    };
    (@each $body:ident, $block:expr, $op:tt, $($name:ident = $type:ty),*) => {
        $(all_reduce_entries!(@one $body, $block, $op, $name = $type);)*
    };
    (@one $body:ident, $block:expr, ($($op:ident,)?), $name:ident = $type:ty) => {
        kernel! {
            #[max_threads(512)]
            unsafe fn $name(comm: DevComm, send: SymPtr<u8>, recv: SymPtr<u8>, count: u64) -> Result<(), Timeout> {
                // SAFETY: the launch keeps the contract of an all-reduce.
                unsafe { all_reduce::$body::<$type>($block, &comm, typed(send), typed(recv), $($op,)? count) }
            }
        }
    };
}

/// The all-reduce entry of this name.
#[cfg(not(target_arch = "nvptx64"))]
pub fn find_all_reduce(name: &str) -> Option<crate::Kernel<AllReduceArgs>> {
    [SUM, SUM_FP8, PRODUCT, MIN, MAX, MULTIMEM, MULTIMEM_FP8]
        .into_iter()
        .flatten()
        .find(|kernel| kernel.name() == name)
        .copied()
}

// Signed sums and products have the bits of unsigned ones, and use their entries.
all_reduce_entries!(SUM, lsa(Block::this(), Sum):
    symfuse_all_reduce_sum_f32 = f32, symfuse_all_reduce_sum_f64 = f64,
    symfuse_all_reduce_sum_f16 = f16, symfuse_all_reduce_sum_bf16 = bf16,
    symfuse_all_reduce_sum_u8 = u8, symfuse_all_reduce_sum_u16 = u16,
    symfuse_all_reduce_sum_u32 = u32, symfuse_all_reduce_sum_u64 = u64,
);
// Converting fp8 in software leaves too few registers for the default unroll.
const FP8_UNROLL: usize = if cfg!(symfuse_lacks = "fp8") { 4 } else { 8 };
all_reduce_entries!(SUM_FP8, lsa(Block::this().unroll::<FP8_UNROLL>(), Sum):
    symfuse_all_reduce_sum_e4m3 = F8E4M3, symfuse_all_reduce_sum_e5m2 = F8E5M2,
);
// The rarer operators take half the unroll, which halves their code and build time.
all_reduce_entries!(PRODUCT, lsa(Block::this().unroll::<4>(), Product):
    symfuse_all_reduce_product_f32 = f32, symfuse_all_reduce_product_f64 = f64,
    symfuse_all_reduce_product_f16 = f16, symfuse_all_reduce_product_bf16 = bf16,
    symfuse_all_reduce_product_e4m3 = F8E4M3, symfuse_all_reduce_product_e5m2 = F8E5M2,
    symfuse_all_reduce_product_u8 = u8, symfuse_all_reduce_product_u16 = u16,
    symfuse_all_reduce_product_u32 = u32, symfuse_all_reduce_product_u64 = u64,
);
all_reduce_entries!(MIN, lsa(Block::this().unroll::<4>(), Min):
    symfuse_all_reduce_min_f32 = f32, symfuse_all_reduce_min_f64 = f64,
    symfuse_all_reduce_min_f16 = f16, symfuse_all_reduce_min_bf16 = bf16,
    symfuse_all_reduce_min_e4m3 = F8E4M3, symfuse_all_reduce_min_e5m2 = F8E5M2,
    symfuse_all_reduce_min_u8 = u8, symfuse_all_reduce_min_u16 = u16,
    symfuse_all_reduce_min_u32 = u32, symfuse_all_reduce_min_u64 = u64,
    symfuse_all_reduce_min_i8 = i8, symfuse_all_reduce_min_i16 = i16,
    symfuse_all_reduce_min_i32 = i32, symfuse_all_reduce_min_i64 = i64,
);
all_reduce_entries!(MAX, lsa(Block::this().unroll::<4>(), Max):
    symfuse_all_reduce_max_f32 = f32, symfuse_all_reduce_max_f64 = f64,
    symfuse_all_reduce_max_f16 = f16, symfuse_all_reduce_max_bf16 = bf16,
    symfuse_all_reduce_max_e4m3 = F8E4M3, symfuse_all_reduce_max_e5m2 = F8E5M2,
    symfuse_all_reduce_max_u8 = u8, symfuse_all_reduce_max_u16 = u16,
    symfuse_all_reduce_max_u32 = u32, symfuse_all_reduce_max_u64 = u64,
    symfuse_all_reduce_max_i8 = i8, symfuse_all_reduce_max_i16 = i16,
    symfuse_all_reduce_max_i32 = i32, symfuse_all_reduce_max_i64 = i64,
);

#[cfg(not(symfuse_lacks = "multimem"))]
all_reduce_entries!(MULTIMEM, multimem(Block::this()):
    symfuse_all_reduce_multimem_f32 = f32, symfuse_all_reduce_multimem_f64 = f64,
    symfuse_all_reduce_multimem_f16 = f16, symfuse_all_reduce_multimem_bf16 = bf16,
    symfuse_all_reduce_multimem_u32 = u32, symfuse_all_reduce_multimem_u64 = u64,
);
#[cfg(not(symfuse_lacks = "fp8_multimem"))]
all_reduce_entries!(MULTIMEM_FP8, multimem(Block::this()):
    symfuse_all_reduce_multimem_e4m3 = F8E4M3, symfuse_all_reduce_multimem_e5m2 = F8E5M2,
);
