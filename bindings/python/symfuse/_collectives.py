"""The eight collectives, each as three operators: `NAME`, `NAME_out`, and `NAME_` in place."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse._operators import LIBRARY, TURN, Operator
from symfuse._rank import Rank, find
from symfuse._reductions import Op, element_and_operator, name_of
from symfuse._tensors import packed, packed_room, span, write_back

Side = Literal["input", "out"]


class Collective:
    def __init__(
        self,
        number: int,
        name: str,
        *,
        reduces: bool = False,
        chunked: Sequence[Side] = (),
        root_has: Side | None = None,
    ) -> None:
        """A `chunked` side has a chunk for each rank, along its first dimension. Only the root needs what it has."""
        self.number, self.name, self.reduces, self.root_has = number, name, reduces, root_has
        self.input_is_chunked, self.out_is_chunked = "input" in chunked, "out" in chunked
        # The compiler has a keyword `op` of its own.
        keywords = ["str reduction"] * reduces + ["int root"] * (root_has is not None)
        options = ", ".join(["", "*", *keywords]) if keywords else ""
        self.returning = Operator(f"{name}(Tensor input, str comm{options}) -> Tensor", self._return, self._fake_return)
        self.storing = Operator(
            f"{name}_out(Tensor? input, Tensor(a!) out, str comm, {TURN}{options}) -> ()", self._store, self._check_out
        )
        self.updating = Operator(
            f"{name}_(Tensor(a!) input, str comm, {TURN}{options}) -> ()", self._update, self._check_in_place
        )
        torch.library.register_autograd(f"symfuse::{name}", self._backward, setup_context=_remember, lib=LIBRARY)

    def call(self, rank: Rank, input: Tensor | None, out: Tensor | None, op: Op = "sum", root: int = 0) -> Tensor:
        options = self._options(rank, input, out, op, root)
        if out is None:
            result: Tensor = self.returning.call([input], input, rank.name, **options)
            return result
        self.storing.call_in_turn(rank, (input, out), input, out, **options)
        return out

    def call_in_place(self, rank: Rank, input: Tensor, op: Op = "sum", root: int = 0) -> Tensor:
        self.updating.call_in_turn(rank, [input], input, **self._options(rank, input, None, op, root))
        return input

    def _options(self, rank: Rank, input: object, out: object, op: Op, root: int) -> dict[str, object]:
        """Refuses what the dispatcher would, which could not tell the peers."""
        options: dict[str, object] = {}
        try:
            if input is not None or out is None:
                check.is_tensor("input", input)
            if out is not None:
                check.is_tensor("out", out)
            if self.reduces:
                options["reduction"] = name_of(op)
            if self.root_has:
                options["root"] = check.in_range("root", root, 0, rank.size - 1)
        except Exception:
            rank.refuse()
            raise
        return options

    def _needs(self, rank: Rank, side: Side, root: int) -> bool:
        return self.root_has != side or rank.index == root

    def _check_dtype_and_chunks(self, rank: Rank, input: Tensor, op: str | None, is_chunked: bool) -> None:
        element_and_operator(input.dtype, op)
        if is_chunked and (input.dim() == 0 or input.shape[0] % rank.size != 0):
            raise ValueError(
                f"`input` has shape {tuple(input.shape)}; `{self.name}` needs a first dimension that is a multiple "
                f"of the {rank.size} ranks"
            )

    def _result_shape(self, rank: Rank, input: Tensor) -> Sequence[int]:
        if self.input_is_chunked == self.out_is_chunked:
            return input.shape
        rows, *rest = input.shape or (1,)
        return (rows * rank.size if self.out_is_chunked else rows // rank.size, *rest)

    def _fake_return(self, input: Tensor, comm: str, *, reduction: str | None = None, root: int = 0) -> Tensor:
        rank = find(comm)
        check.readable(rank, "input", input)
        self._check_dtype_and_chunks(rank, input, reduction, self.input_is_chunked)
        if not self._needs(rank, "out", root):
            return input.new_empty(0)
        if self.input_is_chunked == self.out_is_chunked:
            return torch.empty_like(input, memory_format=torch.contiguous_format)
        return input.new_empty(self._result_shape(rank, input))

    def _check_out(
        self, input: Tensor | None, out: Tensor, comm: str, turn: object, *, reduction: str | None = None, root: int = 0
    ) -> None:
        rank = find(comm)
        if self._needs(rank, "out", root):
            check.writable(rank, "out", out)
        if not self._needs(rank, "input", root):
            return
        check.is_tensor("input", input)
        assert input is not None
        check.readable(rank, "input", input)
        self._check_dtype_and_chunks(rank, input, reduction, self.input_is_chunked)
        check.without_gradient("input", input)
        if self._needs(rank, "out", root):
            check.dtype_among("out", out, input.dtype)
            # As in PyTorch, the chunks may also be stacked.
            whole, chunk = (out, input) if self.out_is_chunked else (input, out)
            if self.input_is_chunked == self.out_is_chunked or whole.shape != (rank.size, *chunk.shape):
                check.shaped("out", out, self._result_shape(rank, input))

    def _check_in_place(
        self, input: Tensor, comm: str, turn: object, *, reduction: str | None = None, root: int = 0
    ) -> None:
        rank = find(comm)
        check.writable(rank, "input", input)
        self._check_dtype_and_chunks(rank, input, reduction, self.input_is_chunked or self.out_is_chunked)

    def _return(self, input: Tensor, comm: str, *, reduction: str | None = None, root: int = 0) -> Tensor:
        rank = find(comm)
        try:
            out = self._fake_return(input, comm, reduction=reduction, root=root)
            send = packed(input)
        except BaseException:
            rank.refuse()
            raise
        self._enqueue(rank, input.dtype, reduction, root, span(send), out)
        return out

    def _store(
        self, input: Tensor | None, out: Tensor, comm: str, turn: object, *, reduction: str | None = None, root: int = 0
    ) -> None:
        rank = find(comm)
        try:
            self._check_out(input, out, comm, turn, reduction=reduction, root=root)
            send = packed(input) if input is not None and self._needs(rank, "input", root) else None
            recv = packed_room(out) if self._needs(rank, "out", root) else None
        except BaseException:
            rank.refuse()
            raise
        self._enqueue(rank, (out if send is None else send).dtype, reduction, root, span(send), recv)
        write_back(out, recv)

    def _update(self, input: Tensor, comm: str, turn: object, *, reduction: str | None = None, root: int = 0) -> None:
        rank = find(comm)
        try:
            self._check_in_place(input, comm, turn, reduction=reduction, root=root)
            data = packed(input)
            # A chunk would arrive where another has yet to leave.
            send = data.clone() if self is ALL_TO_ALL else None
        except BaseException:
            rank.refuse()
            raise
        self._enqueue(rank, input.dtype, reduction, root, None if send is None else span(send), data)
        write_back(input, data)

    def _enqueue(
        self,
        rank: Rank,
        dtype: torch.dtype,
        op: str | None,
        root: int,
        send: tuple[int, int] | None,
        recv: Tensor | None,
    ) -> None:
        rank.native.collective((self.number, *element_and_operator(dtype, op), root), send, span(recv), rank.stream())

    def _backward(self, context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """The gradient of the sum of all ranks' losses, so all ranks run it together."""
        rank, op = find(context.comm), context.op
        if self not in _ADJOINTS or op not in ("sum", "avg"):
            what = f"`{self.name}`" + (f" with {op!r}" if self in _ADJOINTS else "")
            raise NotImplementedError(f"{what} has no gradient; detach its input")
        gradient = _ADJOINTS[self].call(rank, gradient, None, op)
        if self is REDUCE_SCATTER and op == "avg":
            gradient = gradient / rank.size
        return gradient.reshape(context.shape), None


def _remember(ctx: Any, inputs: tuple[Tensor, str], output: Tensor, keyword_only_inputs: Any = None) -> None:
    ctx.shape, ctx.comm, ctx.op = inputs[0].shape, inputs[1], (keyword_only_inputs or {}).get("reduction", "sum")


# The numbers are the native module's.
ALL_REDUCE = Collective(0, "all_reduce", reduces=True)
BROADCAST = Collective(1, "broadcast", root_has="input")
REDUCE = Collective(2, "reduce", reduces=True, root_has="out")
ALL_GATHER = Collective(3, "all_gather", chunked=["out"])
REDUCE_SCATTER = Collective(4, "reduce_scatter", reduces=True, chunked=["input"])
ALL_TO_ALL = Collective(5, "all_to_all", chunked=["input", "out"])
GATHER = Collective(6, "gather", chunked=["out"], root_has="out")
SCATTER = Collective(7, "scatter", chunked=["input"], root_has="input")

_ADJOINTS = {ALL_REDUCE: ALL_REDUCE, ALL_GATHER: REDUCE_SCATTER, REDUCE_SCATTER: ALL_GATHER, ALL_TO_ALL: ALL_TO_ALL}
