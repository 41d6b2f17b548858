//! The numbers of types and operators.

use std::ffi::c_int;

use symfuse_host::foreign::ElementType;
use symfuse_host::{Error, ReduceOp, Result};
use symfuse_kernels::{F8E4M3, F8E5M2, bf16, f16};

pub type DataType = c_int;
pub type RedOp = c_int;

pub const DATA_TYPES: [(DataType, ElementType); 14] = [
    (0, ElementType::of::<i8>()),
    (1, ElementType::of::<u8>()),
    (2, ElementType::of::<i32>()),
    (3, ElementType::of::<u32>()),
    (4, ElementType::of::<i64>()),
    (5, ElementType::of::<u64>()),
    (6, ElementType::of::<f16>()),
    (7, ElementType::of::<f32>()),
    (8, ElementType::of::<f64>()),
    (9, ElementType::of::<bf16>()),
    (10, ElementType::of::<F8E4M3>()),
    (11, ElementType::of::<F8E5M2>()),
    (256, ElementType::of::<i16>()),
    (257, ElementType::of::<u16>()),
];

pub const OPS: [(RedOp, ReduceOp); 5] =
    [(0, ReduceOp::Sum), (1, ReduceOp::Product), (2, ReduceOp::Max), (3, ReduceOp::Min), (4, ReduceOp::Average)];

pub fn element(code: DataType) -> Result<ElementType> {
    find(&DATA_TYPES, code).ok_or_else(|| {
        Error::InvalidArgument(format!("`dataType` is {code}, which is no type; pass one such as symfuseFloat32"))
    })
}

pub fn operator(code: RedOp) -> Result<ReduceOp> {
    find(&OPS, code).ok_or_else(|| {
        Error::InvalidArgument(format!(
            "`op` is {code}; pass one from symfuseSum to symfuseAvg, as those of ncclRedOpCreatePreMulSum are NCCL's own"
        ))
    })
}

fn find<T: Copy>(table: &[(c_int, T)], code: c_int) -> Option<T> {
    table.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
}
