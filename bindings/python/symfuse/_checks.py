"""Checks of arguments. Each names the one at fault, and works on fake tensors too."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from symfuse._rank import Rank

# The abstract types, which are slow to test for, are for NumPy's.
INTEGERS = (int, torch.SymInt, Integral)
NUMBERS = (float, int, torch.SymFloat, torch.SymInt, Real)


def of_type(name: str, value: object, types: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, types):
        raise TypeError(f"`{name}` is of type {type(value).__name__}; pass {wanted}")


def is_tensor(name: str, value: object) -> None:
    """One that the dispatcher would hand to an operator's real implementation."""
    if not isinstance(value, Tensor):
        of_type(name, value, Tensor, "a tensor")
    elif value.is_meta:
        raise ValueError(f"`{name}` is on meta, where it has no values; pass a tensor on `comm.device`")
    elif value.is_nested:
        raise TypeError(f"`{name}` is nested; pass a dense tensor")
    elif forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"`{name}` has a tangent, and there are no forward derivatives; use `backward`")


def in_range(name: str, value: object, low: int, high: int) -> int:
    of_type(name, value, INTEGERS, "an int")
    integer = cast(int, value if isinstance(value, (int, torch.SymInt)) else int(cast(int, value)))
    if not low <= integer <= high:
        raise ValueError(f"`{name}` is {integer}; it must be from {low} to {high}")
    return integer


def blocks(max_blocks: object) -> int | None:
    return None if max_blocks is None else in_range("max_blocks", max_blocks, 1, 2**32 - 1)


def readable(rank: Rank, name: str, tensor: Tensor) -> None:
    if tensor.device != rank.device:
        whose = "simulated ranks work" if rank.is_simulated else "this rank works"
        raise ValueError(
            f"`{name}` is on {tensor.device}, and {whose} on {rank.device}; move it with `.to(comm.device)`"
        )
    if tensor.layout is not torch.strided or tensor.is_quantized:
        raise TypeError(f"`{name}` is sparse or quantized; pass a dense tensor")


def writable(rank: Rank, name: str, tensor: Tensor) -> None:
    readable(rank, name, tensor)
    without_gradient(name, tensor)
    if not tensor.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"`{name}` is written, and several of its elements share their memory; clone it first")


def without_gradient(name: str, tensor: Tensor, call: str = "this call") -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"`{name}` requires a gradient, and {call} has none; use `torch.no_grad()`, or detach it")


def dtype_among(name: str, tensor: Tensor, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"`{name}` is of {tensor.dtype}; it must be of {' or '.join(map(str, dtypes))}")


def shaped(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}; it must have {tuple(shape)}")


def has_rows(name: str, tensor: Tensor, count: int, what: str) -> None:
    """Of any width but 0."""
    if tensor.dim() != 2 or tensor.shape[0] != count or tensor.shape[1] == 0:
        raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}; it must have {count} rows, one for each {what}")
