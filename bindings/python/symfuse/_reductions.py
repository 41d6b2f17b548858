"""PyTorch's dtypes and reductions, as the native module's elements and operators."""

from functools import cache
from typing import Literal, TypeAlias

import torch
from torch.distributed import ReduceOp

from symfuse._tensors import DTYPES

Op: TypeAlias = Literal["sum", "product", "min", "max", "avg"] | ReduceOp | ReduceOp.RedOpType

# In the native module's order.
_OPERATORS = ["sum", "product", "min", "max", "avg"]
_OF_BOOLS = {"sum": "max", "product": "min", "min": "min", "max": "max"}


def name_of(op: Op) -> str:
    if isinstance(op, str):
        return op
    kind = op.op if type(op) is ReduceOp else op  # type: ignore[attr-defined]
    if type(kind) is not ReduceOp.RedOpType:
        raise TypeError(f"`op` is {op!r}; pass one of {_OPERATORS}, or the `ReduceOp` of that name")
    return kind.name.lower()


@cache
def element_and_operator(dtype: torch.dtype, op: str | None) -> tuple[int, int]:
    """Their numbers. With no `op` the elements are only copied."""
    element, operator = dtype.to_real() if dtype.is_complex else dtype, op or "sum"
    if op is not None and op not in _OPERATORS:
        raise ValueError(f"`op` is {op!r}; pass one of {_OPERATORS}")
    if dtype is torch.bool and operator in _OF_BOOLS:
        element, operator = torch.uint8, _OF_BOOLS[operator]
    elif op is None and element not in DTYPES.values():
        element = torch.uint8
    if element not in DTYPES.values() or (dtype.is_complex and operator not in ("sum", "avg")):
        raise TypeError(f"`input` is of {dtype}, which has no {op!r}; convert it first")
    return list(DTYPES.values()).index(element), _OPERATORS.index(operator)
