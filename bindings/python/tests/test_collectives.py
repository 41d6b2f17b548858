"""The eight collectives against PyTorch's own arithmetic on all ranks' inputs."""

from collections.abc import Callable, Sequence
from functools import reduce

import pytest
import torch
from torch import Tensor
from torch.distributed import ReduceOp

import symfuse
from ranks import Ranks, assert_same, normal, small_integers
from symfuse import Communicator

ROOT = 1
NAMES = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]


def expected(name: str, inputs: Sequence[Tensor], rank: int) -> Tensor | None:
    def own(whole: Tensor) -> Tensor:
        return whole.tensor_split(len(inputs))[rank]

    results: dict[str, Callable[[], Tensor]] = {
        "all_reduce": lambda: reduce(torch.add, inputs),
        "broadcast": lambda: inputs[ROOT],
        "all_gather": lambda: torch.cat([torch.atleast_1d(it) for it in inputs]),
        "reduce_scatter": lambda: own(reduce(torch.add, inputs)),
        "all_to_all": lambda: torch.cat([own(it) for it in inputs]),
        "scatter": lambda: own(inputs[ROOT]),
    }
    if name in results:
        return results[name]()
    return results[f"all_{name}"]() if rank == ROOT else None


def call(comm: Communicator, name: str, input: Tensor | None, **options: Tensor) -> Tensor | None:
    root = {"root": ROOT} if name.rstrip("_") in ("broadcast", "reduce", "gather", "scatter") else {}
    result: Tensor | None = getattr(comm, name)(input, **root, **options)
    return result


def transposed(tensor: Tensor) -> Tensor:
    return tensor.t().contiguous().t()


def with_gaps(tensor: Tensor) -> Tensor:
    return tensor.repeat_interleave(2, dim=1)[:, ::2]


def offset(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def negated_lazily(tensor: Tensor) -> Tensor:
    return torch._neg_view(-tensor)


LAYOUTS: list[Callable[[Tensor], Tensor]] = [torch.clone, transposed, with_gaps, offset, negated_lazily]


@pytest.mark.parametrize("name", NAMES)
def test_each_form_on_each_layout(ranks: Ranks, name: str) -> None:
    inputs = [small_integers(rank, (2 * ranks.size, 37)) + 1 for rank in range(ranks.size)]

    def check(comm: Communicator) -> None:
        result = expected(name, inputs, comm.rank)
        for turn in range(len(LAYOUTS)):
            # Ranks need not agree on it.
            layout = LAYOUTS[(turn + comm.rank) % len(LAYOUTS)]
            input = layout(inputs[comm.rank].to(comm.device))
            assert_same(call(comm, name, input), result)
            out = layout(torch.full((2, 2) if result is None else result.shape, -1.0, device=comm.device))
            assert call(comm, name, input, out=out) is (None if result is None else out)
            assert_same(out, torch.full((2, 2), -1.0) if result is None else result)
            assert_same(input, inputs[comm.rank])

    ranks.run(check)


@pytest.mark.parametrize("name", NAMES)
def test_in_place(ranks: Ranks, name: str) -> None:
    inputs = [small_integers(rank, (2 * ranks.size, 37)) + 1 for rank in range(ranks.size)]
    gathers, scatters = name.endswith("gather"), name.endswith("scatter")
    sent = [input.chunk(ranks.size)[rank] for rank, input in enumerate(inputs)] if gathers else inputs

    def check(comm: Communicator) -> None:
        whole = inputs[comm.rank].clone()
        if (result := expected(name, sent, comm.rank)) is not None:
            (whole.chunk(comm.size)[comm.rank] if scatters else whole).copy_(result)
        for layout in LAYOUTS:
            input = layout(inputs[comm.rank].to(comm.device))
            assert call(comm, f"{name}_", input) is input
            assert_same(input, whole)

    ranks.run(check)


@pytest.mark.parametrize("shape", [(), (0,), (0, 5), (24, 0)], ids=str)
def test_scalars_and_empty_tensors(ranks: Ranks, shape: tuple[int, ...]) -> None:
    inputs = [small_integers(rank, shape) + rank for rank in range(ranks.size)]

    def check(comm: Communicator) -> None:
        for name in NAMES:
            if shape or name not in ("reduce_scatter", "all_to_all", "scatter"):
                assert_same(call(comm, name, inputs[comm.rank].to(comm.device)), expected(name, inputs, comm.rank))

    ranks.run(check)


def test_the_other_ways_to_pass_tensors(ranks: Ranks) -> None:
    size, total = ranks.size, sum(range(ranks.size))

    def check(comm: Communicator) -> None:
        def filled(*shape: int) -> Tensor:
            return torch.full(shape, comm.rank, device=comm.device)

        assert_same(comm.all_reduce(filled(1, 3).expand(4, 3)), torch.full((4, 3), total))
        stacked = comm.all_gather(filled(2), out=filled(size, 2))
        assert_same(stacked, torch.arange(size)[:, None].expand(size, 2))
        assert_same(comm.reduce_scatter(filled(size), out=filled()), torch.tensor(total))
        for name in "broadcast", "scatter":
            input = filled(size if name == "scatter" else 1) if comm.rank == ROOT else None
            assert_same(call(comm, name, input, out=filled(1)), torch.tensor([ROOT]))
        # NCCL's ways to work in place.
        whole = filled(size)
        assert_same(comm.all_reduce(whole, out=whole), torch.full((size,), total))
        whole = filled(size)
        assert_same(comm.all_gather(whole[comm.rank], out=whole), torch.arange(size))

    ranks.run(check)


def test_each_dtype_and_reduction(ranks: Ranks) -> None:
    inputs = torch.stack([small_integers(rank, (50,)) for rank in range(ranks.size)])
    results = {
        "sum": inputs.sum(0),
        "product": inputs.prod(0),
        "min": inputs.amin(0),
        "max": inputs.amax(0),
        "avg": inputs.double().sum(0) / ranks.size,
    }

    def check(comm: Communicator) -> None:
        for index, dtype in enumerate(INTEGERS + FLOATS):
            # Every pair would be seventy kernels.
            for op in "sum", list(results)[1 + index % 4]:
                found = comm.all_reduce(inputs[comm.rank].to(dtype).to(comm.device), op)  # type: ignore[arg-type]
                assert_same(found, (results[op] if dtype.is_floating_point else results[op].long()).to(dtype))
        for dtype in torch.int8, torch.int16, torch.int32, torch.int64:
            assert comm.all_reduce(torch.tensor(comm.rank - 1, dtype=dtype, device=comm.device), "min") == -1
        for op, result in results.items():
            known = getattr(ReduceOp, op.upper())
            for spelling in known, ReduceOp(known):
                assert_same(comm.all_reduce(inputs[comm.rank].to(comm.device), spelling), result.float())

    ranks.run(check)


def test_bools_complex_numbers_and_types_with_no_arithmetic(ranks: Ranks) -> None:
    reals = [small_integers(rank, (50, 2)) + 1 for rank in range(ranks.size)]
    bools, numbers = torch.stack(reals) > 1, [torch.view_as_complex(it) for it in reals]

    def check(comm: Communicator) -> None:
        own = bools[comm.rank].to(comm.device)
        for op, result in ("sum", bools.any(0)), ("max", bools.any(0)), ("product", bools.all(0)):
            assert_same(comm.all_reduce(own, op), result)  # type: ignore[arg-type]
        for dtype in torch.complex64, torch.complex128:
            conjugate = numbers[comm.rank].to(comm.device, dtype, copy=True).conj()
            assert_same(comm.all_reduce_(conjugate), reduce(torch.add, numbers).to(dtype).conj())
        scales = [it.to(torch.float8_e8m0fnu) for it in reals]
        assert_same(comm.broadcast(scales[comm.rank].to(comm.device), ROOT), scales[ROOT])

    ranks.run(check)


def test_a_sum_is_in_rank_order_and_rounded_once_at_any_size(ranks: Ranks) -> None:
    lengths = [3, 5000, 70_001, *([3_000_001, 20_000_000] if ranks.is_gpu else [])]
    inputs = [normal(rank, (max(lengths),), torch.bfloat16) for rank in range(ranks.size)]
    total = reduce(torch.add, (input.float() for input in inputs)).bfloat16()

    def check(comm: Communicator) -> None:
        input = inputs[comm.rank].to(comm.device)
        for length in lengths:
            assert_same(comm.all_reduce(input[:length]), total[:length])

    ranks.run(check)


@pytest.mark.parametrize("size", [1, 8])
def test_other_numbers_of_simulated_ranks(size: int) -> None:
    for found in symfuse.simulate(size, lambda comm: comm.all_reduce(torch.ones(4) * comm.rank)):
        assert_same(found, torch.ones(4) * sum(range(size)))


def test_through_nccl(ranks: Ranks) -> None:
    for found in ranks.run(lambda comm: comm.all_reduce(torch.ones(9, device=comm.device)), algorithm="nccl"):
        assert_same(found, torch.ones(9) * ranks.size)
