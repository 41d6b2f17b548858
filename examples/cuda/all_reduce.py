"""All-reduces PyTorch tensors with libsymfuse.so, on PyTorch's own NCCL communicator.

Usage: torchrun --nproc-per-node RANKS all_reduce.py PREFIX/lib/libsymfuse.so
"""

import os
import sys
from ctypes import CDLL, byref, c_char_p, c_size_t, c_void_p

import torch
import torch.distributed as dist

BFLOAT16, SUM = 9, 0

symfuse = CDLL(sys.argv[1])
symfuse.symfuseGetLastError.restype = c_char_p


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(symfuse.symfuseGetLastError().decode())


def values(rank: int) -> torch.Tensor:
    return ((torch.arange(1_000_003, device="cuda") * 7 + rank) % 13).bfloat16()


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    # Given a device, PyTorch makes the communicator at once.
    dist.init_process_group("nccl", device_id=device)
    nccl, comm = c_void_p(dist.group.WORLD._get_backend(device)._comm_ptr()), c_void_p()
    check(symfuse.symfuseCommCreate(byref(comm), nccl, None))

    tensor = values(dist.get_rank())
    data, stream = c_void_p(tensor.data_ptr()), c_void_p(torch.cuda.current_stream().cuda_stream)
    check(symfuse.symfuseAllReduce(data, data, c_size_t(tensor.numel()), BFLOAT16, SUM, comm, stream))
    torch.cuda.synchronize()

    assert torch.equal(tensor, sum(values(rank) for rank in range(dist.get_world_size())))
    print(f"rank {dist.get_rank()} has the right sums")
    check(symfuse.symfuseCommDestroy(comm))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
