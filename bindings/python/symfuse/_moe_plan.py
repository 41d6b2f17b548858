"""What a mixture of experts was set up for, and the checks of tensors against that."""

from dataclasses import dataclass

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse._rank import Rank, find
from symfuse._tensors import DTYPES, SCALE_GROUP

_ELEMENTS = {dtype: index for index, dtype in enumerate(DTYPES.values())}


@dataclass(frozen=True)
class Plan:
    rank: Rank
    number: int
    is_by_expert: bool
    hidden: int
    top_k: int
    dtype: torch.dtype
    local_experts: int

    def check_tokens(
        self, tokens: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor | None, quantises: bool
    ) -> None:
        self.check_routes(ids, weights)
        check.readable(self.rank, "tokens", tokens)
        if quantises:
            if scales is not None:
                raise ValueError("tokens with `scales` are quantised already; leave out `quantise`, or `scales`")
            check.dtype_among("tokens", tokens, self.dtype)
            check.shaped("tokens", tokens, (ids.shape[0], self.hidden))
        elif scales is None and tokens.element_size() > 1:
            self._check_rows("tokens", tokens, ids.shape[0])
        else:
            if tokens.dtype not in _ELEMENTS:
                raise TypeError(f"`tokens` is of {tokens.dtype}; pass its `.view(torch.uint8)`")
            check.has_rows("tokens", tokens, ids.shape[0], "token in `ids`")
        if scales is not None:
            check.readable(self.rank, "scales", scales)
            check.dtype_among("scales", scales, torch.float32)
            check.has_rows("scales", scales, ids.shape[0], "token in `ids`")

    def check_routes(self, ids: Tensor, weights: Tensor | None) -> None:
        check.readable(self.rank, "ids", ids)
        check.dtype_among("ids", ids, torch.int32, torch.int64)
        check.shaped("ids", ids, (ids.shape[0] if ids.dim() > 0 else 1, self.top_k))
        if weights is not None:
            check.readable(self.rank, "weights", weights)
            check.dtype_among("weights", weights, torch.float32)
            check.shaped("weights", weights, ids.shape)

    def check_results(self, results: Tensor, labels: Tensor, offsets: Tensor | None) -> None:
        for name, tensor in ("labels", labels), ("offsets", offsets):
            if tensor is not None:
                check.readable(self.rank, name, tensor)
                check.dtype_among(name, tensor, torch.int32)
        check.readable(self.rank, "results", results)
        self._check_rows("results", results, labels.shape[0])

    def _check_rows(self, name: str, rows: Tensor, count: int) -> None:
        """The weights' gradients travel as rows too, with a float for each pick."""
        if rows.dtype is not torch.float32 or rows.shape != (count, self.top_k):
            check.dtype_among(name, rows, self.dtype)
            check.shaped(name, rows, (count, self.hidden))

    def arrival(self, tokens: Tensor, scales: Tensor | None, quantises: bool) -> tuple[torch.dtype, int]:
        """The dtype in which `tokens` arrive, and how many scales each then has."""
        if quantises:
            return torch.float8_e4m3fn, self.scale_groups()
        return tokens.dtype, 0 if scales is None else scales.shape[1]

    def scale_groups(self) -> int:
        return (self.hidden + SCALE_GROUP - 1) // SCALE_GROUP


def kind_of(rows: Tensor, ids: Tensor | None) -> tuple[int, int, bool]:
    """As the native module takes it."""
    return _ELEMENTS[rows.dtype], rows.shape[1], ids is not None and ids.dtype is torch.int64


def find_plan(moe: str, comm: str) -> Plan:
    return find(comm).moes[moe]
