"""The operators under `opcheck`, `torch.compile` and CUDA graphs, and on other streams."""

import threading

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import operators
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


def test_modes_and_the_profiler_see_the_operators() -> None:
    def check(comm: Communicator) -> None:
        def calls(data: torch.Tensor) -> torch.Tensor:
            return comm.all_reduce_(comm.all_gather(data))

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            calls(torch.ones(2))
        assert {"symfuse::all_gather", "symfuse::all_reduce_"} <= {event.name for event in profile.events() or []}
        assert make_fx(calls)(torch.ones(2)).code.count("torch.ops.symfuse.") == 2

    symfuse.simulate(1, check)


def test_a_graph_replays_every_kind_of_call(gpu_ranks: Ranks, kernels: Kernels) -> None:
    capturing = threading.Lock()

    def check(comm: Communicator) -> torch.cuda.CUDAGraph:
        calls, graph = operators.every_kind_of_call(comm, kernels), torch.cuda.CUDAGraph()
        input = torch.zeros(2 * comm.size, 16, device=comm.device)
        calls(input)
        torch.cuda.current_stream().synchronize()
        comm.barrier()
        with capturing, torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
            results = calls(input)
        comm.barrier()
        for turn in range(20):
            input.copy_(small_integers(10 * turn + comm.rank, input.shape))
            graph.replay()
            for found, expected in zip(results, calls(input), strict=True):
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
