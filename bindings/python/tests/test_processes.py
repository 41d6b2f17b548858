"""Programs of their own: ranks under torchrun, the command, and a PyTorch whose NCCL is too old."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import symfuse
from symfuse import Kernels

# `os.environ` knows nothing of what `prepare_shared_gpu` has set.
ON_ONE_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_MODULE_LOADING": "LAZY",
}


def run(*command: object, **variables: str) -> tuple[int, str]:
    ended = subprocess.run(
        list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(ended.stdout)
    return ended.returncode, ended.stdout


def torchrun(scenario: str, kernels: Kernels) -> tuple[int, str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = Path(__file__).with_name("two_processes.py")
    return run(*launcher, program, scenario, kernels.folder, **ON_ONE_GPU)


@pytest.mark.gpu
def test_two_processes(kernels: Kernels) -> None:
    status, output = torchrun("ordinary_use", kernels)
    assert status == 0 and output.count("all is right") == 2


@pytest.mark.gpu
def test_a_failure_fails_the_next_synchronise(kernels: Kernels) -> None:
    status, output = torchrun("a_late_rank", kernels)
    assert status != 0 and "rank 1 did not reach" in output and "the result is [" not in output
    assert "_close_all" not in output


@pytest.mark.gpu
def test_a_program_that_crashes_does_not_wait_for_its_peers(kernels: Kernels) -> None:
    status, output = torchrun("a_crash", kernels)
    assert status != 0 and "KeyError" in output


def test_the_command_is_installed() -> None:
    command = Path(sysconfig.get_path("scripts")) / "symfuse"
    assert run(command, "--version") == (0, f"symfuse {symfuse.__version__}\n")
    assert run(command, *"bench all-reduce --backend cpu --ranks 2 -b 8 -e 8".split())[0] == 0


def test_nothing_of_pytorch_is_linked() -> None:
    status, libraries = run("ldd", symfuse._native.__file__, LD_PRELOAD="")
    assert status == 0 and not any(name in libraries for name in ("torch", "c10", "python", "cuda", "nccl"))


def test_the_simulators_signal_may_find_a_thread_inside_malloc(tmp_path: Path) -> None:
    library = tmp_path / "signalled_malloc.so"
    assert run("cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("signalled_malloc.c"))[0] == 0
    program = (
        "import ctypes, sys, symfuse; symfuse.simulate(1, lambda comm: None); ctypes.CDLL(sys.argv[1]).signal_threads()"
    )
    assert run("timeout", 60, sys.executable, "-c", program, library)[0] == 0


def test_an_old_nccl_is_answered_with_what_to_install(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    source, library = tmp_path / "nccl.c", tmp_path / "libnccl.so.2"
    source.write_text("int ncclGetVersion(int *version) { *version = 22705; return 0; }")
    assert run("cc", "-shared", "-fPIC", "-o", library, source)[0] == 0
    monkeypatch.setenv("SYMFUSE_NCCL", str(library))
    with pytest.raises(symfuse.Error, match=r"2\.27\.5 is loaded.*pip install .*nvidia-nccl-cu1"):
        symfuse._join._check_nccl()
