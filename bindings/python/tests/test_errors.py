"""Wrong arguments, and ranks that fail."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.distributed import ReduceOp

import symfuse
from ranks import Ranks, assert_same
from symfuse import Communicator


def freed(tensor: Tensor) -> Tensor:
    view = tensor.clone()[1:]
    view.untyped_storage().resize_(0)
    return view


# Each is given a communicator and a tensor of 24 by 8 `bfloat16` ones.
REFUSED: list[tuple[type[Exception], str, Callable[[Any, Tensor], object]]] = [
    (TypeError, "`input` is of type list", lambda comm, x: comm.all_reduce([x])),
    (TypeError, "`input` is of type NoneType", lambda comm, x: comm.all_reduce_(None)),
    (TypeError, "`input` is of type NoneType", lambda comm, x: comm.all_reduce(None, out=x)),
    (TypeError, "`out` is of type list", lambda comm, x: comm.all_gather(x, out=[x])),
    (TypeError, "`input` is sparse", lambda comm, x: comm.all_reduce(x.cpu().to_sparse().to(x.device))),
    (TypeError, "`out` is of torch.float32", lambda comm, x: comm.all_reduce(x, out=x.float())),
    (TypeError, "`input` is of torch.bool, which has no 'avg'", lambda comm, x: comm.all_reduce(x.bool(), "avg")),
    (
        TypeError,
        "`input` is of torch.complex64, which has no 'max'",
        lambda comm, x: comm.reduce(x.float() * 1j, "max"),
    ),
    (TypeError, "`op` is 0", lambda comm, x: comm.all_reduce(x, 0)),
    (ValueError, "`op` is 'bxor'", lambda comm, x: comm.all_reduce(x, ReduceOp.BXOR)),
    (TypeError, "`root` is of type float", lambda comm, x: comm.broadcast(x, 1.0)),
    (ValueError, "`op` is 'mean'", lambda comm, x: comm.all_reduce(x, "mean")),
    (ValueError, "`root` is -1", lambda comm, x: comm.gather(x, -1)),
    (ValueError, "`root` is 8", lambda comm, x: comm.scatter_(x, 8)),
    (ValueError, r"`out` has shape \(8, 24\)", lambda comm, x: comm.all_reduce(x, out=x.t())),
    (ValueError, r"`input` has shape \(23, 8\)", lambda comm, x: comm.reduce_scatter(x[1:])),
    (ValueError, r"`input` has shape \(\)", lambda comm, x: comm.all_to_all(x[0, 0])),
    (ValueError, r"`input` has shape \(23, 8\)", lambda comm, x: comm.all_gather_(x[1:])),
    (ValueError, "`input` is written, and several", lambda comm, x: comm.all_reduce_(x[0].expand(2, 8))),
    (ValueError, "`out`.*overlap|overlap.*`out`", lambda comm, x: comm.all_reduce(x[1:], out=x[:-1])),
    (TypeError, "`input` is of torch.float32", lambda comm, x: comm.all_reduce_rms_norm(x.float(), None, x[0], 1e-6)),
    (TypeError, "`weight` is of torch.float16", lambda comm, x: comm.add_rms_norm(x, None, x[0].half(), 1e-6)),
    (TypeError, "`residual` is of type int", lambda comm, x: comm.all_reduce_rms_norm_(x, 0, x[0], 1e-6)),
    (TypeError, "`eps` is of type NoneType", lambda comm, x: comm.all_reduce_rms_norm(x, None, x[0], None)),
    (TypeError, "`scale` is of torch.bfloat16", lambda comm, x: comm.add_rms_norm_fp8(x, None, x[0], 1e-6, x[0, 0])),
    (ValueError, "`input` has no dimension", lambda comm, x: comm.all_reduce_rms_norm(x[0, 0], None, x[0], 1e-6)),
    (ValueError, r"`weight` has shape \(7,\)", lambda comm, x: comm.all_reduce_rms_norm(x, None, x[0, 1:], 1e-6)),
    (ValueError, r"`residual` has shape \(8,\)", lambda comm, x: comm.all_reduce_rms_norm(x, x[1], x[0], 1e-6)),
    (ValueError, "`residual`", lambda comm, x: comm.all_reduce_rms_norm(x, x, x[0].clone(), 1e-6)),
    (ValueError, "`eps`", lambda comm, x: comm.all_reduce_rms_norm(x, None, x[0], -1.0)),
    (ValueError, "`scale` is 'row'", lambda comm, x: comm.all_reduce_rms_norm_fp8(x, None, x[0], 1e-6, "row")),
    (ValueError, "scale is 0", lambda comm, x: comm.all_reduce_rms_norm_fp8(x, None, x[0], 1e-6, 0.0)),
    (ValueError, "storage has been freed", lambda comm, x: comm.all_reduce(freed(x))),
    (ValueError, "`size` is -1", lambda comm, x: comm.empty(4, -1)),
    (TypeError, "`dtype` is of type str", lambda comm, x: comm.empty(4, dtype="float32")),
]


def test_a_wrong_argument_is_named_and_nothing_is_written(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        ones = torch.ones(24, 8, dtype=torch.bfloat16, device=comm.device)
        for kind, message, call in REFUSED:
            with pytest.raises(kind, match=message):
                call(comm, ones)
        with pytest.raises(ValueError, match=r"`input` is on (cpu|meta)"):
            comm.all_reduce(ones.to("cpu" if ranks.is_gpu else "meta"))
        assert_same(comm.all_reduce(ones), torch.full_like(ones, comm.size))

    ranks.run(check)


@pytest.mark.parametrize("wrong", [lambda x: [x], lambda x: x.expand(2, 4), lambda x: x.to("meta")])
def test_a_peer_never_takes_the_call_behind_a_refused_one(ranks: Ranks, wrong: Callable[[Tensor], Any]) -> None:
    def call(comm: Communicator) -> None:
        ones = torch.ones(4, device=comm.device)
        if comm.rank == 1:
            with pytest.raises((TypeError, ValueError)):
                comm.all_reduce_(wrong(ones))
        comm.all_reduce_(ones)

    with pytest.raises(symfuse.Error, match="refused"):
        ranks.run(call)


@pytest.mark.parametrize(("fault", "message"), [("longer", "disagree on the count"), ("absent", "rank 1")])
def test_a_failed_call_leaves_nans_and_raises(ranks: Ranks, fault: str, message: str) -> None:
    messages, done = {}, threading.Barrier(ranks.size)

    def call(comm: Communicator) -> None:
        data = torch.ones(5 if comm.rank == 1 else 4, device=comm.device)
        if (comm.rank, fault) != (1, "absent"):
            with pytest.raises(symfuse.Error) as raised:
                comm.all_reduce_(data)
                comm.synchronize()
            messages[comm.rank] = str(raised.value)
            assert data.isnan().all()
            with pytest.raises(symfuse.Error):
                comm.all_reduce(data)
        done.wait(30)

    with pytest.raises(symfuse.Error):
        ranks.run(call, timeout=1 if fault == "absent" else 20)
    assert any(message in found for found in messages.values()), messages


def test_simulate_raises_the_exception_that_ended_the_others() -> None:
    def call(comm: Communicator) -> None:
        if comm.rank == 2:
            raise KeyError("mine")
        comm.all_reduce(torch.ones(4))

    with pytest.raises(KeyError, match="mine"):
        symfuse.simulate(3, call)


def test_ctrl_c_ends_a_simulation() -> None:
    has_ended = threading.Event()

    def call(comm: Communicator) -> None:
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGINT)
            assert has_ended.wait(30)
        with suppress(symfuse.Error):
            comm.all_reduce(torch.ones(4))
        has_ended.set()

    # A shell starts its background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        symfuse.simulate(2, call)
    assert has_ended.is_set()


def test_a_closed_communicator_says_so() -> None:
    (comm,) = symfuse.simulate(1, lambda comm: comm)
    for call in lambda: comm.all_reduce(torch.ones(4)), lambda: comm.empty(4), comm.synchronize:
        with pytest.raises(symfuse.Error, match="is closed"):
            call()
    comm.close()


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (ValueError, "ranks", 0),
        (TypeError, "function", None),
        (ValueError, "timeout", -1),
        (TypeError, "timeout", "5s"),
        (ValueError, "algorithm", "ring"),
        (ValueError, "staging_bytes", -1),
        (ValueError, "staging_bytes", 1),
    ],
)
def test_a_wrong_option_is_named(kind: type[Exception], option: str, value: object) -> None:
    options: dict[str, Any] = {"ranks": 2, "function": lambda comm: None, option: value}
    with pytest.raises(kind, match=f"`{option}`"):
        symfuse.simulate(**options)


def test_a_communicator_says_what_it_lacks() -> None:
    with pytest.raises(
        (symfuse.Error, ValueError), match="init_process_group" if torch.cuda.is_available() else "no GPU"
    ):
        Communicator()
