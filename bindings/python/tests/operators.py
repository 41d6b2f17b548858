"""Checks of the operators that need an interpreter to themselves, as PyTorch's tracing is not made for threads."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ranks import assert_same, small_integers
from symfuse import Communicator, Kernels

REDUCING, ROOTED = ["all_reduce", "reduce", "reduce_scatter"], ["broadcast", "reduce", "gather", "scatter"]
DIFFERENTIABLE = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


def samples(comm: Communicator, kernels: Kernels) -> Iterator[tuple[str, tuple[Any, ...], dict[str, Any]]]:
    name = comm._rank.name

    def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return small_integers(comm.rank, shape, dtype).to(comm.device)

    for collective in DIFFERENTIABLE + ROOTED:
        options: dict[str, Any] = {"reduction": "sum"} if collective in REDUCING else {}
        options |= {"root": 0} if collective in ROOTED else {}
        input = tensor(5, 2 * comm.size).t()
        out = torch.zeros_like(getattr(torch.ops.symfuse, collective)(input, name, **options))
        yield collective, (input.clone().requires_grad_(collective in DIFFERENTIABLE), name), options
        yield f"{collective}_out", (input, out, name, None), options
        yield f"{collective}_", (input, name, None), options

    norm = (tensor(3, 16, dtype=torch.bfloat16), tensor(3, 16, dtype=torch.bfloat16), tensor(16))
    yield "rms_norm_", (*norm, True, 1e-6, 1.0, name, None), {}
    outputs = (torch.zeros_like(norm[0]), None, None)
    yield "rms_norm_out", (*norm, *outputs, True, 1e-6, 1.0, "unquantised", 1.0, name, None), {}
    number, recv = comm.load(kernels, "scaled_sum", read_only="send")._number, tensor(8, dtype=torch.bfloat16)
    yield "launch", ([tensor(8)], [recv], [8, 1], [0.5], [1, 1, 1, 32, 1, 1, 0], number, name, None), {}
    yield "end_turn", (tensor(1),), {}
    yield "begin_turn", (name,), {}


def opcheck_all(comm: Communicator, kernels: Kernels) -> None:
    checked = set()
    for name, arguments, options in samples(comm, kernels):
        torch.library.opcheck(getattr(torch.ops.symfuse, name).default, arguments, options)
        checked.add(f"symfuse::{name}")
    assert checked == {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("symfuse::")}


def every_kind_of_call(comm: Communicator, kernels: Kernels) -> Callable[[Tensor], list[Tensor]]:
    """Ranks use different results, so a compiler that dropped or moved a call would do so on only some."""
    scaled_sum = comm.load(kernels, "scaled_sum", read_only="send")

    def calls(input: Tensor) -> list[Tensor]:
        halves, data = input.new_empty(input.shape, dtype=torch.bfloat16), input.clone()
        results = [comm.all_gather(input), comm.all_reduce_(data, torch.distributed.ReduceOp.MAX)]
        comm.broadcast(input, out=torch.empty_like(input))
        results += [reduced] if (reduced := comm.reduce(input, root=0)) is not None else []
        scaled_sum[1, 32](input, halves, input.numel(), 0.5, 1)
        residual = halves.clone()
        values, scales = comm.all_reduce_rms_norm_fp8(halves, residual, input[0], 1e-6, "group")
        assert scales is not None
        results += [values, scales, residual, comm.all_reduce_rms_norm_(halves, None, input[1], 1e-6)]
        results += [comm.all_to_all(input.t().contiguous().t()), comm.reduce_scatter(data, "avg")]
        return results[:: -1 if comm.rank % 2 else 2]

    return calls


def check_compiled(comm: Communicator, kernels: Kernels, **options: Any) -> None:
    calls = every_kind_of_call(comm, kernels)
    compiled = torch.compile(calls, fullgraph=True, **options)
    # The second length makes it dynamic.
    for turn, rows in enumerate([2, 2, 2, 4, 6]):
        input = small_integers(10 * turn + comm.rank, (rows * comm.size, 16)).to(comm.device)
        for found, expected in zip(compiled(input), calls(input), strict=True):
            assert_same(found, expected)


class SummedBackward(torch.autograd.Function):
    """The way into a tensor-parallel layer."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, comm: Communicator) -> Tensor:
        ctx.comm = comm
        return input.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.comm.all_reduce(gradient), None


def check_compiled_gradient(comm: Communicator, **options: Any) -> None:
    def loss(input: Tensor) -> Tensor:
        comm.all_reduce(input)
        input = SummedBackward.apply(input, comm)  # type: ignore[no-untyped-call]
        return comm.reduce_scatter(comm.all_to_all(comm.all_reduce(comm.all_gather(input))))

    input = small_integers(comm.rank, (2, 3)).to(comm.device).requires_grad_()
    found, expected = (
        torch.autograd.grad(function(input), input, input.detach())[0]
        for function in (torch.compile(loss, fullgraph=True, **options), loss)
    )
    assert_same(found, expected)
