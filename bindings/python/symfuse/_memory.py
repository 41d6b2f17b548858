"""Tensors in windows, which peers can load from and store to."""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from symfuse import _checks as check
from symfuse import _native
from symfuse._rank import Rank, on_host

_MAX_BYTES = 2**48
# The caching allocator's segments are multiples of this.
_SEGMENT_BYTES = 2**21
# PyTorch may call a pool's allocator after the pool has gone, and does not keep it alive.
_ALLOCATORS: dict[tuple[int, int], object] = {}


class _DeviceBytes:
    """PyTorch keeps it, and so the window, while any tensor has its memory."""

    def __init__(self, window: _native.Window, count: int) -> None:
        self.window = window
        self.__cuda_array_interface__ = {
            "shape": (count,),
            "typestr": "|u1",
            "data": (window.address, False),
            "version": 2,
        }


def empty(rank: Rank, size: Sequence[int | Sequence[int]], dtype: torch.dtype) -> Tensor:
    check.of_type("dtype", dtype, torch.dtype, "a `torch.dtype`")
    lengths = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = [check.in_range("size", length, 0, _MAX_BYTES) for length in lengths]
    count = math.prod(shape) * dtype.itemsize
    if count > _MAX_BYTES:
        raise ValueError(f"`size` is {tuple(shape)}, which takes {count} bytes and fits no memory")
    # An empty tensor has a byte too, so that ranks which ask for different sizes are told.
    count = max(count, 1)
    with on_host(rank.device, "empty"):
        window = rank.native.alloc(count)
        if rank.is_simulated:
            host_bytes = (ctypes.c_uint8 * count).from_address(window.address)
            vars(host_bytes)["window"] = window
            storage = torch.frombuffer(host_bytes, dtype=torch.uint8).untyped_storage()
        else:
            storage = torch.as_tensor(_DeviceBytes(window, count), device=rank.device).untyped_storage()
    # It is no view, so autograd and the compiler treat it as any other new tensor.
    return torch.empty(0, dtype=dtype, device=rank.device).set_(storage).resize_(shape)


def mem_pool(rank: Rank, nbytes: int) -> torch.cuda.MemPool:
    check.in_range("nbytes", nbytes, 1, _MAX_BYTES)
    if rank.is_simulated:
        raise _native.Error("PyTorch has no pools of CPU memory; on simulated ranks, use `empty`")
    with on_host(rank.device, "mem_pool"):
        heap = _native.Pool(rank.native.alloc(math.ceil(nbytes / _SEGMENT_BYTES) * _SEGMENT_BYTES), rank.device.index)
        allocator = _ALLOCATORS.setdefault(heap.functions, torch._C._cuda_customAllocator(*heap.functions))
        pool = torch.cuda.MemPool(allocator)  # type: ignore[arg-type]
    vars(pool)["_heap"] = heap
    return pool
