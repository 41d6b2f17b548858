"""A user's crate, which is in `kernels`."""

import os
import shutil
import struct
from pathlib import Path
from typing import Any

import pytest
import torch

import symfuse
from ranks import Ranks, assert_same, small_integers
from symfuse import Communicator, Kernels

needs_rust = pytest.mark.skipif(shutil.which("cargo") is None, reason="there is no Rust")


def test_they_are_listed_as_they_were_declared(kernels: Kernels) -> None:
    assert kernels.names == ["add", "echo", "scaled_sum"]
    assert "scaled_sum(send: SymPtr<f32>, recv: SymPtr<bf16>, count: u64, scale: f32, waits: u8)" in repr(kernels)


def test_a_kernel_that_communicates_takes_tensors_of_every_kind(ranks: Ranks, kernels: Kernels) -> None:
    inputs = [small_integers(rank, (7, 50)) for rank in range(ranks.size)]
    expected = (torch.stack(inputs).sum(0) / 2).bfloat16()

    def check(comm: Communicator) -> None:
        scaled_sum = comm.load(kernels, "scaled_sum", read_only="send")
        send, recv = inputs[comm.rank].to(comm.device), torch.zeros(7, 50, dtype=torch.bfloat16, device=comm.device)
        symmetric = comm.empty(7, 50).copy_(send), comm.empty(2, 7, 50, dtype=torch.bfloat16).zero_()[1]
        strided = send.t().contiguous().t(), recv.t().contiguous().t()
        for input, out in (send, recv), symmetric, strided:
            scaled_sum[1, 64](input, out, input.numel(), waits=1, scale=0.5)
            assert_same(out, expected)
        scaled_sum[1, 64](send[:0], recv[:0], 0, 0.5, 1)

    ranks.run(check)


def test_values_arrive_whole(ranks: Ranks, kernels: Kernels) -> None:
    def check(comm: Communicator) -> None:
        echo = comm.load(kernels, "echo", per_rank=["tiny"])
        rows = torch.arange(6, dtype=torch.int32, device=comm.device)
        seen = torch.zeros(6, dtype=torch.float64, device=comm.device)
        echo[1, 1](comm.rank - 128, 3, rows, 2**64 - 1, struct.pack("2H", 1, 515), 0.1, seen)
        assert seen.tolist() == [comm.rank - 128, 3, 5, 2**32 - 1, 515, 0.1]

        add, counts = comm.load(kernels, "add", barriers=0), torch.zeros(1200, dtype=torch.int32, device=comm.device)
        add[(150, 2), (2, 1, 2), 1024](counts, 5)
        assert counts.eq(5).all()

    ranks.run(check)


def test_arguments_are_checked_against_the_declaration(ranks: Ranks, kernels: Kernels) -> None:
    def check(comm: Communicator) -> None:
        scaled_sum, echo = comm.load(kernels, "scaled_sum", barriers=1, staging_bytes=2**14), comm.load(kernels, "echo")
        send, recv = torch.ones(8, device=comm.device), torch.zeros(8, dtype=torch.bfloat16, device=comm.device)
        right: dict[str, Any] = {"send": send, "recv": recv, "count": 8, "scale": 1.0, "waits": 1}
        for kind, name, value in [
            (TypeError, "send", send.double()),
            (TypeError, "send", 0),
            (TypeError, "count", 8.0),
            (TypeError, "scale", "1"),
            (TypeError, "scale", send[0]),
            (ValueError, "count", -1),
            (ValueError, "waits", 256),
            (ValueError, "recv", send.view(torch.bfloat16)),
            (ValueError, "send", send.repeat(2**10)),
        ]:
            with pytest.raises(kind, match=f"`{name}`"):
                scaled_sum[1, 32](**{**right, name: value})
        grids: list[tuple[Any, str]] = [((0, 32), "`blocks`"), ((2, 32), "barrier"), ((1, 512), "256"), (1, "threads")]
        for grid, message in grids:
            with pytest.raises((TypeError, ValueError), match=message):
                scaled_sum[grid](**right)
        with pytest.raises(TypeError, match=r"scaled_sum\(send: SymPtr<f32>.* got 2 arguments"):
            scaled_sum[1, 32](send, recv)
        for rows, pair, message in [
            (send[:3], bytes(3), "`pair.* 4 bytes"),
            (send[:4], bytes(4), "`rows.* a multiple of 12"),
            (recv[1:7], bytes(4), "`rows.* starts at a multiple of 4"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                echo[1, 1](0, 0, rows, 0, pair, 0, send.double())
        assert recv.eq(0).all()
        scaled_sum[1, 32](**right)
        assert recv.eq(comm.size).all()

        with pytest.raises(ValueError, match=r"no such kernel; the closest are \['scaled_sum'"):
            comm.load(kernels, "scale_sum")
        with pytest.raises(ValueError, match="`read_only` has 'count'"):
            comm.load(kernels, "scaled_sum", read_only=["count"])

    ranks.run(check)


@pytest.mark.parametrize("wrong", [torch.Tensor.double, torch.Tensor.tolist])
def test_a_peer_never_takes_the_launch_behind_a_refused_one(ranks: Ranks, kernels: Kernels, wrong: Any) -> None:
    def call(comm: Communicator) -> None:
        scaled_sum = comm.load(kernels, "scaled_sum")
        send, recv = torch.ones(8, device=comm.device), torch.zeros(8, dtype=torch.bfloat16, device=comm.device)
        if comm.rank == 1:
            with pytest.raises(TypeError):
                scaled_sum[1, 32](wrong(send), recv, 8, 1.0, 1)
        scaled_sum[1, 32](send, recv, 8, 1.0, 1)

    with pytest.raises(symfuse.Error, match="refused"):
        ranks.run(call)


def test_ranks_that_differ_in_a_value_fail(ranks: Ranks, kernels: Kernels) -> None:
    outputs = []

    def call(comm: Communicator) -> None:
        send, recv = torch.ones(8, device=comm.device), torch.zeros(8, dtype=torch.bfloat16, device=comm.device)
        outputs.append(recv)
        comm.load(kernels, "scaled_sum")[1, 32](send, recv, 8, comm.rank, 1)

    with pytest.raises(symfuse.Error, match="disagree on the values that are not `per_rank`"):
        ranks.run(call)
    assert outputs and all(recv.isnan().all() for recv in outputs)


@pytest.mark.parametrize(("count", "waits", "message"), [(8, 0, "race"), (9, 1, "bounds|outside|end")])
def test_the_simulator_reports_a_fault_with_its_line(kernels: Kernels, count: int, waits: int, message: str) -> None:
    def call(comm: Communicator) -> None:
        comm.load(kernels, "scaled_sum")[1, 4](torch.ones(8), torch.zeros(8).bfloat16(), count, 1.0, waits)

    with pytest.raises(symfuse.Error, match=message) as raised:
        symfuse.simulate(2, call)
    assert "src/lib.rs:" in str(raised.value)


@pytest.mark.parametrize(("threads", "amount", "message"), [(4, 13, "panicked"), (5, 1, "bounds")])
def test_a_kernel_that_panics_fails_its_rank(
    ranks: Ranks, kernels: Kernels, threads: int, amount: int, message: str
) -> None:
    def call(comm: Communicator) -> None:
        comm.load(kernels, "add")[1, threads](torch.zeros(4, dtype=torch.int32, device=comm.device), amount)

    with pytest.raises(symfuse.Error, match=message):
        ranks.run(call)


def test_a_panic_prints_its_backtrace_before_another_thread_runs(
    kernels: Kernels, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capfd: pytest.CaptureFixture[str]
) -> None:
    """That outlasts a simulated thread's turn, and a second panic meanwhile would abort the process."""
    # A library reads the variable once, so this takes a new one.
    monkeypatch.setenv("RUST_BACKTRACE", "full")
    fresh = Kernels(shutil.copytree(kernels.folder, tmp_path / "fresh"))
    with pytest.raises(symfuse.Error, match="the kernel panicked: an unlucky amount"):
        symfuse.simulate(1, lambda comm: comm.load(fresh, "add")[1, 4](torch.zeros(4, dtype=torch.int32), 13))
    assert capfd.readouterr().err.count("stack backtrace:") == 1


def test_a_copy_of_the_folder_opens_and_a_damaged_one_is_refused(kernels: Kernels, tmp_path: Path) -> None:
    assert Kernels(shutil.copytree(kernels.folder, tmp_path / "a copy")).names == kernels.names
    os.utime(tmp_path / "a copy/cpu.so")
    with pytest.raises(ValueError, match="has changed since"):
        Kernels(tmp_path / "a copy")
    damaged = shutil.copytree(kernels.folder, tmp_path / "damaged")
    (damaged / "cpu.so").write_bytes(b"")
    for folder in damaged, tmp_path, tmp_path / "absent":
        with pytest.raises(ValueError, match="holds no built kernels"):
            Kernels(folder)


@needs_rust
def test_a_build_that_fails_says_why(tmp_path: Path, work_dir: Path) -> None:
    with pytest.raises(ValueError, match=r"Cargo\.toml"):
        symfuse.build(tmp_path)
    assert not any(tmp_path.iterdir())
    with pytest.raises(ValueError, match="`archs` has 'sm_70'"):
        symfuse.build(tmp_path, archs=["sm_70"])  # type: ignore[list-item]
    with pytest.raises(symfuse.Error, match="absent"):
        symfuse.build(Path(__file__).parent / "kernels", features="absent", archs=["sm_90"], work_dir=work_dir)
