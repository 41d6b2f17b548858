//! The numbers of types and operators.

use std::ffi::c_int;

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
