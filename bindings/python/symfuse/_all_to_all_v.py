"""The all-to-all whose counts are in device memory."""

import math
from typing import Any

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse._operators import LIBRARY, Operator
from symfuse._rank import Rank, find, on_host
from symfuse._tensors import packed, span


class AllToAllV:
    """One rank's all-to-all for parts of any lengths, from `Communicator.all_to_all_v`. The host never learns them."""

    def __init__(self, rank: Rank, max_bytes: int, max_blocks: int | None) -> None:
        self._rank, self.max_bytes = rank, check.in_range("max_bytes", max_bytes, 1, 2**48)
        with on_host(rank.device, "all_to_all_v"):
            self._number = rank.native.new_all_to_all(self.max_bytes, check.blocks(max_blocks))

    def __repr__(self) -> str:
        return f"<AllToAllV: up to {self.max_bytes} bytes to each rank>"

    def __call__(self, input: Tensor, send_counts: Tensor, *, max_rows: int | None = None) -> tuple[Tensor, Tensor]:
        """Returns the rows that the ranks have sent to this one, in their order, and how many each has sent.

        In gradient mode, the rows after those are zero, and a call on floats is recorded as a `Moe`'s is.

        Args:
            input: Its first dimension is the rows. Any after those that are sent are ignored.
            send_counts: For each rank, how many of the next rows it gets, as `int32` or `int64`.
            max_rows: How many rows the result has. By default they hold `max_bytes` from each rank.
        """
        rank = self._rank
        try:
            check.is_tensor("input", input)
            check.is_tensor("send_counts", send_counts)
            if max_rows is None:
                max_rows = self.max_bytes // _row_bytes(input) * rank.size
            rows = check.in_range("max_rows", max_rows, 0, 2**48)
        except Exception:
            rank.refuse(self._number)
            raise
        tensors = (input, send_counts, rank.link() if input.is_floating_point() or input.is_complex() else None)
        result: tuple[Tensor, Tensor] = _EXCHANGE.call(
            tensors, *tensors, rows, torch.is_grad_enabled(), self._number, rank.name
        )
        return result


def _row_bytes(input: Tensor) -> int:
    if input.dim() == 0 or 0 in input.shape[1:]:
        raise ValueError(f"`input` has shape {tuple(input.shape)}; it must have rows that are not empty")
    return math.prod(input.shape[1:]) * input.element_size()


def _new_outputs(
    input: Tensor, send_counts: Tensor, link: Tensor | None, rows: int, clears: bool, number: int, comm: str
) -> tuple[Tensor, Tensor]:
    rank = find(comm)
    check.readable(rank, "input", input)
    check.readable(rank, "send_counts", send_counts)
    check.dtype_among("send_counts", send_counts, torch.int32, torch.int64)
    check.shaped("send_counts", send_counts, (rank.size,))
    new = input.new_zeros if clears else input.new_empty
    return new((rows, *input.shape[1:])), send_counts.new_empty(rank.size, dtype=torch.int32)


def _exchange(
    input: Tensor, send_counts: Tensor, link: Tensor | None, rows: int, clears: bool, number: int, comm: str
) -> tuple[Tensor, Tensor]:
    rank = find(comm)
    with rank.refusing(number):
        outputs = _new_outputs(input, send_counts, link, rows, clears, number, comm)
        call, buffers = (_row_bytes(input), send_counts.dtype is torch.int64), (packed(input), packed(send_counts))
    rank.native.all_to_all(number, call, [span(it) for it in (*buffers, *outputs)], rank.stream())
    return outputs


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rows, ctx.number, ctx.comm = inputs[0].shape[0], *inputs[-2:]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    tensors = (gradient, *ctx.saved_tensors, find(ctx.comm).link())
    return _EXCHANGE.call(tensors, *tensors, ctx.rows, True, ctx.number, ctx.comm)[0], *[None] * 6


_EXCHANGE = Operator(
    "all_to_all_v(Tensor input, Tensor send_counts, Tensor? link, SymInt rows, bool clears, int number, str comm) "
    "-> (Tensor, Tensor)",
    _exchange,
    _new_outputs,
)
torch.library.register_autograd(_EXCHANGE.registered, _backward, setup_context=_remember, lib=LIBRARY)
