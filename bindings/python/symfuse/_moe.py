"""One rank's part of a mixture of experts."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse import _memory
from symfuse._moe_gradients import is_quantised
from symfuse._moe_operators import COMBINE, DISPATCH, DISPATCH_OUT, SEND_RESULTS, SEND_TOKENS
from symfuse._moe_plan import Plan
from symfuse._moe_tensors import MoeBuffers, Pending, Received
from symfuse._rank import Rank, on_host

Layout: TypeAlias = Literal["by_expert", "by_rank"]
# The tokens, their scales, their ids and their weights.
Sent: TypeAlias = tuple[Tensor, Tensor | None, Tensor, Tensor | None]

_ELEMENTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class Moe:
    """One rank's dispatch and combine, from `Communicator.moe`. It serves any number of layers of its sizes.

    All ranks make the same calls with the same options, but their numbers of tokens may differ, and may be zero.

    In gradient mode a call is recorded as if it had a parameter, whether or not its inputs require a gradient. So all
    ranks make the same backward calls, even one whose experts have had no row. Infer under `torch.no_grad()`.

    Attributes:
        local_experts: The experts that this rank has.
        max_rows: `rows_for(max_tokens)`.
    """

    def __init__(
        self, rank: Rank, sizes: dict[str, int], dtype: torch.dtype, layout: Layout, max_blocks: int | None
    ) -> None:
        sizes = {name: check.in_range(name, size, 1, 2**48) for name, size in sizes.items()}
        check.of_type("dtype", dtype, torch.dtype, "a `torch.dtype`")
        if dtype not in _ELEMENTS:
            raise TypeError(f"`dtype` is {dtype}; pass that of the results, which is float32, float16 or bfloat16")
        if layout not in ("by_expert", "by_rank"):
            raise ValueError(f"`layout` is {layout!r}; pass 'by_expert' or 'by_rank'")
        is_by_expert = layout == "by_expert"
        options = {"element": _ELEMENTS[dtype], "is_by_expert": is_by_expert, "max_blocks": check.blocks(max_blocks)}
        with on_host(rank.device, "moe"):
            number, experts, self.max_rows = rank.native.new_moe({**sizes, **options})
        self.local_experts, self.max_tokens, self.layout = range(*experts), sizes["max_tokens"], layout
        self._alignment = sizes["alignment"]
        self._plan = Plan(rank, number, is_by_expert, sizes["hidden"], sizes["top_k"], dtype, len(self.local_experts))
        # The compiler's cache knows a graph by this name, so it has all that a shape may depend on.
        self._name = f"{number}: {layout}, {dtype}, " + ", ".join(f"{name} {size}" for name, size in sizes.items())
        rank.moes[self._name] = self._plan

    def __repr__(self) -> str:
        return f"<Moe {self._name}>"

    def rows_for(self, max_tokens: int) -> int:
        """How many rows a dispatch with this `max_tokens` gives. They hold any routes that pick no expert twice."""
        # Rust's formula, which is here so that the compiler can follow a number that varies.
        plan, alignment = self._plan, self._alignment
        tokens = check.in_range("max_tokens", max_tokens, 0, self.max_tokens) * plan.rank.size
        if not plan.is_by_expert:
            return tokens
        routes = tokens * min(plan.top_k, plan.local_experts)
        padding: int = torch.sym_min(plan.local_experts, routes) * (alignment - 1)
        return (routes + padding) // alignment * alignment

    def buffers(self, *, quantised: bool = False) -> MoeBuffers:
        """Symmetric tensors for a dispatch's `out`, to which the peers store with no copy. All ranks ask, and wait.

        Args:
            quantised: The rows are of `float8_e4m3fn`, with a scale for each 128 elements.
        """
        plan = self._plan
        self._check_is_by_rank()

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return _memory.empty(plan.rank, (self.max_rows, width), dtype).zero_()

        return MoeBuffers(
            zeros(plan.hidden, torch.float8_e4m3fn if quantised else plan.dtype),
            zeros(plan.top_k, torch.int32),
            zeros(plan.top_k, torch.float32),
            zeros(plan.scale_groups(), torch.float32) if quantised else None,
        )

    def dispatch(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        quantise: bool = False,
        scales: Tensor | None = None,
        max_tokens: int | None = None,
        out: MoeBuffers | None = None,
    ) -> Received:
        """Sends each token to the ranks that have its experts, and receives the peers'.

        It has a gradient for `tokens` and `weights`, unless the tokens arrive quantised or there is an `out`.

        Args:
            tokens: `[tokens, hidden]`. Those that are quantised already may have any dtype and width that fit.
            ids: `[tokens, top_k]` of `int32` or `int64`. They number the experts of all ranks, and -1 drops a route.
            weights: One for each id, of any float dtype, and used as `float32`. The combine reads both again.
            quantise: Rounds the tokens to `float8_e4m3fn` on the way, with a scale for each 128 elements.
            scales: `[tokens, any number]` of `float32`, for tokens that are quantised already.
            max_tokens: The most tokens that any rank has in this call, for fewer rows. All ranks pass the same.
            out: By rank, where to receive. Rows that no token fills keep their contents.
        """
        sent, rows, out = self._checked((tokens, scales, ids, weights), quantise, max_tokens, out)
        return self._deliver(sent, bool(quantise), rows, out, is_sent=False)

    def send_tokens(
        self,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor | None = None,
        *,
        quantise: bool = False,
        scales: Tensor | None = None,
        max_tokens: int | None = None,
        out: MoeBuffers | None = None,
    ) -> Pending[Received]:
        """The first half of a `dispatch`, which waits for no peer. `tokens` may be overwritten after it."""
        sent, rows, out = self._checked((tokens, scales, ids, weights), quantise, max_tokens, out)
        SEND_TOKENS.call(sent, *sent, bool(quantise), self._name, self._plan.rank.name)
        kept = (_as_it_is_now(tokens), *sent[1:])
        return Pending(lambda: self._deliver(kept, bool(quantise), rows, out, is_sent=True))

    def combine(self, results: Tensor, received: Received, *, are_weighted: bool = False) -> Tensor:
        """Each token's sum of its results, added in `float32` in a fixed order: `[tokens, hidden]`. It has a gradient.

        By expert, it multiplies each result by its weight. By rank, a result is the weighted sum over its row's experts
        on this rank, and the peers load it with no copy if `results` is symmetric.

        Args:
            results: One for each of `received.rows`. Those of rows that no token fills are not read.
            are_weighted: By expert, the experts have applied `received.weights` already.
        """
        self._check_results(results, received)
        return self._sum(results, received, are_weighted, is_sent=False)

    def send_results(self, results: Tensor, received: Received, *, are_weighted: bool = False) -> Pending[Tensor]:
        """The first half of a `combine`, which waits for no peer. `results` may be overwritten after it."""
        self._check_results(results, received)
        tensors = (results, received._labels, received._offsets)
        SEND_RESULTS.call(tensors, *tensors, self._name, self._plan.rank.name)
        kept = _as_it_is_now(results)
        return Pending(lambda: self._sum(kept, received, are_weighted, is_sent=True))

    def _check_is_by_rank(self) -> None:
        if self._plan.is_by_expert:
            raise ValueError("rows by expert always pass through the inbox; use no buffers, or the layout 'by_rank'")

    def _checked(
        self, sent: Sent, quantise: bool, max_tokens: int | None, out: MoeBuffers | None
    ) -> tuple[Sent, int, MoeBuffers | None]:
        """Refuses what no operator can. Returns what to send, the number of rows, and the part of `out` for them."""
        (tokens, scales, ids, weights), rank = sent, self._plan.rank
        try:
            check.is_tensor("tokens", tokens)
            check.is_tensor("ids", ids)
            for name, tensor in ("scales", scales), ("weights", weights):
                if tensor is not None:
                    check.is_tensor(name, tensor)
            if weights is not None and weights.is_floating_point():
                weights = weights.float()
            limit = self.max_tokens if max_tokens is None else max_tokens
            rows = self.rows_for(limit)
            if ids.dim() == 2 and ids.shape[0] > limit:
                raise ValueError(
                    f"rank {rank.index} has {ids.shape[0]} tokens, so token {limit} is beyond the {limit} that "
                    "`max_tokens` allows; raise that, or split the batch"
                )
            if out is not None or is_quantised(tokens, scales, quantise):
                call = "a quantised dispatch" if out is None else "a dispatch with `out`"
                for name, tensor in ("tokens", tokens), ("scales", scales), ("weights", weights):
                    if tensor is not None:
                        check.without_gradient(name, tensor, call)
            if out is not None:
                out = self._first_rows(out, rows, (tokens, scales, ids, weights), bool(quantise))
        except Exception:
            rank.refuse(self._plan.number)
            raise
        return (tokens, scales, ids, weights), rows, out

    def _first_rows(self, out: MoeBuffers, rows: int, sent: Sent, quantise: bool) -> MoeBuffers:
        """It is checked before anything is sent, as a second half that is refused would leave the inbox full."""
        check.of_type("out", out, MoeBuffers, "what `Moe.buffers` returns")
        self._check_is_by_rank()
        (tokens, scales, _, weights), plan = sent, self._plan
        plan.check_tokens(*sent, quantise)
        dtype, scale_count = plan.arrival(tokens, scales, quantise)

        def part(name: str, tensor: Tensor | None, dtype: torch.dtype, width: int) -> Tensor:
            check.is_tensor(name, tensor)
            assert tensor is not None
            if tensor.dim() != 2 or tensor.shape[0] < rows:
                raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}; it must have at least {rows} rows")
            check.writable(plan.rank, name, tensor)
            check.dtype_among(name, tensor, dtype)
            check.shaped(name, tensor, (tensor.shape[0], width))
            return tensor[:rows]

        return MoeBuffers(
            part("out.rows", out.rows, dtype, tokens.shape[1]),
            part("out.ids", out.ids, torch.int32, plan.top_k),
            None if weights is None else part("out.weights", out.weights, torch.float32, plan.top_k),
            part("out.scales", out.scales, torch.float32, scale_count) if scale_count else None,
        )

    def _deliver(self, sent: Sent, quantise: bool, rows: int, out: MoeBuffers | None, *, is_sent: bool) -> Received:
        (tokens, scales, ids, weights), plan = sent, self._plan
        if out is not None:
            buffers = (*sent, out.rows, out.scales, out.weights, out.ids)
            DISPATCH_OUT.call_in_turn(plan.rank, buffers, *buffers, quantise, is_sent, self._name)
            return Received(out.rows, out.scales, out.weights, out.ids, None, None, ids, weights, self._name)
        tensors = (*sent, None if is_quantised(tokens, scales, quantise) else plan.rank.link())
        # Under autograd, NaN in a row that no token fills would reach the gradients of the experts' parameters.
        options = (quantise, rows, torch.is_grad_enabled(), is_sent, self._name, plan.rank.name)
        filled, row_scales, row_weights, labels, offsets, counts = DISPATCH.call(tensors, *tensors, *options)
        row_scales = row_scales if quantise or scales is not None else None
        offsets, counts = (offsets, counts) if plan.is_by_expert else (None, None)
        row_weights, weights = (None, None) if weights is None else (row_weights, weights.detach())
        return Received(filled, row_scales, row_weights, labels, offsets, counts, ids, weights, self._name)

    def _check_results(self, results: Tensor, received: Received) -> None:
        try:
            check.is_tensor("results", results)
            check.of_type("received", received, Received, "what the dispatch gave")
            if received._moe != self._name:
                raise ValueError(f"`received` is from <Moe {received._moe}>; give it back to that one")
        except Exception:
            self._plan.rank.refuse(self._plan.number)
            raise

    def _sum(self, results: Tensor, received: Received, are_weighted: bool, *, is_sent: bool) -> Tensor:
        plan = self._plan
        weights = (received._sent_weights, received.weights) if plan.is_by_expert and not are_weighted else (None, None)
        # The backward pass must reach the dispatch even if this rank's results owe nothing to its rows.
        link = received.rows if received.rows.requires_grad else plan.rank.link()
        tensors = (results, received._labels, received._offsets, received._sent_ids, *weights, link)
        sums: Tensor = COMBINE.call(tensors, *tensors, is_sent, self._name, plan.rank.name)
        return sums


def _as_it_is_now(tensor: Tensor) -> Tensor:
    """Autograd learns of a split call in its second half, by when the caller may have written to `tensor`."""
    return tensor.clone() if torch.is_grad_enabled() else tensor
