"""The fused RMSNorm against PyTorch's unfused steps."""

from functools import reduce
from itertools import product

import pytest
import torch
from torch import Tensor
from torch.nn import functional

from ranks import Ranks, assert_same, normal
from symfuse import Communicator

EPS = 1e-6
FP8_MAX = 448.0


def unfused(inputs: list[Tensor], residual: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The norm and the new residual."""
    total = reduce(torch.add, (input.float() for input in inputs)).to(inputs[0].dtype)
    total = total if residual is None else residual + total
    return functional.rms_norm(total.float(), weight.shape, weight.float(), EPS).to(total.dtype), total


def assert_within_a_rounding(found: Tensor, expected: Tensor) -> None:
    """PyTorch adds the squares in another order, which can tip a few roundings."""
    precision = torch.finfo(expected.dtype)
    torch.testing.assert_close(found.cpu(), expected, rtol=precision.eps, atol=precision.smallest_normal)
    assert (found.cpu() != expected).float().mean() < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_unquantised_form(ranks: Ranks, dtype: torch.dtype) -> None:
    shapes = [(2, 3, 200), *([(4096,), (32, 4096), (600, 4096)] if ranks.is_gpu else [])]

    def check(comm: Communicator) -> None:
        for shape, is_gemma in product(shapes, [False, True]):
            inputs = [normal(rank, shape, dtype) for rank in range(comm.size)]
            residual = None if is_gemma else normal(100 + comm.rank, shape, dtype)
            weight, bias = normal(200, shape[-1:], torch.float32 if is_gemma else dtype), float(is_gemma)
            normed, total = unfused(inputs, residual, weight.float() + bias)

            results = []
            for name, form in product(["all_reduce_rms_norm", "add_rms_norm"], ["returning", "out", "in place"]):
                input = inputs[comm.rank].to(comm.device, copy=True)
                input = comm.all_reduce(input) if name == "add_rms_norm" else input
                updated = None if residual is None else residual.to(comm.device, copy=True)
                out = {"out": torch.empty_like(input)} if form == "out" else {}
                method = getattr(comm, name + "_" * (form == "in place"))
                results.append(method(input, updated, weight.to(comm.device), EPS, weight_bias=bias, **out))
                assert (results[-1] is out.get("out", input)) == (form != "returning")
                assert_same(results[-1], results[0])
                assert_same(updated, None if residual is None else total)
            assert_within_a_rounding(results[0], normed)

    ranks.run(check)


@pytest.mark.parametrize("form", ["float", "tensor", "token", "group"])
def test_each_fp8_form(ranks: Ranks, form: str) -> None:
    shape, dtype = (5, 300), torch.bfloat16

    def check(comm: Communicator) -> None:
        input, residual = (normal(seed + comm.rank, shape, dtype).to(comm.device) for seed in (0, 100))
        weight = normal(200, shape[-1:], dtype).to(comm.device)
        normed = comm.all_reduce_rms_norm(input, residual.clone(), weight, EPS).cpu().float()
        width = 128 if form == "group" else 300
        largest = torch.stack([group.abs().amax(1) for group in normed.split(width, dim=1)], dim=1)
        scale = {"float": 0.02, "tensor": torch.tensor(0.02, device=comm.device)}.get(form, form)

        for name, summed in ("all_reduce_rms_norm_fp8", input), ("add_rms_norm_fp8", comm.all_reduce(input)):
            values, scales = getattr(comm, name)(summed, residual.clone(), weight, EPS, scale)
            if form in ("token", "group"):
                torch.testing.assert_close(scales.cpu(), largest / FP8_MAX, rtol=1e-6, atol=0)
                each = scales.cpu().repeat_interleave(width, dim=1)[:, :300]
            else:
                assert scales is None
                each = torch.tensor(0.02)
            assert_same(values, (normed * (1 / each)).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn))

    ranks.run(check)


def test_strided_and_empty_tensors(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        input, residual, out = normal(comm.rank, (40, 6, 3), torch.bfloat16).to(comm.device).permute(2, 1, 0)
        weight = normal(200, (80,), torch.bfloat16).to(comm.device)[::2]
        packed = residual.contiguous()
        expected = comm.all_reduce_rms_norm(input.contiguous(), packed, weight.contiguous(), EPS)
        comm.all_reduce_rms_norm(input, residual, weight, EPS, out=out)
        assert_same(out, expected)
        assert_same(residual, packed)

        expected = comm.all_reduce_rms_norm(input, None, weight, EPS)
        assert_same(comm.all_reduce_rms_norm_(input, None, weight, EPS), expected)
        values, scales = comm.all_reduce_rms_norm_fp8(input[:0], residual[:0], weight, EPS, "token")
        assert scales is not None and (values.shape, scales.shape) == ((0, 40), (0, 1))

    ranks.run(check)
