"""The gradients of a mixture of experts, also where the ranks' graphs differ, and a sharded Mixtral block."""

from contextlib import nullcontext
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import mixtral
from ranks import Ranks, assert_same, normal, small_integers
from routed import (
    HIDDEN,
    LAYOUTS,
    TOP_K,
    Batch,
    expected_sums,
    expert_results,
    layer,
    new_moe,
    split_layer,
    uneven_batch,
    with_gradients,
)
from symfuse import Communicator


def assert_same_gradients(found: Batch, expected: Batch) -> None:
    for ours, theirs in (found.tokens, expected.tokens), (found.weights, expected.weights):
        assert theirs.grad is not None
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_and_weights_get_their_gradients(ranks: Ranks, layout: str) -> None:
    def check(comm: Communicator) -> None:
        moe, own = new_moe(comm, layout, dtype=torch.float32), uneven_batch(comm.rank, torch.float32).on(comm)
        of_sums = small_integers(10 + comm.rank, own.tokens.shape).to(comm.device)
        expected = with_gradients(own)
        expected_sums(*expected).backward(of_sums)
        for call in layer, split_layer:
            found = with_gradients(own)
            call(moe, found).backward(of_sums)
            assert_same_gradients(found, expected)

        found, expected = with_gradients(own), with_gradients(own)
        for leaves, sums in (found, layer(moe, found)), (expected, expected_sums(*expected)):
            first = torch.autograd.grad(sums.square().sum(), (leaves.tokens, leaves.weights), create_graph=True)
            (first[0].sum() + first[1].sum()).backward()
        assert_same_gradients(found, expected)

    ranks.run(check)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_that_no_token_fills_reach_no_gradient(ranks: Ranks, layout: str) -> None:
    def check(comm: Communicator) -> None:
        moe, own = new_moe(comm, layout), uneven_batch(comm.rank).on(comm)
        found, expected = with_gradients(own), with_gradients(own)
        received = moe.dispatch(*found)
        assert received.weights is not None
        is_unused = received.origins < 0 if layout == "by_expert" else received.ids < 0
        is_unfilled = is_unused.view(len(is_unused), -1).all(1, keepdim=True)
        assert is_unfilled.any() and not (received.rows * is_unfilled).any()
        assert not (received.weights * is_unused).any()

        received.rows.register_hook(lambda gradient: gradient.masked_fill(is_unfilled, torch.nan))
        received.weights.register_hook(lambda gradient: gradient.masked_fill(is_unused, torch.nan))
        poison = torch.zeros_like(received.rows).masked_fill(is_unfilled, torch.nan).requires_grad_()
        moe.combine(expert_results(moe, received) + poison, received).sum().backward()
        expected_sums(*expected).sum().backward()
        assert_same_gradients(found, expected)
        assert poison.grad is not None and not (poison.grad * is_unfilled).any()

    ranks.run(check)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_may_differ_in_what_requires_a_gradient(ranks: Ranks, layout: str) -> None:
    """Rank 1 has no token and no leaf. The last rank's experts get no row, so its results are a constant."""

    def check(comm: Communicator) -> None:
        moe, own = new_moe(comm, layout), uneven_batch(comm.rank, experts=TOP_K).on(comm)
        found, expected = own if comm.rank == 1 else with_gradients(own), with_gradients(own)
        received = moe.dispatch(*found)
        has_rows = moe.local_experts.start < TOP_K
        results = expert_results(moe, received) if has_rows else received.rows.new_empty(moe.max_rows, HIDDEN)
        moe.combine(results, received).sum().backward()
        if comm.rank != 1:
            expected_sums(*expected).sum().backward()
            assert_same_gradients(found, expected)

    ranks.run(check)


def test_a_dispatch_that_has_no_gradient_refuses_to_lose_one(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        moe, own = new_moe(comm, "by_rank"), uneven_batch(0).on(comm)
        out, leaves = moe.buffers(), with_gradients(own)
        with pytest.raises(ValueError, match="`tokens` requires a gradient, and a quantised dispatch has none"):
            moe.dispatch(*leaves, quantise=True)
        with pytest.raises(ValueError, match="`weights` requires a gradient, and a dispatch with `out` has none"):
            moe.send_tokens(own.tokens, own.ids, leaves.weights, out=out)

        # The experts can still be trained.
        received = moe.dispatch(*own, quantise=True)
        results = torch.ones_like(out.rows, requires_grad=True)
        moe.combine(results, received).sum().backward()
        assert_same(results.grad, (received.ids >= 0).any(1, keepdim=True).to(results.dtype).expand_as(results))

    ranks.run(check)


class AloneOnTheGpu(TorchDispatchMode):
    """cuBLAS loads a kernel on its first use, which waits for the whole GPU. So no rank may then wait in a call."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.comm = comm

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function.namespace != "symfuse":
            return function(*arguments, **options or {})
        self.comm.barrier()
        outputs = function(*arguments, **options or {})
        self.comm.synchronize()
        self.comm.barrier()
        return outputs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sharded_mixtral_block_has_the_unsharded_output_and_gradients(ranks: Ranks, layout: str) -> None:
    block, counts = mixtral.random_block(), [[7, 0, 4, 1][rank % 4] for rank in range(ranks.size)]
    tokens, of_output = (normal(seed, (sum(counts), block.gate.weight.shape[1])) for seed in (1, 2))
    output = block(tokens.requires_grad_()[None])[0]
    output.backward(of_output)

    def sharded(comm: Communicator) -> list[Tensor]:
        shard = mixtral.shard(block, comm, max(counts), layout)
        own, of_own = (it.detach().split(counts)[comm.rank].to(comm.device) for it in (tokens, of_output))
        with AloneOnTheGpu(comm) if ranks.is_gpu else nullcontext():
            found = shard(own.requires_grad_())
            found.backward(of_own)
        results: list[Any] = [found, own.grad, shard.gate_up.grad, shard.down.grad, shard.router.grad]
        return [result.detach().cpu() for result in results]

    *parts, of_routers = zip(*ranks.run(sharded), strict=True)
    expected = [output, tokens.grad, block.experts.gate_up_proj.grad, block.experts.down_proj.grad]
    torch.testing.assert_close([torch.cat(part) for part in parts], expected)
    torch.testing.assert_close(sum(of_routers), block.gate.weight.grad)


def test_the_example_runs(capsys: pytest.CaptureFixture[str]) -> None:
    mixtral.main(["--simulate", "2"])
    assert capsys.readouterr().out.count("has the unsharded block's output") == 2
