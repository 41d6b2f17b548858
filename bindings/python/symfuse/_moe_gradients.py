"""The gradients of dispatch and combine, each of which is the other.

A dispatch is deterministic, so a gradient that is sent with the same ids arrives in the same rows. Which calls a
backward pass makes never depends on which inputs require a gradient, as ranks may differ in that.
"""

from typing import Any

import torch
from torch import Tensor

from symfuse._moe_operators import COMBINE, DISPATCH, Delivery
from symfuse._moe_plan import find_plan
from symfuse._operators import LIBRARY


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Delivery) -> None:
    tokens, scales, ids, weights, _, quantises, *_, ctx.moe, ctx.comm = inputs
    ctx.has_weights, ctx.is_quantised = weights is not None, is_quantised(tokens, scales, quantises)
    ctx.save_for_backward(ids, *output[3:5])


def is_quantised(tokens: Tensor, scales: Tensor | None, quantises: bool) -> bool:
    return quantises or scales is not None or tokens.element_size() == 1


def _dispatch_backward(ctx: Any, of_rows: Tensor, _: Tensor, of_row_weights: Tensor, *__: Tensor) -> tuple[Any, ...]:
    """A combine reads no row that no token has filled, so whatever their gradients are stays behind."""
    if ctx.is_quantised:
        raise NotImplementedError("a dispatch of quantised tokens has no gradient; detach its inputs")
    plan, (ids, labels, offsets) = find_plan(ctx.moe, ctx.comm), ctx.saved_tensors

    def brought_home(rows: Tensor) -> Tensor:
        tensors = (rows, labels, offsets if plan.is_by_expert else None, ids, None, None, plan.rank.link())
        sums: Tensor = COMBINE.call(tensors, *tensors, False, ctx.moe, ctx.comm)
        return sums

    of_tokens, of_weights = brought_home(of_rows), None
    if ctx.has_weights:
        if plan.is_by_expert:
            is_other_pick = labels[:, None] % plan.top_k != torch.arange(plan.top_k, device=labels.device)
            of_weights = brought_home(of_row_weights[:, None].expand(-1, plan.top_k).masked_fill(is_other_pick, 0))
        else:
            of_weights = brought_home(of_row_weights.masked_fill(labels < 0, 0))
    return of_tokens, None, None, of_weights, *[None] * 7


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    results, _, _, ids, weights, row_weights, *_, ctx.moe, ctx.comm = inputs
    if (weights is None) != (row_weights is None):
        raise ValueError("the gradient needs the `row_weights` of the `weights`; pass both, or neither")
    ctx.rows = results.shape[0]
    ctx.save_for_backward(ids, row_weights, None if weights is None else results)


def _combine_backward(ctx: Any, of_sums: Tensor) -> tuple[Any, ...]:
    ids, row_weights, results = ctx.saved_tensors
    tensors = (of_sums, None, ids, None, find_plan(ctx.moe, ctx.comm).rank.link())
    of_results, _, _, origins, _, _ = DISPATCH.call(tensors, *tensors, False, ctx.rows, True, False, ctx.moe, ctx.comm)
    of_row_weights = None
    if row_weights is not None:
        # Where no token is, a result or a weight may be NaN.
        is_unfilled, of_terms = origins < 0, of_results.float()
        of_row_weights = (of_terms * results).sum(1).masked_fill(is_unfilled, 0)
        of_results = (of_terms * row_weights.masked_fill(is_unfilled, 0)[:, None]).to(results.dtype)
    return of_results, None, None, None, None, of_row_weights, *[None] * 4


torch.library.register_autograd(DISPATCH.registered, _dispatch_backward, setup_context=_remember_dispatch, lib=LIBRARY)
torch.library.register_autograd(COMBINE.registered, _combine_backward, setup_context=_remember_combine, lib=LIBRARY)
