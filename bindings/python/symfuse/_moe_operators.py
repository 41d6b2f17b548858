"""Dispatch and combine as operators.

The second half of a split call is the whole call's operator with `is_sent`. It takes what was sent only for its shapes
and its gradient. A `link` is never read, and only ties the call into autograd's graph.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse._moe_plan import Plan, find_plan, kind_of
from symfuse._operators import TURN, Operator
from symfuse._tensors import packed, span, write_back

# The rows, their scales, weights and labels, the offsets and the counts. A label is a row's ids, or its origin.
Delivery: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _packed(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else packed(tensor) for tensor in tensors]


def _spans(tensors: Sequence[Tensor | None]) -> list[tuple[int, int] | None]:
    return [None if tensor is None else span(tensor) for tensor in tensors]


def _move_tokens(
    plan: Plan, tokens: Tensor, ids: Tensor, quantises: bool, buffers: Sequence[Tensor | None], scales: Tensor | None
) -> None:
    call = (kind_of(tokens, ids), quantises, 0 if scales is None else scales.shape[1])
    plan.rank.native.dispatch(plan.number, call, _spans(buffers), plan.rank.stream())


def _check_send_tokens(
    tokens: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor | None, quantises: bool, moe: str, comm: str
) -> None:
    find_plan(moe, comm).check_tokens(tokens, scales, ids, weights, quantises)


def _send_tokens(
    tokens: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor | None, quantises: bool, moe: str, comm: str
) -> None:
    plan = find_plan(moe, comm)
    with plan.rank.refusing(plan.number):
        plan.check_tokens(tokens, scales, ids, weights, quantises)
        sent = _packed([tokens, scales, ids, weights])
    _move_tokens(plan, tokens, ids, quantises, [*sent, *[None] * 6], scales)


def _new_delivery(
    tokens: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    weights: Tensor | None,
    link: Tensor | None,
    quantises: bool,
    rows: int,
    clears: bool,
    is_sent: bool,
    moe: str,
    comm: str,
) -> Delivery:
    """What the call does not have is empty. With `clears`, a row that no token fills is zero, and its origin is -1."""
    plan = find_plan(moe, comm)
    plan.check_tokens(tokens, scales, ids, weights, quantises)
    dtype, row_scales = plan.arrival(tokens, scales, quantises)
    new = tokens.new_zeros if clears else tokens.new_empty
    routes, experts = ((rows,), plan.local_experts) if plan.is_by_expert else ((rows, plan.top_k), 0)
    labels = ids.new_empty(routes, dtype=torch.int32)
    return (
        new((rows, tokens.shape[1]), dtype=dtype),
        new((rows, row_scales), dtype=torch.float32),
        new((0,) if weights is None else routes, dtype=torch.float32),
        labels.fill_(-1) if clears and plan.is_by_expert else labels,
        labels.new_empty(experts + plan.is_by_expert),
        labels.new_empty(experts),
    )


def _dispatch(*arguments: Any) -> Delivery:
    tokens, scales, ids, weights, _, quantises, _, _, is_sent, moe, comm = arguments
    plan = find_plan(moe, comm)
    with plan.rank.refusing(plan.number, unless=is_sent):
        rows, row_scales, row_weights, labels, offsets, counts = delivery = _new_delivery(*arguments)
        sent = _packed([None] * 4 if is_sent else [tokens, scales, ids, weights])
    received = [rows, row_scales if row_scales.shape[1] else None, None if weights is None else row_weights, labels]
    groups = (offsets, counts) if plan.is_by_expert else (None, None)
    _move_tokens(plan, tokens, ids, quantises, [*sent, *received, *groups], scales)
    return delivery


def _check_dispatch_out(*arguments: Any) -> None:
    tokens, scales, ids, weights, rows, row_scales, row_weights, row_ids, quantises, _, moe, comm, _ = arguments
    plan = find_plan(moe, comm)
    plan.check_tokens(tokens, scales, ids, weights, quantises)
    dtype, scale_count = plan.arrival(tokens, scales, quantises)
    for name, tensor, is_needed, wanted, width in (
        ("out.rows", rows, True, dtype, tokens.shape[1]),
        ("out.scales", row_scales, scale_count > 0, torch.float32, scale_count),
        ("out.weights", row_weights, weights is not None, torch.float32, plan.top_k),
        ("out.ids", row_ids, True, torch.int32, plan.top_k),
    ):
        if is_needed:
            check.is_tensor(name, tensor)
            check.writable(plan.rank, name, tensor)
            check.dtype_among(name, tensor, wanted)
            check.shaped(name, tensor, (rows.shape[0], width))


def _dispatch_out(*arguments: Any) -> None:
    tokens, scales, ids, weights, *outputs, quantises, is_sent, moe, comm, _ = arguments
    plan = find_plan(moe, comm)
    with plan.rank.refusing(plan.number, unless=is_sent):
        _check_dispatch_out(*arguments)
        sent = _packed([None] * 4 if is_sent else [tokens, scales, ids, weights])
        # Rows that no token fills keep their contents.
        received = _packed(outputs)
    _move_tokens(plan, tokens, ids, quantises, [*sent, *received, None, None], scales)
    for output, written in zip(outputs, received, strict=True):
        write_back(output, written)


def _check_send_results(results: Tensor, labels: Tensor, offsets: Tensor | None, moe: str, comm: str) -> None:
    find_plan(moe, comm).check_results(results, labels, offsets)


def _send_results(results: Tensor, labels: Tensor, offsets: Tensor | None, moe: str, comm: str) -> None:
    plan = find_plan(moe, comm)
    with plan.rank.refusing(plan.number):
        plan.check_results(results, labels, offsets)
        sent = _packed([results, labels, offsets])
    plan.rank.native.combine(plan.number, kind_of(results, None), _spans([*sent, None, None, None]), plan.rank.stream())


def _new_sums(*arguments: Any) -> Tensor:
    results, labels, offsets, ids, weights, *_, moe, comm = arguments
    plan = find_plan(moe, comm)
    plan.check_results(results, labels, offsets)
    plan.check_routes(ids, weights)
    sums: Tensor = results.new_empty((ids.shape[0], results.shape[1]))
    return sums


def _combine(*arguments: Any) -> Tensor:
    results, labels, offsets, ids, weights, *_, is_sent, moe, comm = arguments
    plan = find_plan(moe, comm)
    with plan.rank.refusing(plan.number, unless=is_sent):
        sums = _new_sums(*arguments)
        buffers = _packed([*([None] * 3 if is_sent else [results, labels, offsets]), ids, weights, sums])
    plan.rank.native.combine(plan.number, kind_of(results, ids), _spans(buffers), plan.rank.stream())
    return sums


_TOKENS = "Tensor tokens, Tensor? scales, Tensor ids, Tensor? weights"
_RESULTS = "Tensor results, Tensor labels, Tensor? offsets"
SEND_TOKENS = Operator(
    f"moe_send_tokens({_TOKENS}, bool quantises, str moe, str comm) -> ()", _send_tokens, _check_send_tokens
)
DISPATCH = Operator(
    f"moe_dispatch({_TOKENS}, Tensor? link, bool quantises, SymInt rows, bool clears, bool is_sent, str moe, "
    "str comm) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _dispatch,
    _new_delivery,
)
DISPATCH_OUT = Operator(
    f"moe_dispatch_out({_TOKENS}, Tensor(a!) rows, Tensor(b!)? row_scales, Tensor(c!)? row_weights, "
    f"Tensor(d!) row_ids, bool quantises, bool is_sent, str moe, str comm, {TURN}) -> ()",
    _dispatch_out,
    _check_dispatch_out,
)
SEND_RESULTS = Operator(f"moe_send_results({_RESULTS}, str moe, str comm) -> ()", _send_results, _check_send_results)
# `row_weights` are the `weights` as the dispatch gave them. They take the gradient, which that brings home.
COMBINE = Operator(
    f"moe_combine({_RESULTS}, Tensor ids, Tensor? weights, Tensor? row_weights, Tensor? link, bool is_sent, str moe, "
    "str comm) -> Tensor",
    _combine,
    _new_sums,
)
