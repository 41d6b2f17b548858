"""The model, the walk-through and the docs' code."""

import copy
import re
import runpy
import shutil
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import llama
import symfuse
from ranks import Ranks, assert_same
from symfuse import Communicator

ROOT = Path(__file__).parents[3]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A ring passes each chunk to the next rank, so every link is busy and no rank waits for long."


class Unfused:
    """Takes a communicator's place, and leaves the sum, the addition and the norm to PyTorch."""

    def __init__(self, comm: Communicator, all_gather: Callable[[Tensor], Tensor]) -> None:
        self.rank, self.size, self.device, self.all_gather = comm.rank, comm.size, comm.device, all_gather

    def add_rms_norm(self, input: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return torch.rms_norm(input if residual is None else residual.add_(input), weight.shape, weight, eps)

    def all_reduce_rms_norm_(self, input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.add_rms_norm(reduce(torch.add, self.all_gather(input[None])), residual, weight, eps)


def model_and_tokens(ranks: Ranks) -> tuple[Any, list[int]]:
    if not ranks.is_gpu:
        tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
        return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16), tokenizer.encode(TEXT)
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 256}
    config = LlamaConfig(num_attention_heads=16, num_key_value_heads=8, **sizes)
    auto: Any = AutoModelForCausalLM
    return auto.from_config(config, dtype=torch.bfloat16), list(TEXT.encode())


@torch.inference_mode()
def test_the_sharded_logits_are_as_close_as_with_pytorchs_sums(ranks: Ranks) -> None:
    model, tokens = model_and_tokens(ranks)
    unsharded = copy.deepcopy(model).float()(torch.tensor([tokens])).logits[0]

    def logits(comm: Any) -> Tensor:
        shard = llama.Shard(model, comm)
        return torch.cat([shard.logits(part) for part in (tokens[:-2], tokens[-2:-1], tokens[-1:])]).cpu()

    if ranks.is_gpu:
        # cuBLAS and cuDNN load their kernels on first use, which waits for the whole GPU.
        ranks.run(lambda comm: logits(Unfused(comm, torch.clone)))
    fused, unfused = ranks.run(logits), ranks.run(lambda comm: logits(Unfused(comm, comm.all_gather)))
    for found in fused:
        assert_same(found, fused[0])
    ours, theirs = (float((found[0] - unsharded).norm() / unsharded.norm()) for found in (fused, unfused))
    print(f"relative errors: {ours:.5f} fused, {theirs:.5f} unfused")
    # Both are rounding noise, which differs a little between CPUs.
    assert ours <= 1.1 * theirs < 0.05


def test_the_model_answers(capsys: pytest.CaptureFixture[str]) -> None:
    llama.main(["--simulate", "3", "--tokens", "8"])
    assert "Paris" in capsys.readouterr().out


@pytest.mark.skipif(shutil.which("cargo") is None, reason="there is no Rust")
def test_the_walkthrough(work_dir: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> None:
    monkeypatch.setattr(symfuse, "build", partial(symfuse.build, archs=["sm_90"], work_dir=work_dir))
    runpy.run_path(str(ROOT / "examples/walkthrough/main.py"))
    assert capsys.readouterr().out.count("is right") == 8


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_docs_simulations(page: str) -> None:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    for block in blocks:
        code = compile(block, page, "exec")
        if "symfuse.simulate(" in block:
            exec(code, {"symfuse": symfuse, "torch": torch})
    assert any("symfuse.simulate(" in block for block in blocks)
