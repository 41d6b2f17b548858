"""Programs that know only NCCL, with and without `libsymfuse_nccl.so`."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
from test_processes import ON_ONE_GPU, run

LIBRARY = Path(sysconfig.get_path("data")) / "lib/libsymfuse_nccl.so"
IN_FRONT = f"{LIBRARY} {os.environ.get('LD_PRELOAD', '')}".strip()
SECONDS = 120

each_size = pytest.mark.parametrize("size", [2, 4])
with_and_without = pytest.mark.parametrize("has_library", [False, True], ids=["alone", "library"])


def run_ranks(size: int, folder: Path, program: str, *arguments: object, preload: str) -> list[str]:
    """Returns each rank's output. They meet in `folder`, as a port might be another test's."""
    command = [sys.executable, str(Path(__file__).with_name(program)), str(folder), *map(str, arguments)]
    variables = os.environ | ON_ONE_GPU | {"LD_PRELOAD": preload, "SYMFUSE_DEBUG": "1", "WORLD_SIZE": str(size)}
    logs, ranks = [folder / f"rank{rank}.log" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                own = variables | {"RANK": str(rank), "LOCAL_RANK": str(rank), "PYTHONFAULTHANDLER": "1"}
                ranks.append(subprocess.Popen(command, env=own, stdout=output, stderr=output))
        deadline = time.monotonic() + SECONDS
        # The peers of a rank that has failed would wait for ever.
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            if time.monotonic() > deadline:
                for process in ranks:
                    # Python then prints where its threads are.
                    process.send_signal(signal.SIGABRT)
            time.sleep(0.1)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    outputs = [log.read_text() for log in logs]
    print(*outputs, sep="\n")
    assert statuses == [0] * size and all("all is right" in output for output in outputs)
    return outputs


def went_to(target: str, size: int, output: str) -> set[str]:
    return set(re.findall(rf"^symfuse: nccl(\w+) on {size} ranks: \d+ calls? to {target}", output, re.MULTILINE))


def loaded_nccl() -> str:
    """PyTorch's, or the one that was preloaded in its place."""
    return os.environ.get("SYMFUSE_NCCL") or re.findall(r"/\S*/libnccl\.so\S*", Path("/proc/self/maps").read_text())[0]


@pytest.mark.gpu
@each_size
@with_and_without
def test_data_and_tensor_parallelism(size: int, has_library: bool, tmp_path: Path) -> None:
    preload = IN_FRONT if has_library else os.environ.get("LD_PRELOAD", "")
    for output in run_ranks(size, tmp_path, "plain_pytorch.py", preload=preload):
        if has_library:
            assert went_to("symfuse", size, output) >= {"AllReduce", "AllGather", "ReduceScatter", "Bcast"}
            assert not went_to("NCCL", size, output)
        else:
            assert "symfuse:" not in output


@pytest.mark.gpu
@each_size
@with_and_without
def test_a_client_that_opens_it_by_path(size: int, has_library: bool, tmp_path: Path) -> None:
    opened = LIBRARY if has_library else loaded_nccl()
    for output in run_ranks(size, tmp_path, "plain_ctypes.py", loaded_nccl(), opened, preload=""):
        if has_library:
            assert went_to("symfuse", size, output) == {
                "AllReduce",
                "AllGather",
                "ReduceScatter",
                "Broadcast",
                "Reduce",
            }
            assert went_to("NCCL", size, output) - {"Send", "Recv"} == {"AllReduce"}
        else:
            assert "symfuse:" not in output


@pytest.mark.parametrize("command", [["true"], [sys.executable, "-c", "pass"]], ids=["true", "python"])
def test_it_does_nothing_in_a_process_without_nccl(command: list[str]) -> None:
    assert LIBRARY.is_file()
    assert run(*command, LD_PRELOAD=str(LIBRARY), SYMFUSE_DEBUG="1") == (0, "")
