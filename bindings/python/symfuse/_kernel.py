"""A user's kernel on tensors. All such kernels are one operator, `launch`."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse._build import Kernels, Parameter, listed
from symfuse._operators import TURN, Operator
from symfuse._rank import Rank, find, on_host
from symfuse._tensors import DTYPES, packed, span, write_back

Extent: TypeAlias = int | Sequence[int]

_MAX_U32 = 2**32 - 1


class Kernel:
    """One rank's kernel, from `Communicator.load`. All ranks launch it together, on their current streams:

        kernel[blocks, threads](*arguments)
        kernel[blocks, threads, shared_bytes](*arguments)

    `blocks` and `threads` are ints, or tuples of up to three. The arguments are those after the `DevComm`, by place or
    by name: a tensor of `T` for a `SymPtr<T>`, `Slice<T>` or `SliceMut<T>`, a number for a number, and `bytes` for any
    other value. Ranks that differ in the kernel, the grid or a value fail, and so do those whose `SymPtr`s differ in
    length. That the kernel keeps within a `SymPtr`'s tensor is its own duty, which `simulate` checks.
    """

    def __init__(
        self,
        rank: Rank,
        kernels: Kernels,
        name: str,
        read_only: Iterable[str],
        per_rank: Iterable[str],
        requirements: Mapping[str, int],
    ) -> None:
        check.of_type("kernels", kernels, Kernels, "what `symfuse.build` returns")
        check.of_type("name", name, str, "the kernel's name")
        if name not in kernels._declared:
            closest = difflib.get_close_matches(name, kernels.names, n=8, cutoff=0)
            raise ValueError(f"`name` is {name!r}, and the crate has no such kernel; the closest are {closest}")
        for option, count in requirements.items():
            check.in_range(option, count, 0, 2**48 if option == "staging_bytes" else _MAX_U32)
        index, self._parameters = kernels._declared[name]
        self.name, self._rank = name, rank
        read_only, per_rank = self._named("read_only", read_only, "SymPtr"), self._named("per_rank", per_rank, "Value")
        self._written = [
            it.name for it in self._parameters if it.kind in ("SymPtr", "SliceMut") and it.name not in read_only
        ]
        uses = {
            "are_written": [it.name in self._written for it in self._parameters],
            "are_compared": [it.name not in per_rank for it in self._parameters],
        }
        with on_host(rank.device, "load"):
            self._number = rank.native.load(kernels._library, index, {**requirements, **uses})
        rank.kernels[self._number] = self

    def _named(self, option: str, names: Iterable[str], kind: str) -> list[str]:
        names, known = listed(option, names), [it.name for it in self._parameters if it.kind == kind]
        for name in names:
            if name not in known:
                raise ValueError(f"`{option}` has {name!r}; choose among the kernel's `{kind}` parameters, {known}")
        return names

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self._parameters))})"

    def __getitem__(self, grid: tuple[Extent, Extent] | tuple[Extent, Extent, int]) -> Callable[..., None]:
        return partial(self._call, grid)

    def _call(self, grid: object, /, *arguments: object, **named: object) -> None:
        read: list[object] = []
        written: list[object] = []
        integers: list[int] = []
        floats: list[object] = []
        try:
            shape = _flat(grid)
            for parameter, argument in zip(self._parameters, self._bind(arguments, named), strict=True):
                if parameter.kind != "Value":
                    check.is_tensor(parameter.name, argument)
                    (written if parameter.name in self._written else read).append(argument)
                elif parameter.item in DTYPES and DTYPES[parameter.item].is_floating_point:
                    check.of_type(parameter.name, argument, check.NUMBERS, f"a float, for its {parameter.item}")
                    floats.append(torch.sym_float(argument))
                else:
                    integers.extend(_as_integers(parameter, argument))
        except Exception:
            self._rank.refuse(self._number)
            raise
        _launch.call_in_turn(self._rank, read + written, read, written, integers, floats, shape, self._number)

    def _bind(self, arguments: tuple[object, ...], named: dict[str, object]) -> list[object]:
        rest = [parameter.name for parameter in self._parameters[len(arguments) :]]
        if len(arguments) > len(self._parameters) or sorted(named) != sorted(rest):
            given = f"{len(arguments)} arguments" + (f" and {sorted(named)}" if named else "")
            raise TypeError(f"`{self!r}` got {given}; pass one for each parameter")
        return [*arguments, *(named[name] for name in rest)]

    def _check(self, read: list[Tensor], written: list[Tensor]) -> list[tuple[Parameter, Tensor]]:
        """Returns the tensors in the parameters' order."""
        pairs, others = [], {False: iter(read), True: iter(written)}
        for parameter in self._parameters:
            if parameter.kind != "Value":
                name, is_written = parameter.name, parameter.name in self._written
                tensor = next(others[is_written])
                if is_written:
                    check.writable(self._rank, name, tensor)
                else:
                    check.readable(self._rank, name, tensor)
                    check.without_gradient(name, tensor)
                if parameter.item in DTYPES:
                    check.dtype_among(name, tensor, DTYPES[parameter.item])
                elif tensor.numel() * tensor.element_size() % max(parameter.item_bytes, 1) != 0:
                    raise ValueError(
                        f"`{parameter}` needs a tensor whose bytes are a multiple of {parameter.item_bytes}"
                    )
                pairs.append((parameter, tensor))
        return pairs


def _flat(grid: object) -> list[int]:
    """Three extents of the blocks, three of the threads, and the shared bytes."""
    if not isinstance(grid, tuple) or len(grid) not in (2, 3):
        raise TypeError(
            "launch a kernel as `kernel[blocks, threads](..)` or `kernel[blocks, threads, shared_bytes](..)`"
        )
    flat = []
    for name, extent in ("blocks", grid[0]), ("threads", grid[1]):
        extents = list(extent) if isinstance(extent, (tuple, list)) else [extent]
        if not 1 <= len(extents) <= 3:
            raise ValueError(f"`{name}` has {len(extents)} dimensions; it must have one to three")
        for length in extents:
            check.in_range(name, length, 1, _MAX_U32)
        flat += extents + [1] * (3 - len(extents))
    shared_bytes = grid[2] if len(grid) == 3 else 0
    check.in_range("shared_bytes", shared_bytes, 0, _MAX_U32)
    return [*flat, shared_bytes]


def _as_integers(parameter: Parameter, argument: object) -> list[int]:
    """An integer as an `i64` of the same low bits, or the bytes of a value that is no number."""
    name, _, item, item_bytes, _ = parameter
    if item not in DTYPES:
        if not isinstance(argument, (bytes, bytearray)) or len(argument) != item_bytes:
            raise TypeError(f"`{parameter}` needs its {item_bytes} bytes, as `struct.pack` gives them")
        return list(argument)
    low = -(2 ** (8 * item_bytes - 1)) if item.startswith("i") else 0
    value = check.in_range(name, argument, low, low + 2 ** (8 * item_bytes) - 1)
    return [value if value < 2**63 else value - 2**64]


def _check_launch(
    read: list[Tensor],
    written: list[Tensor],
    integers: list[int],
    floats: list[float],
    shape: list[int],
    kernel: int,
    comm: str,
    turn: object,
) -> None:
    find(comm).kernels[kernel]._check(read, written)


def _run(
    read: list[Tensor],
    written: list[Tensor],
    integers: list[int],
    floats: list[float],
    shape: list[int],
    kernel: int,
    comm: str,
    turn: object,
) -> None:
    rank = find(comm)
    try:
        loaded = rank.kernels[kernel]
        pairs = loaded._check(read, written)
        buffers = [packed(tensor) for _, tensor in pairs]
        for (parameter, _), buffer in zip(pairs, buffers, strict=True):
            if buffer.data_ptr() % parameter.item_alignment != 0:
                raise ValueError(
                    f"`{parameter}` needs a tensor that starts at a multiple of {parameter.item_alignment}"
                )
    except BaseException:
        rank.refuse(kernel)
        raise
    arguments = ([span(buffer) for buffer in buffers], integers, floats)
    rank.native.launch(kernel, arguments, (shape[:3], shape[3:6], shape[6]), rank.stream())
    for (parameter, tensor), buffer in zip(pairs, buffers, strict=True):
        if parameter.name in loaded._written:
            write_back(tensor, buffer)


_launch = Operator(
    "launch(Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] floats, SymInt[] shape, int kernel, "
    f"str comm, {TURN}) -> ()",
    _run,
    _check_launch,
)
