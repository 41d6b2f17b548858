"""Tokens for a mixture of experts, and what plain PyTorch makes of them. All sums are exact."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranks import small_integers
from symfuse import Communicator, Moe, Received

MAX_TOKENS, HIDDEN, EXPERTS, TOP_K = 5, 20, 11, 3
LAYOUTS = ["by_expert", "by_rank"]


class Batch(NamedTuple):
    tokens: Tensor
    ids: Tensor
    weights: Tensor

    def on(self, comm: Communicator) -> "Batch":
        return Batch(*(tensor.to(comm.device, copy=True) for tensor in self))


def new_moe(comm: Communicator, layout: str, **options: Any) -> Moe:
    usual = {"max_tokens": MAX_TOKENS, "hidden": HIDDEN, "experts": EXPERTS, "top_k": TOP_K, "layout": layout}
    settings: dict[str, Any] = {**usual, "alignment": 4 if layout == "by_expert" else 1, **options}
    return comm.moe(**settings)


def batch(seed: int, count: int, dtype: torch.dtype = torch.bfloat16, experts: int = EXPERTS) -> Batch:
    """Its tokens pick among the first `experts`, and drop about one route in four."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.rand(count, experts, generator=generator).argsort(1)[:, :TOP_K].contiguous()
    ids.masked_fill_(torch.rand(count, TOP_K, generator=generator) < 0.25, -1)
    return Batch(small_integers(seed, (count, HIDDEN), dtype), ids, small_integers(seed + 1, (count, TOP_K)) + 1)


def uneven_batch(rank: int, dtype: torch.dtype = torch.bfloat16, experts: int = EXPERTS) -> Batch:
    return batch(rank, [MAX_TOKENS, 0, 3, 1][rank % 4], dtype, experts)


def with_gradients(own: Batch) -> Batch:
    return Batch(own.tokens.detach().requires_grad_(), own.ids, own.weights.detach().requires_grad_())


def factors(ids: Tensor) -> Tensor:
    """Each expert multiplies by a number of its own."""
    return (ids % 4 + 1) * (ids >= 0)


def expected_sums(tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return (tokens * (weights * factors(ids)).sum(1, keepdim=True)).to(tokens.dtype)


def experts_of_rows(received: Received) -> Tensor:
    """By expert. Beyond the last offset it is one more than the last expert."""
    places = torch.arange(received.rows.shape[0], device=received.rows.device)
    return (places[:, None] >= received.offsets[1:]).sum(1)


def expert_results(moe: Moe, received: Received) -> Tensor:
    rows, first = received.rows, moe.local_experts.start
    if moe.layout == "by_expert":
        return (rows * factors(first + experts_of_rows(received))[:, None]).to(rows.dtype)
    assert received.weights is not None
    return expected_sums(rows, (first + received.ids).masked_fill(received.ids < 0, -1), received.weights)


def layer(moe: Moe, own: Batch, **options: Any) -> Tensor:
    received = moe.dispatch(*own, **options)
    return moe.combine(expert_results(moe, received), received)


def split_layer(moe: Moe, own: Batch, **options: Any) -> Tensor:
    """It writes over what it has sent, before it receives."""
    tokens = own.tokens.clone()
    dispatch = moe.send_tokens(tokens, own.ids, own.weights, **options)
    tokens.mul_(7)
    received = dispatch.receive()
    results = expert_results(moe, received)
    combine = moe.send_results(results, received)
    results.mul_(7)
    return combine.receive()
