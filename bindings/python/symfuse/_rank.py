"""The open ranks. An operator's arguments are tensors and plain values, so it finds its rank by name."""

import atexit
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch

from symfuse import _native

if TYPE_CHECKING:
    from symfuse._kernel import Kernel
    from symfuse._moe_plan import Plan

_OPEN: dict[str, "Rank"] = {}
_NUMBERS = itertools.count()


class Rank:
    def __init__(self, native: _native.Rank, index: int, size: int, device: torch.device) -> None:
        self.native, self.index, self.size, self.device = native, index, size, device
        self.is_simulated = device.type == "cpu"
        # The compiler's cache knows a graph by this name, and its shapes depend on the index and the size.
        self.name = f"communicator {next(_NUMBERS)}, rank {index} of {size}"
        self.kernels: dict[int, Kernel] = {}
        self.moes: dict[str, Plan] = {}
        with torch.inference_mode(False):
            self._leaf = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        _OPEN[self.name] = self

    def stream(self) -> int:
        # `torch.cuda.current_stream` takes longer than a launch. Compiled code makes this same call.
        return 0 if self.is_simulated else torch._C._cuda_getCurrentRawStream(self.device.index)

    def link(self) -> torch.Tensor | None:
        """An input that has autograd record a call on all ranks, though they may differ in what requires a gradient."""
        return self._leaf if torch.is_grad_enabled() else None

    def refuse(self, part: int | None = None) -> None:
        """Takes the place of a call that has raised, so that the peers cannot pair theirs with this rank's next.

        `part` is the number of the kernel, mixture of experts or all-to-all whose call it is.
        """
        if not torch.compiler.is_dynamo_compiling():
            with suppress(_native.Error):
                self.native.refuse(part, self.stream())

    @contextmanager
    def refusing(self, part: int, *, unless: bool = False) -> Iterator[None]:
        """Surrounds the checks of an operator's real implementation."""
        try:
            yield
        except BaseException:
            if not unless:
                self.refuse(part)
            raise

    def close(self) -> None:
        if self.name in _OPEN:
            with on_host(self.device, "close"):
                del _OPEN[self.name]
                self.native.close()

    def abandon(self) -> None:
        """Closes without waiting for the peers."""
        self.native.abort()
        # The rank's own error, or PyTorch's if that has ended the CUDA context.
        with suppress(RuntimeError):
            self.close()


@contextmanager
def on_host(device: torch.device, call: str) -> Iterator[None]:
    """Surrounds a call that waits for the GPU or the peers."""
    is_cuda = device.type == "cuda"
    with torch.cuda.device(device.index if is_cuda else -1):
        if is_cuda and torch.cuda.is_current_stream_capturing():
            raise _native.Error(
                f"`{call}` waits on the host, so a graph cannot capture it; call it outside the capture"
            )
        yield


def find(name: str) -> Rank:
    try:
        return _OPEN[name]
    except KeyError:
        raise _native.Error(f"{name} is closed; create another") from None


@atexit.register
def _close_all() -> None:
    # After an uncaught exception the peers may never make the calls that this rank has queued.
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for rank in list(_OPEN.values()):
        if has_crashed:
            rank.abandon()
        else:
            rank.close()
