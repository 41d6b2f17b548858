"""Each rank's backward pass gives its part of the gradient of the sum of all ranks' losses."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad

import symfuse
from operators import SummedBackward
from ranks import Ranks, normal
from symfuse import Communicator

CALLS = [
    ("all_reduce", "sum"),
    ("all_reduce", "avg"),
    ("all_gather", None),
    ("reduce_scatter", "sum"),
    ("reduce_scatter", "avg"),
    ("all_to_all", None),
]


def as_one_function(ranks: Ranks, name: str, op: str | None) -> Any:
    """From all ranks' inputs to all their outputs, as `gradcheck` needs it."""

    def collective(comm: Communicator, input: Tensor) -> Tensor:
        result: Tensor = getattr(comm, name)(input.to(comm.device), *[op] if op else [])
        return result.cpu()

    class AllRanks(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, inputs: Tensor) -> Tensor:
            ctx.inputs = inputs.detach()
            return torch.stack(ranks.run(lambda comm: collective(comm, ctx.inputs[comm.rank])))

        @staticmethod
        def backward(ctx: Any, gradients: Tensor) -> Tensor:
            @torch.enable_grad()
            def differentiate(comm: Communicator) -> Tensor:
                input = ctx.inputs[comm.rank].clone().requires_grad_()
                return torch.autograd.grad(collective(comm, input), input, gradients[comm.rank])[0]

            return torch.stack(ranks.run(differentiate))

    return AllRanks.apply


@pytest.mark.parametrize(("name", "op"), CALLS)
def test_gradcheck(ranks: Ranks, name: str, op: str | None) -> None:
    shape = (ranks.size,) if name == "all_gather" else (ranks.size, ranks.size, 2)
    inputs = normal(0, shape, torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(as_one_function(ranks, name, op), inputs, fast_mode=True)


def test_a_gradient_has_a_gradient(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        input = torch.ones((), device=comm.device, requires_grad=True)
        (first,) = torch.autograd.grad(comm.all_reduce(input) ** 2, input, create_graph=True)
        (second,) = torch.autograd.grad(first, input)
        assert (first.item(), second.item()) == (2 * comm.size**2, 2 * comm.size**2)

    ranks.run(check)


def test_a_backward_pass_of_your_own_may_get_zeros_that_have_no_memory(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        leaf = torch.ones(4, device=comm.device, requires_grad=True)
        SummedBackward.apply(leaf, comm).sgn().sum().backward()  # type: ignore[no-untyped-call]
        assert leaf.grad is not None and leaf.grad.tolist() == [0] * 4

    ranks.run(check)


def test_no_gradient_is_ever_wrong_or_missing_in_silence(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        leaf = torch.ones(4, device=comm.device, requires_grad=True)
        for result in comm.all_reduce(leaf, "max"), comm.broadcast(leaf):
            with pytest.raises(NotImplementedError, match="has no gradient"):
                result.sum().backward()
        with pytest.raises(ValueError, match="`input` requires a gradient"):
            comm.all_reduce_(leaf * 2)
        with pytest.raises(ValueError, match="`input` requires a gradient"):
            comm.all_reduce(leaf, out=torch.empty_like(leaf))
        with pytest.raises(ValueError, match="`weight` requires a gradient"):
            comm.all_reduce_rms_norm(leaf.detach().half(), None, leaf, 1e-6)

        saved = leaf.exp()
        with torch.no_grad():
            comm.all_reduce_(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()

    ranks.run(check)


def test_a_tangent_is_refused() -> None:
    with pytest.raises(NotImplementedError, match="`input` has a tangent"), forward_ad.dual_level():
        symfuse.simulate(2, lambda comm: comm.all_reduce(forward_ad.make_dual(torch.ones(4), torch.ones(4))))
