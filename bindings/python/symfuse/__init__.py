"""Fused GPU communication kernels for PyTorch, over NCCL's symmetric memory.

A `Communicator` has the collectives, the fused RMSNorm and a mixture of experts' calls, and launches your own Rust
kernels, which `build` compiles. `simulate` runs the same code on CPU tensors.
"""

from symfuse import _native
from symfuse._all_to_all_v import AllToAllV
from symfuse._build import Arch, Kernels, build
from symfuse._communicator import Communicator
from symfuse._kernel import Kernel
from symfuse._moe import Moe
from symfuse._moe_tensors import MoeBuffers, Pending, Received
from symfuse._native import Error
from symfuse._simulate import simulate

__all__ = [
    "AllToAllV",
    "Arch",
    "Communicator",
    "Error",
    "Kernel",
    "Kernels",
    "Moe",
    "MoeBuffers",
    "Pending",
    "Received",
    "build",
    "simulate",
]
__version__ = _native.VERSION
