"""One rank's calls."""

import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse import _collectives as collectives
from symfuse import _join, _memory, _norm
from symfuse._all_to_all_v import AllToAllV
from symfuse._build import Kernels
from symfuse._kernel import Kernel
from symfuse._moe import Layout, Moe
from symfuse._norm import Scale
from symfuse._rank import Rank, on_host
from symfuse._reductions import Op


class Communicator:
    """One rank of a group. All its ranks create it together, and then make the same calls in the same order.

    A call is queued on the current stream. Tensors may have any strides, and must be on `device`. A *chunk* is a rank's
    equal part of the first dimension. A method whose name ends in `_` works in place, and returns its input.

    A wrong argument raises a `TypeError` or a `ValueError`, and nothing is written. A call that fails on the GPU, as
    when a rank is late or the ranks disagree, fills its outputs with NaNs, and the next call raises an `Error`.

    Like a process group, it lasts until it is closed or the program ends.

    Args:
        group: By default the world.
        device: This rank's GPU. By default it is the one that the group is bound to, or else the current one.
        timeout: How long a rank waits for another, in seconds. By default it is `SYMFUSE_TIMEOUT`, or ten minutes.
        algorithm: 'multimem' sums in the NVLink switch, in no fixed order. 'nccl' makes NCCL's own calls, for GPUs
            without peer access, and has no fused norm.
        staging_bytes: The scratch memory for tensors that are not symmetric, by default 32 MiB.
        tuning_file: What `symfuse tune` wrote, by default `SYMFUSE_TUNING`.
        recoverable: By default a failure also ends the CUDA context, so that the next synchronise raises. With this it
            does not, and you must call `synchronize` before you trust a result.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        device: torch.device | str | int | None = None,
        timeout: float | timedelta | None = None,
        algorithm: Literal["lsa", "multimem", "nccl"] = "lsa",
        staging_bytes: int | None = None,
        tuning_file: str | os.PathLike[str] | None = None,
        recoverable: bool = False,
    ) -> None:
        settings = _join.settings(timeout, algorithm, staging_bytes, tuning_file=tuning_file, recoverable=recoverable)
        self._rank = _join.join(group, device, settings)

    @classmethod
    def _of(cls, rank: Rank) -> "Communicator":
        comm = cls.__new__(cls)
        comm._rank = rank
        return comm

    @property
    def rank(self) -> int:
        """This rank's number in the group. A `root` is such a number too."""
        return self._rank.index

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return self._rank.size

    @property
    def device(self) -> torch.device:
        """Its GPU, or the CPU if it is simulated."""
        return self._rank.device

    def all_reduce(self, input: Tensor, op: Op = "sum", *, out: Tensor | None = None) -> Tensor:
        """The reduction of all ranks' `input`. Sums and averages have a gradient."""
        return collectives.ALL_REDUCE.call(self._rank, input, out, op)

    def all_reduce_(self, input: Tensor, op: Op = "sum") -> Tensor:
        """`all_reduce` in place."""
        return collectives.ALL_REDUCE.call_in_place(self._rank, input, op)

    def broadcast(self, input: Tensor | None, root: int = 0, *, out: Tensor | None = None) -> Tensor:
        """The root's `input`. The others' gives only the shape and the dtype, and may be `None` beside an `out`."""
        return collectives.BROADCAST.call(self._rank, input, out, root=root)

    def broadcast_(self, input: Tensor, root: int = 0) -> Tensor:
        """`broadcast` in place."""
        return collectives.BROADCAST.call_in_place(self._rank, input, root=root)

    def reduce(self, input: Tensor, op: Op = "sum", root: int = 0, *, out: Tensor | None = None) -> Tensor | None:
        """The reduction of all ranks' `input` on the root. The others get `None`, and ignore `out`."""
        reduced = collectives.REDUCE.call(self._rank, input, out, op, root)
        return reduced if self.rank == root else None

    def reduce_(self, input: Tensor, op: Op = "sum", root: int = 0) -> Tensor:
        """`reduce` in place. Only the root's `input` changes."""
        return collectives.REDUCE.call_in_place(self._rank, input, op, root)

    def all_gather(self, input: Tensor, *, out: Tensor | None = None) -> Tensor:
        """All ranks' `input`, joined along the first dimension; `out` may also stack them. It has a gradient."""
        return collectives.ALL_GATHER.call(self._rank, input, out)

    def all_gather_(self, input: Tensor) -> Tensor:
        """Sends this rank's chunk of `input`, and receives the others."""
        return collectives.ALL_GATHER.call_in_place(self._rank, input)

    def reduce_scatter(self, input: Tensor, op: Op = "sum", *, out: Tensor | None = None) -> Tensor:
        """This rank's chunk of the reduction. Sums and averages have a gradient."""
        return collectives.REDUCE_SCATTER.call(self._rank, input, out, op)

    def reduce_scatter_(self, input: Tensor, op: Op = "sum") -> Tensor:
        """`reduce_scatter` into this rank's chunk of `input`. The other chunks stay as they are."""
        return collectives.REDUCE_SCATTER.call_in_place(self._rank, input, op)

    def all_to_all(self, input: Tensor, *, out: Tensor | None = None) -> Tensor:
        """This rank's chunk of each rank's `input`, in their order. It has a gradient."""
        return collectives.ALL_TO_ALL.call(self._rank, input, out)

    def all_to_all_(self, input: Tensor) -> Tensor:
        """`all_to_all` in place, by way of a copy."""
        return collectives.ALL_TO_ALL.call_in_place(self._rank, input)

    def gather(self, input: Tensor, root: int = 0, *, out: Tensor | None = None) -> Tensor | None:
        """What `all_gather` gives, on the root. The others get `None`, and ignore `out`."""
        gathered = collectives.GATHER.call(self._rank, input, out, root=root)
        return gathered if self.rank == root else None

    def gather_(self, input: Tensor, root: int = 0) -> Tensor:
        """Sends this rank's chunk of `input` to the same place in the root's."""
        return collectives.GATHER.call_in_place(self._rank, input, root=root)

    def scatter(self, input: Tensor | None, root: int = 0, *, out: Tensor | None = None) -> Tensor:
        """This rank's chunk of the root's `input`. The others' is as in `broadcast`."""
        return collectives.SCATTER.call(self._rank, input, out, root=root)

    def scatter_(self, input: Tensor, root: int = 0) -> Tensor:
        """Receives this rank's chunk of `input` from the same place in the root's."""
        return collectives.SCATTER.call_in_place(self._rank, input, root=root)

    def all_reduce_rms_norm(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        *,
        weight_bias: float = 0.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """Sums `input` over the ranks, adds that into `residual`, and returns the RMSNorm of each token of it.

        It is one kernel, with the bits of `all_reduce` and then `add_rms_norm`. It has no gradient.

        Args:
            input: Of `float16` or `bfloat16`. Its last dimension is a token, of up to 32,768 elements.
            residual: Like `input`, and updated in place. With `None`, the sum itself is normalised.
            weight: As long as a token, of the same dtype or of `float32`.
            weight_bias: What is added to `weight` in `float32`, which is 1 for Gemma.
        """
        return _norm.call(self._rank, True, input, residual, weight, eps, weight_bias, out)[0]

    def all_reduce_rms_norm_(
        self, input: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, weight_bias: float = 0.0
    ) -> Tensor:
        """`all_reduce_rms_norm`, written over `input`."""
        return _norm.call_in_place(self._rank, True, input, residual, weight, eps, weight_bias)

    def all_reduce_rms_norm_fp8(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        scale: Scale,
        *,
        weight_bias: float = 0.0,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`all_reduce_rms_norm`, divided by a scale and rounded to `float8_e4m3fn`. Returns values and scales.

        Args:
            scale: A float, or a tensor of one `float32`, and then no scales are returned. Or 'token' or 'group', for a
                `float32` scale for each token, or for each 128 elements of it, along the last dimension.
        """
        return _norm.call(self._rank, True, input, residual, weight, eps, weight_bias, out, quantises=True, scale=scale)

    def add_rms_norm(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        *,
        weight_bias: float = 0.0,
        out: Tensor | None = None,
    ) -> Tensor:
        """`all_reduce_rms_norm` without the sum, which a rank may call alone."""
        return _norm.call(self._rank, False, input, residual, weight, eps, weight_bias, out)[0]

    def add_rms_norm_(
        self, input: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, weight_bias: float = 0.0
    ) -> Tensor:
        """`add_rms_norm`, written over `input`."""
        return _norm.call_in_place(self._rank, False, input, residual, weight, eps, weight_bias)

    def add_rms_norm_fp8(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        scale: Scale,
        *,
        weight_bias: float = 0.0,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`all_reduce_rms_norm_fp8` without the sum."""
        return _norm.call(
            self._rank, False, input, residual, weight, eps, weight_bias, out, quantises=True, scale=scale
        )

    def moe(
        self,
        *,
        max_tokens: int,
        hidden: int,
        experts: int,
        top_k: int,
        dtype: torch.dtype = torch.bfloat16,
        layout: Layout = "by_expert",
        alignment: int = 1,
        max_blocks: int | None = None,
    ) -> Moe:
        """Sets up a mixture of experts until the communicator is closed. All ranks do so together, and wait.

        Args:
            max_tokens: The most tokens that one rank has in a call.
            experts: Those of all ranks together, up to 1,024. A token picks `top_k` of them, up to 16.
            dtype: That of the tokens and the results: `float32`, `float16` or `bfloat16`.
            layout: 'by_expert' gives a row for each route, grouped by expert. 'by_rank' gives one for each token.
            alignment: By expert, every expert's rows start at a multiple of this.
            max_blocks: The most blocks of a kernel, which leaves multiprocessors to other work.
        """
        sizes = {"max_tokens": max_tokens, "hidden": hidden, "experts": experts, "top_k": top_k, "alignment": alignment}
        return Moe(self._rank, sizes, dtype, layout, max_blocks)

    def all_to_all_v(self, *, max_bytes: int, max_blocks: int | None = None) -> AllToAllV:
        """Sets up an all-to-all whose counts are tensors, as `moe` does a mixture of experts.

        Args:
            max_bytes: The most that one rank sends to one rank in a call.
        """
        return AllToAllV(self._rank, max_bytes, max_blocks)

    def empty(self, *size: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """A symmetric tensor, which large calls use with no copy. All ranks ask together for the same, and wait.

        Where one rank passes a part of it to a call, all must pass the same part. Once all have dropped it, the next
        `empty`, `mem_pool` or `close` releases its memory.
        """
        return _memory.empty(self._rank, size, torch.get_default_dtype() if dtype is None else dtype)

    def mem_pool(self, nbytes: int) -> torch.cuda.MemPool:
        """A pool of `nbytes` of symmetric memory, for `torch.cuda.use_mem_pool`. All ranks ask together, and wait.

        They must then allocate and free alike in it. PyTorch takes 2 MiB at a time for tensors of up to 1 MiB, and
        20 MiB for those of up to 10 MiB. When the pool is used up, it is out of memory.
        """
        return _memory.mem_pool(self._rank, nbytes)

    def load(
        self,
        kernels: Kernels,
        name: str,
        *,
        read_only: Iterable[str] = (),
        per_rank: Iterable[str] = (),
        barriers: int = 256,
        mailbox_threads: int = 0,
        board_slots: int = 0,
        grid_barrier: bool = False,
        multimem: bool = False,
        staging_bytes: int = 32 * 2**20,
    ) -> Kernel:
        """Loads one of your kernels until the communicator is closed. All ranks do so together, and wait.

        The kernel must use a peer's memory only between two barriers, or through mailboxes.

        Args:
            read_only: The `SymPtr` parameters that it does not write to.
            per_rank: The values in which ranks may differ.
            barriers: The most blocks of a launch. With 0 its blocks wait for nobody, and may be any number.
            staging_bytes: The memory for copies of the `SymPtr` arguments that are not symmetric. They must fit in it.

        The other arguments are those of Rust's `Requirements`.
        """
        requirements = {
            "barriers": barriers,
            "mailbox_threads": mailbox_threads,
            "board_slots": board_slots,
            "grid_barrier": bool(grid_barrier),
            "multimem": bool(multimem),
            "staging_bytes": staging_bytes,
        }
        return Kernel(self._rank, kernels, name, read_only, per_rank, requirements)

    def check(self) -> None:
        """Raises the `Error` of a call that has failed by now. It does not wait."""
        self._rank.native.check()

    def synchronize(self) -> None:
        """Waits for this rank's calls on all streams, and raises the `Error` of one that has failed."""
        with on_host(self.device, "synchronize"):
            self._rank.native.synchronize()

    def barrier(self) -> None:
        """Waits on the host until all ranks have called it."""
        with on_host(self.device, "barrier"):
            self._rank.native.barrier()

    def abort(self) -> None:
        """Fails this rank, and ends its waits. Any thread may call it, and the CUDA context lives on."""
        self._rank.native.abort()

    def close(self) -> None:
        """Synchronises, and releases all but the symmetric tensors in use. Replay no graph of its calls after this."""
        self._rank.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Closes it. Behind an exception it aborts first, as the peers may never come."""
        if kind is None:
            self._rank.close()
        else:
            self._rank.abandon()

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}, on {self.device}>"
