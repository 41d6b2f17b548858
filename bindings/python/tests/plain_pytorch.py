"""One rank of a PyTorch program that knows nothing of symfuse. Its argument is the folder in which the ranks meet."""

import copy
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

WIDTH, BATCH = 256, 32


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)).cuda()


def random_batch() -> Tensor:
    """All ranks draw the same."""
    return torch.randn(BATCH, WIDTH).cuda()


def own_rows(batch: Tensor) -> Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def train_data_parallel() -> None:
    whole = mlp()
    replica = copy.deepcopy(whole)
    with torch.no_grad():
        # Only the broadcast of rank 0's weights makes the replicas agree.
        for weight in replica.parameters():
            weight.add_(dist.get_rank())
    # Small buckets, so that a step has several all-reduces.
    parallel = DistributedDataParallel(replica, bucket_cap_mb=1)
    optimizer = torch.optim.SGD([*whole.parameters(), *parallel.parameters()], lr=1.0)
    for _ in range(4):
        inputs, targets = random_batch(), random_batch()
        optimizer.zero_grad()
        mse_loss(whole(inputs), targets).backward()
        mse_loss(parallel(own_rows(inputs)), own_rows(targets)).backward()
        for found, right in zip(replica.parameters(), whole.parameters(), strict=True):
            assert_close(found.grad, right.grad, rtol=1e-3, atol=1e-6)
        optimizer.step()
    assert_close(replica.state_dict(), whole.state_dict(), rtol=1e-3, atol=1e-5)


def sharded(whole: nn.Module, mesh: DeviceMesh, rows: Shard | None) -> nn.Module:
    plan = {"0": ColwiseParallel(input_layouts=rows), "2": RowwiseParallel(output_layouts=rows)}
    return parallelize_module(copy.deepcopy(whole), mesh, plan, src_data_rank=None)


def replay_tensor_parallel() -> None:
    """The first block ends in an all-reduce. The second begins with an all-gather and ends in a reduce-scatter."""
    mesh, blocks = init_device_mesh("cuda", (dist.get_world_size(),)), (mlp(), mlp())
    first, second, inputs = sharded(blocks[0], mesh, None), sharded(blocks[1], mesh, Shard(0)), random_batch()

    def step() -> Tensor:
        # Adding the residual waits for the collective, which must be within the capture.
        hidden = own_rows(inputs + first(inputs))
        output: Tensor = hidden + second(hidden)
        return output

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            step()
        torch.cuda.synchronize()
        # The process group's watchdog polls the events of those calls, which a capture forbids.
        time.sleep(0.3)
        with torch.cuda.graph(graph, stream=stream):
            output = step()
        for _ in range(3):
            inputs.copy_(random_batch())
            graph.replay()
            hidden = inputs + blocks[0](inputs)
            assert_close(output, own_rows(hidden + blocks[1](hidden)), rtol=1e-4, atol=1e-4)
    # NCCL keeps a communicator until its graphs are gone.
    graph.reset()


if __name__ == "__main__":
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", rank=rank, world_size=size, device_id=device)
    train_data_parallel()
    replay_tensor_parallel()
    dist.destroy_process_group()
    print("all is right", flush=True)
