"""Fused GPU communication kernels for PyTorch, over NCCL's symmetric memory.

A `Communicator` has the collectives and the fused RMSNorm, and launches your own Rust kernels, which `build` compiles.
`simulate` runs the same code on CPU tensors.
"""

from symfuse import _native
from symfuse._build import Arch, Kernels, build
from symfuse._communicator import Communicator
from symfuse._kernel import Kernel
from symfuse._native import Error
from symfuse._simulate import simulate

__all__ = ["Arch", "Communicator", "Error", "Kernel", "Kernels", "build", "simulate"]
__version__ = _native.VERSION
