"""Ranks on the CPU back end, each on a thread of its own."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Literal, TypeVar

import torch
from torch._subclasses import FakeTensorMode

from symfuse import _checks as check
from symfuse import _join, _native
from symfuse._communicator import Communicator
from symfuse._rank import Rank

T = TypeVar("T")


def simulate(
    ranks: int,
    function: Callable[[Communicator], T],
    *,
    timeout: float | timedelta | None = None,
    algorithm: Literal["lsa", "multimem", "nccl"] = "lsa",
    staging_bytes: int | None = None,
    check_races: bool = True,
) -> list[T]:
    """Calls `function` for each of `ranks` simulated ranks, and returns its results in their order.

    The ranks run the GPU's kernels on CPU tensors, with the same bits. Each is a thread, which starts in the caller's
    gradient mode. A call has ended when it returns. A race or a deadlock raises an `Error` that has its source lines.
    If a rank raises, the others' waits end, and its exception is raised here.

    Args:
        check_races: Without this it is several times quicker.

    The other arguments are those of `Communicator`.
    """
    check.in_range("ranks", ranks, 1, 128)
    if not callable(function):
        raise TypeError(f"`function` is of type {type(function).__name__}; pass a function of one communicator")
    world = _native.World.cpu(ranks, _join.settings(timeout, algorithm, staging_bytes, check_races=check_races))
    _let_threads_compile()
    is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    results: dict[int, T] = {}
    failures: list[BaseException] = []

    def run(index: int) -> bool:
        rank = None
        try:
            rank = Rank(world.rank(index), index, ranks, torch.device("cpu"))
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
                results[index] = function(Communicator._of(rank))
            rank.close()
        except BaseException as error:
            failures.append(error)
            if rank is not None:
                rank.abandon()
            return False
        return True

    world.each(run)
    if failures:
        raise first_cause(failures)
    return [results[index] for index in range(ranks)]


def _let_threads_compile() -> None:
    """With no GPU, the first thread that compiles gives PyTorch a stand-in for CUDA, and frees it when it ends.

    The next compilation would then crash. So the main thread is the first.
    """
    if threading.current_thread() is threading.main_thread():
        with FakeTensorMode():
            pass


def first_cause(failures: list[BaseException]) -> BaseException:
    """One rank's exception fails the others, and theirs may arrive first."""
    return min(failures, key=lambda it: (isinstance(it, _native.Error), getattr(it, "_blames_a_peer", False)))
