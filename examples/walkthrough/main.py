from pathlib import Path

import torch

import symfuse

BLOCKS, SHARE = 2, 1000
kernels = symfuse.build(Path(__file__).parent / "kernels")


def run(comm: symfuse.Communicator) -> None:
    bias_relu = comm.load(kernels, "bias_relu", read_only=["parts", "bias"])
    parts = torch.full([BLOCKS * comm.size * SHARE], float(comm.rank), device=comm.device)
    bias = -torch.arange(len(parts), device=comm.device).remainder(50).float()
    output = torch.empty_like(parts, dtype=torch.bfloat16)
    bias_relu[BLOCKS, 256](parts, bias, output, SHARE)
    assert torch.equal(output, (sum(range(comm.size)) + bias).relu().bfloat16())
    print(f"rank {comm.rank} is right")


symfuse.simulate(8, run)
