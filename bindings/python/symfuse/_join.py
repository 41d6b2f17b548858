"""How the ranks of a PyTorch group come to share a communicator.

It is a new NCCL communicator, and the group only carries its id. So PyTorch's watchdog, aborts and teardown never meet
our windows, and no private handle of PyTorch's is needed.
"""

import os
import secrets
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from symfuse import _checks as check
from symfuse import _native
from symfuse._rank import Rank, on_host

# With the process id, which a fork changes, it tells this process from all others.
_PROCESS = secrets.randbits(63)
# Ranks that are threads of this process, and wait for the first one to make their world.
_WAITING: dict[int, Future[_native.World]] = {}


def settings(
    timeout: float | timedelta | None,
    algorithm: str,
    staging_bytes: int | None,
    *,
    tuning_file: str | os.PathLike[str] | None = None,
    recoverable: bool = True,
    check_races: bool = True,
) -> _native.Settings:
    check.of_type("timeout", timeout, (int, float, timedelta, type(None)), "seconds, or a `timedelta`")
    check.of_type("algorithm", algorithm, str, "'lsa', 'multimem' or 'nccl'")
    check.of_type("tuning_file", tuning_file, (str, os.PathLike, type(None)), "a path")
    if staging_bytes is not None:
        check.in_range("staging_bytes", staging_bytes, 0, 2**48)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return _native.Settings(seconds, algorithm, staging_bytes, tuning_file, bool(recoverable), bool(check_races))


def join(group: dist.ProcessGroup | None, device: torch.device | str | int | None, chosen: _native.Settings) -> Rank:
    if not torch.cuda.is_available():
        raise _native.Error("PyTorch finds no GPU; `symfuse.simulate` runs ranks without one")
    group = _member_of(group)
    gpu = _gpu_of(group, device)
    _check_nccl()
    with on_host(gpu, "Communicator"):
        world, index = _meet(group, gpu, chosen)
        return Rank(world.rank(index), group.rank(), group.size(), gpu)


def _member_of(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise ValueError("`group` is None, and there is no default group; call `dist.init_process_group` first")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not in `group`; only its members create the communicator")
    check.of_type("group", group, (dist.ProcessGroup, dist.ProcessGroupNCCL), "a process group")
    return group


def _gpu_of(group: dist.ProcessGroup, device: torch.device | str | int | None) -> torch.device:
    gpu = torch.device(getattr(group, "bound_device_id", None) or "cuda" if device is None else device)
    index = torch.cuda.current_device() if gpu.index is None else gpu.index
    if gpu.type != "cuda" or index >= torch.cuda.device_count():
        raise ValueError(f"`device` is {gpu}; pass one of this process's {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def _check_nccl() -> None:
    try:
        _native.check_nccl()
    except _native.Error as error:
        cuda = (torch.version.cuda or "13").split(".")[0]
        mend = f"Upgrade PyTorch, or only its NCCL with `pip install --upgrade --no-deps nvidia-nccl-cu{cuda}`"
        raise _native.Error(f"{error}. {mend}") from None


def _meet(group: dist.ProcessGroup, gpu: torch.device, chosen: _native.Settings) -> tuple[_native.World, int]:
    """The ranks that this process has, and this one's place among them."""
    ticket, own = secrets.randbits(63), Future[_native.World]()
    _WAITING[ticket] = own
    try:
        rows = _all_gather(group, gpu, [_PROCESS ^ os.getpid(), gpu.index, ticket])
        processes, devices, tickets = zip(*rows, strict=True)
        if len(set(processes)) > 1:
            unique_id = _native.unique_id() if group.rank() == 0 else bytes(128)
            unique_id = bytes(_all_gather(group, gpu, list(unique_id))[0])
            return _native.World.join(unique_id, group.rank(), group.size(), gpu.index, chosen), 0
        # Ranks that share a GPU must know of each other.
        if group.rank() == 0:
            _hand_over([_WAITING[ticket] for ticket in tickets], devices, chosen)
        return own.result(), group.rank()
    finally:
        del _WAITING[ticket]


def _hand_over(ranks: list[Future[_native.World]], devices: tuple[int, ...], chosen: _native.Settings) -> None:
    try:
        world = _native.World.gpu(devices, chosen)
    except BaseException as error:
        for rank in ranks:
            rank.set_exception(error)
    else:
        for rank in ranks:
            rank.set_result(world)


def _all_gather(group: dist.ProcessGroup, gpu: torch.device, row: list[int]) -> list[list[int]]:
    own = torch.tensor(row, dtype=torch.int64, device=gpu)
    rows = own.new_empty(group.size(), len(row))
    # `dist.all_gather` knows only the groups that `dist` has made.
    group.allgather([list(rows)], [own]).wait()
    # While a copy to the host waits for the GPU, it holds up the other threads that share that GPU.
    torch.cuda.current_stream().synchronize()
    return rows.tolist()
