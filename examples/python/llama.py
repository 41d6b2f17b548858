"""Generates text with a Llama-style model whose layers are sharded over the ranks.

    python llama.py --simulate 3
    torchrun --nproc-per-node 3 llama.py

It needs `transformers`. The number of ranks must divide the model's key-value heads, of which the default has three.
"""

import argparse
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM, AutoTokenizer

import symfuse


@dataclass
class Layer:
    """A rank's heads and its part of the MLP, each with the norm that follows it."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    attention_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    mlp_norm: Tensor
    past: tuple[Tensor, Tensor] | None = None


class Shard:
    """One rank's part of the model, for one sequence."""

    def __init__(self, model: Any, comm: symfuse.Communicator) -> None:
        config, blocks = model.config, model.model.layers
        if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
            raise ValueError(f"this shards Llama models without biases, and {config.name_or_path} is not one")
        if config.num_key_value_heads % comm.size != 0:
            raise ValueError(f"{comm.size} ranks cannot share {config.num_key_value_heads} key-value heads evenly")

        def whole(module: Any) -> Tensor:
            weight: Tensor = module.weight.detach().to(comm.device)
            return weight

        def part(module: Any, dim: int = 0) -> Tensor:
            weight: Tensor = module.weight.detach().tensor_split(comm.size, dim)[comm.rank]
            return weight.contiguous().to(comm.device)

        self.comm, self.config, self.rotary, self.position = comm, config, model.model.rotary_emb, 0
        self.embedding, self.head = whole(model.model.embed_tokens), whole(model.lm_head)
        norms = [whole(block.input_layernorm) for block in blocks] + [whole(model.model.norm)]
        self.first_norm = norms[0]
        self.layers = [
            Layer(
                query=part(block.self_attn.q_proj),
                key=part(block.self_attn.k_proj),
                value=part(block.self_attn.v_proj),
                output=part(block.self_attn.o_proj, dim=1),
                attention_norm=whole(block.post_attention_layernorm),
                gate=part(block.mlp.gate_proj),
                up=part(block.mlp.up_proj),
                down=part(block.mlp.down_proj, dim=1),
                mlp_norm=next_norm,
            )
            for block, next_norm in zip(blocks, norms[1:], strict=True)
        ]

    def logits(self, tokens: list[int]) -> Tensor:
        """Takes the prompt, or the one token that follows what it has seen."""
        comm, eps, residual = self.comm, self.config.rms_norm_eps, self.embedding[tokens]
        positions = torch.arange(self.position, self.position + len(tokens))[None]
        cos, sin = (it.to(residual) for it in self.rotary(torch.empty(0), positions))
        self.position += len(tokens)

        hidden = comm.add_rms_norm(residual, None, self.first_norm, eps)
        for layer in self.layers:
            # Each projection leaves a partial sum. One kernel completes it, adds the residual and normalises.
            partial = linear(self.attend(layer, hidden, cos, sin), layer.output)
            hidden = comm.all_reduce_rms_norm_(partial, residual, layer.attention_norm, eps)
            partial = linear(silu(linear(hidden, layer.gate)) * linear(hidden, layer.up), layer.down)
            hidden = comm.all_reduce_rms_norm_(partial, residual, layer.mlp_norm, eps)
        return linear(hidden, self.head)

    def attend(self, layer: Layer, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(weight: Tensor) -> Tensor:
            return linear(hidden, weight).view(1, len(hidden), -1, self.config.head_dim).transpose(1, 2)

        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return heads * cos + torch.cat([-second, first], dim=-1) * sin

        query, key, value = rotated(heads(layer.query)), rotated(heads(layer.key)), heads(layer.value)
        if layer.past is not None:
            key, value = torch.cat([layer.past[0], key], dim=2), torch.cat([layer.past[1], value], dim=2)
        attended = scaled_dot_product_attention(query, key, value, is_causal=layer.past is None, enable_gqa=True)
        layer.past = key, value
        return attended[0].transpose(0, 1).flatten(1)

    def generate(self, prompt: list[int], count: int, end: int) -> list[int]:
        """All ranks have the same bits, so they choose the same tokens."""
        tokens: list[int] = []
        while len(tokens) < count and end not in tokens:
            tokens.append(int(self.logits(tokens[-1:] or prompt)[-1].argmax()))
        return tokens


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--simulate", type=int, metavar="RANKS", help="run on the CPU")
    arguments = parser.parse_args(command_line)
    if arguments.simulate is None and "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, or pass --simulate RANKS")

    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]

    def answer(comm: symfuse.Communicator) -> None:
        tokens = Shard(model, comm).generate(prompt, arguments.tokens, tokenizer.eos_token_id)
        if comm.rank == 0:
            print(tokenizer.decode(tokens, skip_special_tokens=True))

    if arguments.simulate is not None:
        symfuse.simulate(arguments.simulate, answer, check_races=False)
    else:
        dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        with symfuse.Communicator() as comm:
            answer(comm)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
