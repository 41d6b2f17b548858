//! NCCL's numbers for types and operators.

use std::ffi::c_int;

use symfuse_kernels::ElementType::{self, *};
use symfuse_kernels::ReduceOp::{self, *};

/// NCCL has no 16-bit integers.
const ELEMENTS: [ElementType; 12] = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, E4m3, E5m2];
const OPERATORS: [ReduceOp; 5] = [Sum, Product, Max, Min, Average];

/// The element that an `ncclDataType_t` names.
pub fn nccl_element(data_type: c_int) -> Option<ElementType> {
    ELEMENTS.get(usize::try_from(data_type).ok()?).copied()
}

/// The operator that an `ncclRedOp_t` names, if it is a built-in one.
pub fn nccl_operator(op: c_int) -> Option<ReduceOp> {
    OPERATORS.get(usize::try_from(op).ok()?).copied()
}

pub(super) fn data_type(element: ElementType) -> Option<c_int> {
    ELEMENTS.iter().position(|&known| known == element).map(|code| code as c_int)
}

/// The `ncclDataType_t` and the `ncclRedOp_t`.
pub(super) fn of(element: ElementType, op: ReduceOp) -> Option<(c_int, c_int)> {
    Some((data_type(element)?, OPERATORS.iter().position(|&known| known == op)? as c_int))
}
