"""What `test_processes.py` has torchrun start, with a scenario's name and the kernels' folder."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

import operators
import symfuse
from ranks import assert_same


def ordinary_use(kernels: symfuse.Kernels) -> None:
    # The program's end closes it.
    comm = symfuse.Communicator()
    data = torch.arange(1000.0, device="cuda") + comm.rank
    summed = comm.all_reduce(data)
    dist.all_reduce(data)
    assert_same(summed, data)

    operators.opcheck_all(comm, kernels)
    for mode in "default", "reduce-overhead":
        torch.compiler.reset()
        operators.check_compiled(comm, kernels, mode=mode)
        operators.check_compiled_gradient(comm, mode=mode)
    operators.check_compiled_experts(comm)

    # Its first call of a kind is in a capture, on another stream, and in a pool.
    graph, pool = torch.cuda.CUDAGraph(), comm.mem_pool(2**26)
    with torch.cuda.graph(graph, pool=torch.cuda._POOL_HANDLE(pool.id)):
        with pytest.raises(symfuse.Error, match="cannot capture"):
            comm.empty(4)
        largest = comm.all_reduce_(torch.full((2**21,), comm.rank, dtype=torch.int16, device="cuda"), "max")
    graph.replay()
    assert largest.eq(1).all()

    with symfuse.Communicator(dist.new_group(backend="gloo")) as second:
        assert_same(second.all_reduce(data), data * 2)
    group = dist.new_group([1])
    if comm.rank == 1:
        with symfuse.Communicator(group) as alone:
            assert (alone.rank, alone.size) == (0, 1)
            assert_same(alone.all_gather(data), data)
    else:
        with pytest.raises(ValueError, match="not in `group`"):
            symfuse.Communicator(group)
    dist.destroy_process_group()
    assert_same(comm.all_reduce(data), data * 2)
    print("all is right")


def a_late_rank(_: symfuse.Kernels) -> None:
    comm = symfuse.Communicator(timeout=3)
    if comm.rank == 1:
        time.sleep(60)
    print("the result is", comm.all_reduce(torch.ones(4, device="cuda")).tolist())


def a_crash(_: symfuse.Kernels) -> None:
    comm = symfuse.Communicator()
    if comm.rank == 1:
        time.sleep(600)
    comm.all_reduce(torch.ones(4, device="cuda"))
    raise KeyError("the program's own")


if __name__ == "__main__":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    globals()[sys.argv[1]](symfuse.Kernels(sys.argv[2]))
