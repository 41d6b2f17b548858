//! The numbers of types and operators.

use std::ffi::c_int;

use symfuse_host::{Error, Result};
use symfuse_kernels::{ElementType, ReduceOp};

/// A plain integer, so that NCCL's constants can be passed too.
pub type DataType = c_int;

/// The values of a symfuseDataType_t.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum DataTypeCode {
    Int8 = 0,
    Uint8 = 1,
    Int32 = 2,
    Uint32 = 3,
    Int64 = 4,
    Uint64 = 5,
    Float16 = 6,
    Float32 = 7,
    Float64 = 8,
    Bfloat16 = 9,
    Float8e4m3 = 10,
    Float8e5m2 = 11,
    /// NCCL lacks these two, so they are reduced within one node only. The gap leaves room for its later types.
    Int16 = 256,
    Uint16 = 257,
}

/// A plain integer, so that NCCL's constants can be passed too.
pub type RedOp = c_int;

/// The values of a symfuseRedOp_t.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum RedOpCode {
    Sum = 0,
    Prod = 1,
    Max = 2,
    Min = 3,
    Avg = 4,
}

const ELEMENTS: [(DataTypeCode, ElementType); 14] = [
    (DataTypeCode::Int8, ElementType::I8),
    (DataTypeCode::Uint8, ElementType::U8),
    (DataTypeCode::Int32, ElementType::I32),
    (DataTypeCode::Uint32, ElementType::U32),
    (DataTypeCode::Int64, ElementType::I64),
    (DataTypeCode::Uint64, ElementType::U64),
    (DataTypeCode::Float16, ElementType::F16),
    (DataTypeCode::Float32, ElementType::F32),
    (DataTypeCode::Float64, ElementType::F64),
    (DataTypeCode::Bfloat16, ElementType::Bf16),
    (DataTypeCode::Float8e4m3, ElementType::E4m3),
    (DataTypeCode::Float8e5m2, ElementType::E5m2),
    (DataTypeCode::Int16, ElementType::I16),
    (DataTypeCode::Uint16, ElementType::U16),
];

const OPS: [(RedOpCode, ReduceOp); 5] = [
    (RedOpCode::Sum, ReduceOp::Sum),
    (RedOpCode::Prod, ReduceOp::Product),
    (RedOpCode::Max, ReduceOp::Max),
    (RedOpCode::Min, ReduceOp::Min),
    (RedOpCode::Avg, ReduceOp::Average),
];

pub fn element(code: DataType) -> Result<ElementType> {
    let why = || format!("`dataType` is {code}, which is no type; pass one such as symfuseFloat32");
    let entry = ELEMENTS.iter().find(|entry| entry.0 as DataType == code);
    entry.map(|entry| entry.1).ok_or_else(|| Error::InvalidArgument(why()))
}

pub fn operator(code: RedOp) -> Result<ReduceOp> {
    let mend = "pass one from symfuseSum to symfuseAvg, as those of ncclRedOpCreatePreMulSum are NCCL's own";
    let entry = OPS.iter().find(|entry| entry.0 as RedOp == code);
    entry.map(|entry| entry.1).ok_or_else(|| Error::InvalidArgument(format!("`op` is {code}; {mend}")))
}
