"""The fused RMSNorm: `rms_norm_out`, and `rms_norm_` in place. With `sums`, they start with an all-reduce."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse._operators import TURN, Operator
from symfuse._rank import Rank, find
from symfuse._tensors import packed, packed_room, span, write_back

Scale: TypeAlias = float | Tensor | Literal["token", "group"]

_GROUP = 128
# The output's forms, as the native module numbers them.
_FORMS = {"in_place": 0, "unquantised": 1, "static": 2, "device": 3, "token": 4, "group": 5}


def _scales_shape(input: Tensor, form: str) -> tuple[int, ...]:
    return (*input.shape[:-1], 1 if form == "token" else (input.shape[-1] + _GROUP - 1) // _GROUP)


def _check_in_place(
    input: Tensor, residual: Tensor | None, weight: Tensor, comm: str, turn: object, **options: object
) -> None:
    rank = find(comm)
    _check_inputs(rank, input, residual, weight)
    check.writable(rank, "input", input)


def _check_out(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    out: Tensor,
    scale: Tensor | None,
    scales: Tensor | None,
    comm: str,
    turn: object,
    *,
    form: str,
    **options: object,
) -> None:
    rank = find(comm)
    _check_inputs(rank, input, residual, weight)
    check.writable(rank, "out", out)
    check.dtype_among("out", out, input.dtype if form == "unquantised" else torch.float8_e4m3fn)
    check.shaped("out", out, input.shape)
    if scale is not None:
        check.readable(rank, "scale", scale)
        check.dtype_among("scale", scale, torch.float32)
        check.shaped("scale", scale, (1,) * scale.dim())
    if scales is not None:
        check.writable(rank, "scales", scales)
        check.dtype_among("scales", scales, torch.float32)
        check.shaped("scales", scales, _scales_shape(input, form))


def _check_inputs(rank: Rank, input: Tensor, residual: Tensor | None, weight: Tensor) -> None:
    for name, tensor in ("input", input), ("weight", weight):
        check.readable(rank, name, tensor)
        check.without_gradient(name, tensor)
    check.dtype_among("input", input, torch.float16, torch.bfloat16)
    check.dtype_among("weight", weight, input.dtype, torch.float32)
    _check_has_tokens(input)
    check.shaped("weight", weight, input.shape[-1:])
    if residual is not None:
        check.writable(rank, "residual", residual)
        check.dtype_among("residual", residual, input.dtype)
        check.shaped("residual", residual, input.shape)


def _check_has_tokens(input: Tensor) -> None:
    if input.dim() == 0:
        raise ValueError("`input` has no dimension; its last one must be a token's elements")


def _run(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    out: Tensor | None,
    scale: Tensor | None,
    scales: Tensor | None,
    comm: str,
    turn: object,
    *,
    sums: bool,
    eps: float,
    weight_bias: float,
    form: str = "in_place",
    static_scale: float = 1.0,
) -> None:
    rank = find(comm)
    try:
        if out is None:
            _check_in_place(input, residual, weight, comm, turn)
        else:
            _check_out(input, residual, weight, out, scale, scales, comm, turn, form=form)
        read = [None if tensor is None else packed(tensor) for tensor in (input, residual, weight, scale)]
        rooms = [None if tensor is None else packed_room(tensor) for tensor in (out, scales)]
        kinds = (sums, input.dtype is torch.bfloat16, weight.dtype is torch.float32, residual is not None)
        norm = (kinds, _FORMS[form], (eps, weight_bias, static_scale))
    except BaseException:
        if sums:
            rank.refuse()
        raise
    buffers = (*read[:3], rooms[0], read[3] if form == "device" else rooms[1])
    rank.native.norm(norm, [span(buffer) for buffer in buffers], rank.stream())
    written = (input, read[0]) if out is None else (out, rooms[0])
    for tensor, buffer in written, (residual, read[1]), (scales, rooms[1]):
        if tensor is not None and buffer is not None:
            write_back(tensor, buffer)


def _run_in_place(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    comm: str,
    turn: object,
    *,
    sums: bool,
    eps: float,
    weight_bias: float,
) -> None:
    _run(input, residual, weight, None, None, None, comm, turn, sums=sums, eps=eps, weight_bias=weight_bias)


_OPTIONS = "bool sums, float eps, float weight_bias"
_storing = Operator(
    "rms_norm_out(Tensor input, Tensor(a!)? residual, Tensor weight, Tensor(b!) out, Tensor? scale, "
    f"Tensor(c!)? scales, str comm, {TURN}, *, {_OPTIONS}, str form, float static_scale) -> ()",
    _run,
    _check_out,
)
_updating = Operator(
    f"rms_norm_(Tensor(a!) input, Tensor(b!)? residual, Tensor weight, str comm, {TURN}, *, {_OPTIONS}) -> ()",
    _run_in_place,
    _check_in_place,
)


def _check_types(input: object, residual: object, weight: object, eps: object, weight_bias: object) -> None:
    """Refuses what the dispatcher would, which could not tell the peers."""
    check.is_tensor("input", input)
    if residual is not None:
        check.is_tensor("residual", residual)
    check.is_tensor("weight", weight)
    check.of_type("eps", eps, check.NUMBERS, "a float")
    check.of_type("weight_bias", weight_bias, check.NUMBERS, "a float")


def _form_of(scale: Scale) -> str:
    if isinstance(scale, str):
        if scale not in ("token", "group"):
            raise ValueError(f"`scale` is {scale!r}; pass 'token', 'group', a float or a tensor")
        return scale
    if isinstance(scale, Tensor):
        check.is_tensor("scale", scale)
        return "device"
    check.of_type("scale", scale, check.NUMBERS, "'token', 'group', a float or a tensor")
    return "static"


def call(
    rank: Rank,
    sums: bool,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    weight_bias: float,
    out: Tensor | None,
    *,
    quantises: bool = False,
    scale: Scale = 1.0,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the scales if it has chosen them."""
    try:
        _check_types(input, residual, weight, eps, weight_bias)
        check.readable(rank, "input", input)
        _check_has_tokens(input)
        form = _form_of(scale) if quantises else "unquantised"
        if out is None:
            dtype = torch.float8_e4m3fn if quantises else None
            out = torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)
        else:
            check.is_tensor("out", out)
        scales = input.new_empty(_scales_shape(input, form), dtype=torch.float32) if isinstance(scale, str) else None
    except Exception:
        if sums:
            rank.refuse()
        raise
    tensors = (input, residual, weight, out, scale if form == "device" else None, scales)
    static_scale = scale if form == "static" else 1.0
    _storing.call_in_turn(
        rank, tensors, *tensors, sums=sums, eps=eps, weight_bias=weight_bias, form=form, static_scale=static_scale
    )
    return out, scales


def call_in_place(
    rank: Rank, sums: bool, input: Tensor, residual: Tensor | None, weight: Tensor, eps: float, weight_bias: float
) -> Tensor:
    try:
        _check_types(input, residual, weight, eps, weight_bias)
    except Exception:
        if sums:
            rank.refuse()
        raise
    tensors = (input, residual, weight)
    _updating.call_in_turn(rank, tensors, *tensors, sums=sums, eps=eps, weight_bias=weight_bias)
    return input
