"""The two kinds of ranks that the tests run on, and their inputs."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import symfuse
from symfuse import Communicator
from symfuse._simulate import first_cause
from symfuse.testing import share_gpu

T = TypeVar("T")
Job = tuple[Callable[[Communicator], Any], dict[str, Any], Future[Any]]


class Ranks:
    """Simulated ones."""

    is_gpu = False

    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, function: Callable[[Communicator], T], **options: Any) -> list[T]:
        return symfuse.simulate(self.size, function, **options)

    def close(self) -> None:
        pass


class GpuRanks(Ranks):
    """PyTorch's NCCL ranks on one GPU. Their set-up is slow, so tests that have no options share a communicator."""

    is_gpu = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._jobs = [SimpleQueue[Job | None]() for _ in range(size)]
        self._open: dict[int, Communicator] = {}
        self._thread = threading.Thread(target=share_gpu, args=(size, self._serve), daemon=True)
        self._thread.start()

    def _serve(self, group: dist.ProcessGroup) -> None:
        rank = group.rank()
        while job := self._jobs[rank].get():
            function, options, future = job
            try:
                if rank not in self._open:
                    self._open[rank] = Communicator(group, **{"timeout": 20, "recoverable": True, **options})
                result = function(self._open[rank])
                self._open[rank].synchronize()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)
                if rank in self._open:
                    self._open[rank].abort()

    def run(self, function: Callable[[Communicator], T], **options: Any) -> list[T]:
        if options:
            self._close_communicators()
        futures = [Future[T]() for _ in self._jobs]
        for jobs, future in zip(self._jobs, futures, strict=True):
            jobs.put((function, options, future))
        failures = [error for future in futures if (error := future.exception())]
        if options or failures:
            self._close_communicators()
        if failures:
            raise first_cause(failures)
        return [future.result() for future in futures]

    def _close_communicators(self) -> None:
        while self._open:
            self._open.popitem()[1].__exit__(Exception)

    def close(self) -> None:
        self._close_communicators()
        for jobs in self._jobs:
            jobs.put(None)
        self._thread.join()


def small_integers(rank: int, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """From 0 to 2, so that eight ranks' sums and products are exact in most types."""
    return torch.randint(3, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def normal(seed: int, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_same(found: Tensor | None, expected: Tensor | None) -> None:
    """The shape, the dtype and every bit."""
    if found is None or expected is None:
        assert found is expected
        return
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    copies = (it.detach().cpu().clone(memory_format=torch.contiguous_format) for it in (found, expected))
    assert torch.equal(*(copy.view(-1).view(torch.uint8) for copy in copies)), f"{found} is not {expected}"
