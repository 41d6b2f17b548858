"""Checks of the operators that need an interpreter to themselves, as PyTorch's tracing is not made for threads."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import routed
from ranks import assert_same, small_integers
from symfuse import Communicator, Kernels, MoeBuffers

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
    yield from routed_samples(comm)
    yield "end_turn", (tensor(1),), {}
    yield "begin_turn", (name,), {}


def routed_samples(comm: Communicator) -> Iterator[tuple[str, tuple[Any, ...], dict[str, Any]]]:
    moe, (tokens, ids, weights) = routed.new_moe(comm, "by_rank"), routed.batch(comm.rank, 2).on(comm)
    names, link = (moe._name, comm._rank.name), torch.empty(0, device=comm.device, requires_grad=True)
    leaves = (tokens.clone().requires_grad_(), None, ids, weights.clone().requires_grad_(), link)
    yield "moe_dispatch", (*leaves, False, moe.max_rows, True, False, *names), {}
    received = moe.dispatch(tokens, ids, weights)
    assert received.weights is not None
    rows, row_weights = received.rows.detach(), received.weights.detach()
    outputs = (rows.clone(), None, row_weights.clone(), received.ids.clone())
    yield "moe_dispatch_out", (tokens, None, ids, weights, *outputs, False, False, *names, None), {}
    yield "moe_combine", (rows.requires_grad_(), received.ids, None, ids, None, None, link, False, *names), {}
    number, counts = comm.all_to_all_v(max_bytes=64)._number, ids.new_ones(comm.size)
    input = small_integers(comm.rank, (comm.size + 1, 4)).to(comm.device).requires_grad_()
    yield "all_to_all_v", (input, counts, link, comm.size + 2, True, number, comm._rank.name), {}


def opcheck_all(comm: Communicator, kernels: Kernels) -> None:
    # `opcheck` repeats a call, which a first half does not allow. `check_compiled_experts` has them.
    checked = {"symfuse::moe_send_tokens", "symfuse::moe_send_results"}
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


def every_routed_call(comm: Communicator, *, has_windows: bool) -> Callable[[routed.Batch], list[Tensor]]:
    by_expert, by_rank = (routed.new_moe(comm, layout) for layout in routed.LAYOUTS)
    out, exchange = by_rank.buffers(), comm.all_to_all_v(max_bytes=routed.MAX_TOKENS * routed.HIDDEN * 2)
    out = out if has_windows else MoeBuffers(*(tensor.clone() for tensor in out if tensor is not None))

    def calls(own: routed.Batch) -> list[Tensor]:
        tokens, ids, weights = own
        in_out = by_rank.dispatch(tokens.detach(), ids, weights.detach(), out=out)
        counts = (ids[:, :1] % comm.size == torch.arange(comm.size, device=ids.device)).sum(0)
        rows, row_counts = exchange(tokens, counts)
        is_filled = torch.arange(rows.shape[0], device=ids.device) < row_counts.sum()
        return [
            routed.layer(by_expert, own, max_tokens=tokens.shape[0]),
            routed.split_layer(by_rank, own),
            rows.masked_fill(~is_filled[:, None], 0),
            by_rank.combine(in_out.rows, in_out),
        ]

    return calls


def check_compiled_experts(comm: Communicator, **options: Any) -> None:
    # The compiler may put a temporary in a window's place, which an eager peer does not.
    calls = every_routed_call(comm, has_windows=False)
    compiled = torch.compile(calls, fullgraph=True, dynamic=True, **options)

    def outputs_and_gradients(function: Callable[[routed.Batch], list[Tensor]], own: routed.Batch) -> list[Any]:
        own = routed.with_gradients(own)
        outputs = function(own)
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        return [*outputs, own.tokens.grad, own.weights.grad]

    for count in 4, 2:
        own = routed.batch(10 * count + comm.rank, count).on(comm)
        torch.testing.assert_close(*(outputs_and_gradients(it, own) for it in (compiled, calls)), rtol=0, atol=0)
