"""Ranks that are threads and share one GPU, for tests and benchmarks on a machine that has too few.

Their kernels wait for each other, so between two ranks' launches nothing may wait for the whole GPU, as
`torch.cuda.synchronize`, `empty_cache`, the start of `torch.cuda.graph` and the first use of a kernel of cuBLAS, cuDNN
or Triton do. Do those between two calls of `Communicator.barrier`. It needs NCCL 2.30.3 or later.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store
from torch.overrides import TorchFunctionMode

from symfuse import _native
from symfuse._simulate import first_cause

__all__ = ["prepare_shared_gpu", "share_gpu"]

T = TypeVar("T")


class _WaitingBeforeCopies(TorchFunctionMode):
    """A copy to or from the host waits for its stream with a lock of the driver's held, which other ranks then need."""

    _COPIES = frozenset(
        {"as_tensor", "copy_", "cpu", "cuda", "item", "tensor", "to", "tolist"}
        | {"__bool__", "__float__", "__format__", "__index__", "__int__", "__repr__"}
        # An index may be a list, which is copied.
        | {"__getitem__", "__setitem__"}
    )

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if getattr(function, "__name__", None) in self._COPIES and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return function(*arguments, **options or {})


def prepare_shared_gpu(ranks: int) -> None:
    """Sets the variables that let up to `ranks` ranks share a GPU. Call it before CUDA or a thread starts."""
    if torch.cuda.is_initialized():
        raise _native.Error("CUDA has started, and reads its variables only once; call `prepare_shared_gpu` first")
    _native.prepare_shared_gpu(ranks)


def share_gpu(ranks: int, function: Callable[[dist.ProcessGroup], T], *, reserved_bytes: int = 2**28) -> list[T]:
    """Calls `function` with each rank's NCCL process group, on the current GPU, and returns its results in their order.

    Each rank has a stream of its own, for which PyTorch's allocator has taken `reserved_bytes` beforehand.
    """
    store, device = HashStore(), torch.device("cuda", torch.cuda.current_device())
    # The first call ranks the attention back ends, with no lock. A rank that came in between would warm up another one
    # than it later uses, and load that while its peers' kernels wait.
    torch.nn.functional.scaled_dot_product_attention(*torch.zeros(3, 1, 1, 1, 8, device=device))
    streams = [torch.cuda.Stream(device) for _ in range(ranks)]
    for stream in streams:
        with torch.cuda.stream(stream):
            # Small tensors have segments of their own.
            [torch.empty(count, dtype=torch.uint8, device=device) for count in [reserved_bytes, *[2**20] * 16]]
    results: dict[int, T] = {}
    failures: list[BaseException] = []
    groups = [_nccl_group(store, rank, ranks) for rank in range(ranks)]

    def run(rank: int) -> None:
        try:
            # Autograd has one thread for each GPU, on which one rank would wait for another.
            with torch.cuda.stream(streams[rank]), torch.autograd.set_multithreading_enabled(False):
                groups[rank]._get_backend(device).eager_connect_single_device(device)
                with _WaitingBeforeCopies():
                    results[rank] = function(groups[rank])
                streams[rank].synchronize()
        except BaseException as error:
            failures.append(error)

    _on_threads(ranks, run)
    _on_threads(ranks, lambda rank: groups[rank].abort() if failures else groups[rank].shutdown())
    if failures:
        raise first_cause(failures)
    return [results[rank] for rank in range(ranks)]


def _nccl_group(store: Store, rank: int, ranks: int) -> dist.ProcessGroup:
    """`dist.new_group` would do this, but knows of one rank in a process."""
    group, nccl = dist.ProcessGroup(store, rank, ranks), dist.ProcessGroup.BackendType.NCCL
    backend = dist.ProcessGroupNCCL(store, rank, ranks, dist.ProcessGroupNCCL.Options())
    group._register_backend(torch.device("cuda"), nccl, backend)
    group._set_default_backend(nccl)
    return group


def _on_threads(ranks: int, run: Callable[[int], None]) -> None:
    threads = [threading.Thread(target=run, args=(rank,), name=f"rank {rank}", daemon=True) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
