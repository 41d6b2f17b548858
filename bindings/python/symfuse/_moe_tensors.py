"""What the calls of a mixture of experts give."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Received:
    """What a dispatch has brought to this rank. `Moe.combine` takes it back, so leave its labels as they are.

    Attributes:
        rows: `[rows, hidden]`. By rank, token `t` of rank `r` has row `r * len(rows) // comm.size + t`. A row that no
            token fills is zero in gradient mode, and may otherwise hold anything.
        scales: `[rows, scales]` of `float32`, if the rows have any.
        weights: Of `float32`, if the dispatch had any. They are laid out as `ids` or `origins`, and zero beside a -1.
    """

    rows: Tensor
    scales: Tensor | None
    weights: Tensor | None
    _labels: Tensor = field(repr=False)
    _offsets: Tensor | None = field(repr=False)
    _counts: Tensor | None = field(repr=False)
    _sent_ids: Tensor = field(repr=False)
    _sent_weights: Tensor | None = field(repr=False)
    _moe: str = field(repr=False)

    @property
    def ids(self) -> Tensor:
        """By rank: `[rows, top_k]` of `int32`. Each is a route's expert, counted from this rank's first, or -1."""
        if self._offsets is not None:
            raise AttributeError("rows by expert have no `ids`; use `counts` and `offsets`, or the layout 'by_rank'")
        return self._labels

    @property
    def counts(self) -> Tensor:
        """By expert: how many rows each local expert has, as `int32`."""
        return _by_expert("counts", self._counts)

    @property
    def offsets(self) -> Tensor:
        """By expert: where each local expert's rows start, and then where all end, as `int32`."""
        return _by_expert("offsets", self._offsets)

    @property
    def origins(self) -> Tensor:
        """By expert: `(rank * max_tokens + token) * top_k + pick` for each row up to the last offset, or -1."""
        return _by_expert("origins", None if self._offsets is None else self._labels)


def _by_expert(name: str, tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise AttributeError(f"rows by rank have no `{name}`; use `ids`, or the layout 'by_expert'")
    return tensor


class MoeBuffers(NamedTuple):
    """Tensors for a dispatch by rank to receive into, as `Moe.buffers` makes them. It takes their first rows."""

    rows: Tensor
    ids: Tensor
    weights: Tensor | None = None
    scales: Tensor | None = None


class Pending(Generic[T]):
    """A call whose first half has been made. No other call of its `Moe` may come before its second."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def receive(self) -> T:
        """Queues the wait for the peers, and returns what the whole call would."""
        if self._finish is None:
            raise ValueError("this has been received already; keep what the first `receive` returned")
        received = self._finish()
        self._finish = None
        return received
