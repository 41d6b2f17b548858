"""Times what communication adds to a decode step of Llama-3-8B-shaped layers, and what an eager call costs the host.

The ranks are threads that share the first GPU.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import symfuse
from symfuse.testing import prepare_shared_gpu, share_gpu

HIDDEN, MLP, HEADS, KV_HEADS, HEAD, CONTEXT, EPS = 4096, 14336, 32, 8, 128, 128, 1e-5
LAYERS, REPLAYS, ROUNDS, EAGER_CALLS = 4, 10, 21, 100
# A way to go from a partial sum to the next normalised input: who sums, and who adds the residual and normalises.
WAYS = [
    ("nobody", "PyTorch"),
    ("dist.all_reduce", "PyTorch"),
    ("nobody", "symfuse"),
    ("dist.all_reduce", "symfuse"),
    # The ranks only wait for each other. On one GPU that costs them the gaps that each would fill for the other.
    ("an empty call", "symfuse"),
    # Blocks that wait for a peer on the same GPU take its products' multiprocessors. An empty call has only one.
    ("an empty call, symfuse", "fused"),
    ("symfuse", "fused"),
    ("symfuse, in a window", "fused"),
]
Way = tuple[str, str]


class Rank:
    def __init__(self, group: dist.ProcessGroup, meeting: threading.Barrier) -> None:
        self.group, self.meeting, self.comm = group, meeting, symfuse.Communicator(group, timeout=30)
        self.stream, self.generator = torch.cuda.current_stream(), torch.Generator("cuda").manual_seed(group.rank())
        self.heads, self.kv_heads, mlp = (count // group.size() for count in (HEADS, KV_HEADS, MLP))
        self.norm = torch.ones(HIDDEN, dtype=torch.bfloat16, device="cuda")
        shapes = [
            ((self.heads + 2 * self.kv_heads) * HEAD, HIDDEN),
            (HIDDEN, self.heads * HEAD),
            (2 * mlp, HIDDEN),
            (HIDDEN, mlp),
        ]
        self.layers = [[self.random(*shape).mul_(0.01) for shape in shapes] for _ in range(LAYERS)]

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda", generator=self.generator)

    def settle(self) -> None:
        self.stream.synchronize()
        self.meeting.wait()

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """One rank at a time has the interpreter and the driver."""
        self.settle()
        for _ in range(self.comm.rank):
            self.meeting.wait()
        yield
        for _ in range(self.comm.rank, self.comm.size):
            self.meeting.wait()

    def join(self, way: Way, summand: Tensor, residual: Tensor) -> Tensor:
        summer, norm = way
        if summer.startswith("an empty call"):
            self.comm.all_reduce_(summand[:0])
        if norm == "fused":
            return self.comm.all_reduce_rms_norm(summand, residual, self.norm, EPS)
        if summer == "dist.all_reduce":
            dist.all_reduce(summand, group=self.group)
        if norm == "PyTorch":
            return rms_norm(residual.add_(summand), [HIDDEN], self.norm, EPS)
        return self.comm.add_rms_norm(summand, residual, self.norm, EPS)

    def step(self, way: Way, hidden: Tensor, summand: Tensor, cache: Tensor) -> Tensor:
        """Each token is that of another sequence, and attends to its `CONTEXT` earlier ones."""
        residual, tokens = hidden.clone(), len(hidden)
        for qkv, output, gate_up, down in self.layers:
            heads = linear(hidden, qkv).view(tokens, -1, HEAD)
            cache[:, :, :, -1] = heads[:, self.heads :].view(tokens, 2, -1, HEAD).transpose(0, 1)
            query = heads[:, : self.heads].view(tokens, self.kv_heads, -1, HEAD)
            attended = scaled_dot_product_attention(query, cache[0], cache[1]).reshape(tokens, -1)
            hidden = self.join(way, torch.mm(attended, output.t(), out=summand), residual)
            gate, up = linear(hidden, gate_up).chunk(2, dim=1)
            hidden = self.join(way, torch.mm(silu(gate) * up, down.t(), out=summand), residual)
        return hidden

    def time_steps(self, tokens: int) -> dict[Way, float]:
        """Each way's median microseconds for a layer."""
        hidden, cache = self.random(tokens, HIDDEN), self.random(2, tokens, self.kv_heads, CONTEXT, HEAD)
        window = self.comm.empty(tokens, HIDDEN, dtype=torch.bfloat16)
        plain, graphs, outputs = torch.zeros_like(hidden), {}, {}
        for way in WAYS:
            step = partial(self.step, way, hidden, window if "window" in way[0] else plain, cache)
            self.settle()
            step()
            with self.in_turn():
                graphs[way] = torch.cuda.CUDAGraph()
                graphs[way].capture_begin(capture_error_mode="thread_local")
                outputs[way] = step()
                graphs[way].capture_end()

        times: dict[Way, list[float]] = {way: [] for way in WAYS}
        for _ in range(ROUNDS):
            for way, graph in graphs.items():
                self.settle()
                start = time.perf_counter()
                for _ in range(REPLAYS):
                    graph.replay()
                self.settle()
                times[way].append((time.perf_counter() - start) * 1e6 / REPLAYS / LAYERS)
        for way in WAYS[-3:]:
            error = (outputs[way] - outputs[WAYS[1]]).float().norm() / outputs[WAYS[1]].float().norm()
            assert error < 0.05, f"{way} is {error:.1%} away from {WAYS[1]}"
        with self.in_turn():
            graphs.clear()
        return {way: statistics.median(times[way]) for way in WAYS}

    def time_host(self) -> dict[str, float]:
        """Each call's median microseconds, for one token."""
        data, residual = (torch.zeros(1, HIDDEN, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        calls: dict[str, Callable[[], object]] = {
            "dist.all_reduce": lambda: dist.all_reduce(data, group=self.group),
            "all_reduce_": lambda: self.comm.all_reduce_(data),
            "all_reduce": lambda: self.comm.all_reduce(data),
            "all_reduce_rms_norm_": lambda: self.comm.all_reduce_rms_norm_(data, residual, self.norm, EPS),
            "all_reduce_rms_norm": lambda: self.comm.all_reduce_rms_norm(data, residual, self.norm, EPS),
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for call in calls.values():
            call()
        for _ in range(ROUNDS):
            for name, call in calls.items():
                with self.in_turn():
                    start = time.perf_counter()
                    for _ in range(EAGER_CALLS):
                        call()
                    times[name].append((time.perf_counter() - start) * 1e6 / EAGER_CALLS)
        self.settle()
        return {name: statistics.median(times[name]) for name in calls}


def share(times: dict[Way, float], way: Way, norm: str) -> str:
    bare, with_nccl = times["nobody", norm], times["dist.all_reduce", norm]
    return f"{times[way] - bare:+6.1f} over {norm}'s norm alone, {(times[way] - bare) / (with_nccl - bare):4.0%}"


def measure(token_counts: list[int], meeting: threading.Barrier, group: dist.ProcessGroup) -> None:
    def report(line: str) -> None:
        if group.rank() == 0:
            print(f"{group.size()} ranks, {line}", flush=True)

    try:
        # `share_gpu` looks at each of PyTorch's calls, which would add to the host's times.
        with torch._C.DisableTorchFunction(), (rank := Rank(group, meeting)).comm:
            for tokens in token_counts:
                times = rank.time_steps(tokens)
                for way, microseconds in times.items():
                    added = "; ".join(share(times, way, norm) for norm in ("PyTorch", "symfuse"))
                    report(
                        f"{tokens} tokens, sum by {way[0]:22} norm {way[1]:7} {microseconds:6.1f} µs a layer; {added}"
                    )
            report("host µs for a call: " + "; ".join(f"{name} {time:.1f}" for name, time in rank.time_host().items()))
    except BaseException:
        meeting.abort()
        raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=[2, 4, 8])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512])
    arguments = parser.parse_args()
    prepare_shared_gpu(arguments.ranks)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    measured = partial(measure, arguments.tokens, threading.Barrier(arguments.ranks))
    share_gpu(arguments.ranks, measured, reserved_bytes=2**32)


if __name__ == "__main__":
    main()
