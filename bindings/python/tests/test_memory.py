"""Symmetric tensors."""

import gc

import pytest
import torch

import symfuse
from ranks import Ranks, assert_same, small_integers
from symfuse import Communicator


def test_a_product_goes_straight_into_a_window(ranks: Ranks) -> None:
    rows = 4096 if ranks.is_gpu else 300
    lefts, right = [small_integers(rank, (rows, 8)) for rank in range(ranks.size)], small_integers(9, (8, 256))

    def check(comm: Communicator) -> torch.Tensor:
        product = comm.empty(rows, 256)
        assert (product.device, product.dtype, product.is_contiguous()) == (comm.device, torch.float32, True)
        torch.mm(lefts[comm.rank].to(comm.device), right.to(comm.device), out=product)
        comm.barrier()
        return comm.all_reduce_(product)

    # They outlive their communicators.
    for found in ranks.run(check, timeout=20):
        assert_same(found, torch.stack(lefts).sum(0) @ right)


def test_ranks_must_pass_the_same_part_of_a_window(ranks: Ranks) -> None:
    count = 2**22 if ranks.is_gpu else 2**18

    def call(comm: Communicator) -> None:
        comm.all_reduce_(comm.empty((2, count)).zero_()[comm.rank % 2])

    with pytest.raises(symfuse.Error, match="disagree"):
        ranks.run(call)


def test_a_window_is_released_once_all_ranks_have_dropped_it(ranks: Ranks) -> None:
    # Together they would be more than a GPU or a simulated rank has.
    count, turns = (2**33 // ranks.size, 20) if ranks.is_gpu else (2**29, 130)

    def check(comm: Communicator) -> None:
        kept = comm.empty(100, dtype=torch.int64).fill_(7)[50:]
        if comm.rank == 0:
            del kept
        for _ in range(turns):
            comm.empty(count, dtype=torch.uint8)
        assert comm.empty(0, 3).shape == (0, 3)
        if comm.rank != 0:
            assert kept.eq(7).all()

    ranks.run(check, timeout=20)


def test_a_pool_gives_symmetric_tensors(gpu_ranks: Ranks) -> None:
    def check(comm: Communicator) -> torch.cuda.MemPool:
        pool, ones = comm.mem_pool(2**26), torch.ones(2**22, device=comm.device)
        with torch.cuda.use_mem_pool(pool):
            halves = [ones * comm.rank, ones * 2]
        assert comm.all_reduce_(halves[0]).eq(sum(range(comm.size))).all()
        comm.barrier()
        # Only windows must be the same on all ranks.
        with pytest.raises(symfuse.Error, match="disagree"):
            comm.all_reduce_(halves[comm.rank % 2])
            comm.synchronize()
        pools.append(pool)
        return pool

    pools: list[torch.cuda.MemPool] = []
    with pytest.raises(symfuse.Error, match="disagree"):
        gpu_ranks.run(check)
    assert len(pools) == gpu_ranks.size
    with torch.cuda.use_mem_pool(pools[0]), pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**27, dtype=torch.uint8, device="cuda")
    pools.clear()
    gc.collect()
