//! The numbers of types and operators.

use std::ffi::c_int;

use symfuse_host::{Error, Result, nccl_element, nccl_operator, require};
use symfuse_kernels::{ElementType, ReduceOp};

/// A plain integer, so that NCCL's constants can be passed too.
pub type DataType = c_int;

/// The values of a symfuseDataType_t.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "they are for the header")]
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
#[allow(dead_code, reason = "they are for the header")]
pub enum RedOpCode {
    Sum = 0,
    Prod = 1,
    Max = 2,
    Min = 3,
    Avg = 4,
}

pub fn element(code: DataType) -> Result<ElementType> {
    const INT16: DataType = DataTypeCode::Int16 as DataType;
    const UINT16: DataType = DataTypeCode::Uint16 as DataType;
    let why = || format!("`dataType` is {code}, which is no type; pass one such as symfuseFloat32");
    match code {
        INT16 => Ok(ElementType::I16),
        UINT16 => Ok(ElementType::U16),
        _ => nccl_element(code).ok_or_else(|| Error::InvalidArgument(why())),
    }
}

pub fn operator(code: RedOp) -> Result<ReduceOp> {
    let mend = "pass one from symfuseSum to symfuseAvg, as those of ncclRedOpCreatePreMulSum are NCCL's own";
    nccl_operator(code).ok_or_else(|| Error::InvalidArgument(format!("`op` is {code}; {mend}")))
}

/// Tells the two types of ids and counts apart.
pub fn is_int64(name: &str, code: DataType) -> Result<bool> {
    let is = |wanted| code == wanted as DataType;
    require!(
        is(DataTypeCode::Int32) || is(DataTypeCode::Int64),
        "`{name}` is {code}; pass symfuseInt32 or symfuseInt64"
    );
    Ok(is(DataTypeCode::Int64))
}

/// Gives `$body`, which is a `Result`, the Rust type of `$element` as `$T`.
macro_rules! with_element {
    ($element:expr, $T:ident => $body:expr) => {{
        use symfuse_kernels::{F8E4M3, F8E5M2, bf16, f16};
        with_element!($element, $T => $body; F32 f32, Bf16 bf16, F16 f16, F64 f64, E4m3 F8E4M3, E5m2 F8E5M2,
            I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64)
    }};
    ($element:expr, $T:ident => $body:expr; $($variant:ident $type:ty),*) => {
        match $element {
            $(symfuse_kernels::ElementType::$variant => {
                type $T = $type;
                $body
            })*
            other => Err(symfuse_host::Error::Unsupported(format!("this call takes no {}; use another type", other.name()))),
        }
    };
}

pub(crate) use with_element;
