"""The operators under `opcheck`, `torch.compile` and CUDA graphs, and on other streams."""

import threading
from collections.abc import Callable

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import operators
import routed
import symfuse
from ranks import Ranks, assert_same, small_integers
from symfuse import Communicator, Kernels


def test_opcheck(kernels: Kernels) -> None:
    """`two_processes.py` does the same on a GPU, with two ranks."""
    symfuse.simulate(1, lambda comm: operators.opcheck_all(comm, kernels))


def test_compiled_calls_are_all_made_and_in_order(kernels: Kernels) -> None:
    """Rank 0 is compiled, and its peer makes each call eagerly."""

    def check(comm: Communicator) -> None:
        operators.check_compiled(comm, kernels, disable=comm.rank != 0)
        operators.check_compiled_gradient(comm, disable=comm.rank != 0)

    symfuse.simulate(2, check)


def test_compiled_experts_have_the_eager_outputs_and_gradients() -> None:
    """Inductor takes half a minute over them, so it is left to `two_processes.py`."""
    symfuse.simulate(
        2, lambda comm: operators.check_compiled_experts(comm, backend="aot_eager", disable=comm.rank != 0)
    )


def test_modes_and_the_profiler_see_the_operators() -> None:
    def check(comm: Communicator) -> None:
        def calls(data: torch.Tensor) -> torch.Tensor:
            return comm.all_reduce_(comm.all_gather(data))

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            calls(torch.ones(2))
        assert {"symfuse::all_gather", "symfuse::all_reduce_"} <= {event.name for event in profile.events() or []}
        assert make_fx(calls)(torch.ones(2)).code.count("torch.ops.symfuse.") == 2

    symfuse.simulate(1, check)


def captured(
    comm: Communicator, capturing: threading.Lock, calls: Callable[[], list[torch.Tensor]]
) -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]:
    graph = torch.cuda.CUDAGraph()
    calls()
    torch.cuda.current_stream().synchronize()
    comm.barrier()
    with capturing, torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
        results = calls()
    comm.barrier()
    return graph, results


def test_a_graph_replays_every_kind_of_call(gpu_ranks: Ranks, kernels: Kernels) -> None:
    capturing = threading.Lock()

    def check(comm: Communicator) -> torch.cuda.CUDAGraph:
        calls, input = operators.every_kind_of_call(comm, kernels), torch.zeros(2 * comm.size, 16, device=comm.device)
        graph, results = captured(comm, capturing, lambda: calls(input))
        for turn in range(20):
            input.copy_(small_integers(10 * turn + comm.rank, input.shape))
            graph.replay()
            for found, expected in zip(results, calls(input), strict=True):
                assert_same(found, expected)
        return graph

    gpu_ranks.run(check)


def test_a_graph_replays_experts_with_changing_routes(gpu_ranks: Ranks) -> None:
    capturing = threading.Lock()

    @torch.no_grad()
    def check(comm: Communicator) -> torch.cuda.CUDAGraph:
        calls = operators.every_routed_call(comm, has_windows=True)
        own = routed.batch(comm.rank, routed.MAX_TOKENS).on(comm)
        graph, results = captured(comm, capturing, lambda: calls(own))
        for turn in range(20):
            fresh = routed.batch(100 * turn + comm.rank, routed.MAX_TOKENS)
            for tensor, values in zip(own, fresh, strict=True):
                tensor.copy_(values)
            graph.replay()
            assert_same(results[0], routed.expected_sums(*fresh))
            for found, expected in zip(results, calls(own), strict=True):
                assert_same(found, expected)
        return graph

    gpu_ranks.run(check)


def test_a_call_is_on_the_current_stream_and_its_tensors_may_be_dropped(gpu_ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        sums = []
        for turn in range(50):
            # The host runs ahead, and the allocator hands the last turn's memory out again.
            torch.cuda._sleep(100_000 * (1 + comm.rank))
            sums.append(comm.all_reduce(torch.full((300, 100), turn, device=comm.device).t()).sum())
        assert torch.stack(sums).tolist() == [30_000 * comm.size * turn for turn in range(50)]

    gpu_ranks.run(check)
