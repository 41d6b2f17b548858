"""The fused RMSNorm: `rms_norm_out`, and `rms_norm_` in place. With `sums`, they start with an all-reduce."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse._operators import TURN, Operator
from symfuse._rank import Rank, find
from symfuse._tensors import SCALE_GROUP, packed, packed_room, span, write_back

Scale: TypeAlias = float | Tensor | Literal["token", "group"]

# The output's forms, as the native module numbers them.
_FORMS = {"in_place": 0, "unquantised": 1, "static": 2, "device": 3, "token": 4, "group": 5}


def _scales_shape(input: Tensor, form: str) -> tuple[int, ...]:
    _check_has_tokens(input)
    return (*input.shape[:-1], 1 if form == "token" else (input.shape[-1] + SCALE_GROUP - 1) // SCALE_GROUP)


def _check_inputs(rank: Rank, input: Tensor, residual: Tensor | None, weight: Tensor) -> None:
    check.readable(rank, "weight", weight)
    check.without_gradient("weight", weight)
    check.dtype_among("input", input, torch.float16, torch.bfloat16)
    check.dtype_among("weight", weight, input.dtype, torch.float32)
    _check_has_tokens(input)
    check.shaped("weight", weight, (input.shape[-1],))
    if residual is not None:
        check.writable(rank, "residual", residual)
        check.dtype_among("residual", residual, input.dtype)
        check.shaped("residual", residual, input.shape)


def _check_in_place(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    sums: bool,
    eps: float,
    weight_bias: float,
    comm: str,
    turn: object,
) -> None:
    rank = find(comm)
    check.writable(rank, "input", input)
    _check_inputs(rank, input, residual, weight)


def _check_out(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    out: Tensor,
    scale: Tensor | None,
    scales: Tensor | None,
    sums: bool,
    eps: float,
    weight_bias: float,
    form: str,
    static_scale: float,
    comm: str,
    turn: object,
) -> None:
    rank = find(comm)
    check.readable(rank, "input", input)
    check.without_gradient("input", input)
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
    sums: bool,
    eps: float,
    weight_bias: float,
    form: str,
    static_scale: float,
    comm: str,
    turn: object,
) -> None:
    rank = find(comm)
    try:
        if out is None:
            _check_in_place(input, residual, weight, sums, eps, weight_bias, comm, turn)
        else:
            _check_out(input, residual, weight, out, scale, scales, sums, eps, weight_bias, form, 1.0, comm, turn)
        summand, factors = packed(input), packed(weight)
        total = None if residual is None else packed(residual)
        normed = None if out is None else packed_room(out)
        divisors = packed(scale) if scale is not None else None if scales is None else packed_room(scales)
        kinds = (sums, input.dtype is torch.bfloat16, weight.dtype is torch.float32, residual is not None)
        norm = (kinds, _FORMS[form], (eps, weight_bias, static_scale))
    except BaseException:
        if sums:
            rank.refuse()
        raise
    rank.native.norm(norm, (span(summand), span(total), span(factors), span(normed), span(divisors)), rank.stream())
    write_back(input if out is None else None, summand)
    write_back(out, normed)
    write_back(residual, total)
    write_back(scales, divisors)


def _run_in_place(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    sums: bool,
    eps: float,
    weight_bias: float,
    comm: str,
    turn: object,
) -> None:
    _run(input, residual, weight, None, None, None, sums, eps, weight_bias, "in_place", 1.0, comm, turn)


_OPTIONS = "bool sums, float eps, float weight_bias"
_storing = Operator(
    "rms_norm_out(Tensor input, Tensor(a!)? residual, Tensor weight, Tensor(b!) out, Tensor? scale, "
    f"Tensor(c!)? scales, {_OPTIONS}, str form, float static_scale, str comm, {TURN}) -> ()",
    _run,
    _check_out,
)
_updating = Operator(
    f"rms_norm_(Tensor(a!) input, Tensor(b!)? residual, Tensor weight, {_OPTIONS}, str comm, {TURN}) -> ()",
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
    _storing.call_in_turn(rank, tensors, *tensors, sums, eps, weight_bias, form, static_scale)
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
    _updating.call_in_turn(rank, tensors, *tensors, sums, eps, weight_bias)
    return input
