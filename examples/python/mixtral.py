"""Shards the experts of a Mixtral block over the ranks, each of which has its own tokens, and checks its output.

    python mixtral.py --simulate 4
    torchrun --nproc-per-node 4 mixtral.py

It needs `transformers` 5. The weights are random.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, linear, silu
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import symfuse

# The rows of a grouped product's tile.
ALIGNMENT = 16


class ShardedBlock(nn.Module):
    """The whole router, and this rank's experts. To train it, sum the router's gradient over the ranks."""

    def __init__(self, block: Any, moe: symfuse.Moe) -> None:
        super().__init__()
        own = slice(moe.local_experts.start, moe.local_experts.stop)
        self.moe, self.top_k = moe, block.top_k
        self.router = nn.Parameter(block.gate.weight.detach().clone())
        self.gate_up = nn.Parameter(block.experts.gate_up_proj[own].detach().clone())
        self.down = nn.Parameter(block.experts.down_proj[own].detach().clone())

    def forward(self, tokens: Tensor) -> Tensor:
        weights, ids = linear(tokens, self.router).float().softmax(-1).topk(self.top_k)
        received = self.moe.dispatch(tokens, ids, weights / weights.sum(-1, keepdim=True))
        results = self.by_expert(received) if self.moe.layout == "by_expert" else self.by_rank(received)
        return self.moe.combine(results, received)

    def by_expert(self, received: symfuse.Received) -> Tensor:
        """Each expert has a run of rows, and the combine applies the weights."""
        ends = received.offsets[1:]
        return grouped_mm(gated(grouped_mm(received.rows, self.gate_up.mT, offs=ends)), self.down.mT, offs=ends)

    def by_rank(self, received: symfuse.Received) -> Tensor:
        """A row gets the weighted sum of its experts here. A fused kernel would skip the others, whose weight is 0."""
        results = torch.zeros_like(received.rows)
        assert received.weights is not None
        for expert, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            weight = (received.weights * (received.ids == expert)).sum(-1, keepdim=True)
            results = results + weight.to(results.dtype) * linear(gated(linear(received.rows, gate_up)), down)
        return results


def gated(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return silu(gate) * up


def random_block(hidden: int = 32) -> Any:
    """The same on every rank."""
    sizes: dict[str, Any] = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_attention_heads": 8}
    block, generator = MixtralSparseMoeBlock(MixtralConfig(**sizes)), torch.Generator().manual_seed(0)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=hidden**-0.5, generator=generator)
    return block


def shard(block: Any, comm: symfuse.Communicator, max_tokens: int, layout: Any = "by_expert") -> ShardedBlock:
    experts, hidden = block.gate.weight.shape
    moe = comm.moe(
        max_tokens=max_tokens,
        hidden=hidden,
        experts=experts,
        top_k=block.top_k,
        dtype=block.gate.weight.dtype,
        layout=layout,
        alignment=ALIGNMENT if layout == "by_expert" else 1,
    )
    return ShardedBlock(block, moe).to(comm.device)


@torch.no_grad()
def compare(comm: symfuse.Communicator) -> None:
    block = random_block()
    tokens = torch.randn(1 + comm.rank, block.gate.weight.shape[1])
    output = shard(block, comm, max_tokens=comm.size)(tokens.to(comm.device))
    torch.testing.assert_close(output.cpu(), block(tokens[None])[0])
    print(f"rank {comm.rank} has the unsharded block's output")


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulate", type=int, metavar="RANKS", help="run on the CPU")
    ranks = parser.parse_args(command_line).simulate
    if ranks is not None:
        symfuse.simulate(ranks, compare)
    elif "LOCAL_RANK" in os.environ:
        dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        with symfuse.Communicator() as comm:
            compare(comm)
        dist.destroy_process_group()
    else:
        parser.error("start it with torchrun, or pass --simulate RANKS")


if __name__ == "__main__":
    main()
