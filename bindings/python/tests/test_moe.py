"""Dispatch, combine and the all-to-all with counts on the device, against plain PyTorch."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import symfuse
from ranks import Ranks, assert_same, normal, small_integers
from routed import (
    EXPERTS,
    HIDDEN,
    LAYOUTS,
    MAX_TOKENS,
    TOP_K,
    Batch,
    batch,
    expected_sums,
    expert_results,
    layer,
    new_moe,
    split_layer,
    uneven_batch,
)
from symfuse import Communicator, Moe, Received


def assert_delivered(moe: Moe, received: Received, batches: list[Batch], scales: list[Tensor] | None = None) -> None:
    """Each route to this rank has its row, in the documented place."""
    assert received.weights is not None and (received.scales is None) == (scales is None)
    rows, weights = received.rows.cpu(), received.weights.cpu()
    routes = sorted(
        (expert - moe.local_experts.start, rank, token, pick)
        for rank, sent in enumerate(batches)
        for token, picks in enumerate(sent.ids.tolist())
        for pick, expert in enumerate(picks)
        if expert in moe.local_experts
    )
    if moe.layout == "by_expert":
        counts = [sum(route[0] == expert for route in routes) for expert in range(len(moe.local_experts))]
        offsets = [sum(-(-count // 4) * 4 for count in counts[:expert]) for expert in range(len(counts) + 1)]
        assert (received.counts.tolist(), received.offsets.tolist()) == (counts, offsets)
        places = [offset + row for offset, count in zip(offsets, counts, strict=False) for row in range(count)]
        origins = [(rank * MAX_TOKENS + token) * TOP_K + pick for _, rank, token, pick in routes]
        assert received.origins.cpu()[places].tolist() == origins
    else:
        places = [rank * len(rows) // len(batches) + token for _, rank, token, _ in routes]
        ids = torch.full((len(rows), TOP_K), -1, dtype=torch.int32)
        for row, (expert, _, _, pick) in zip(places, routes, strict=True):
            ids[row, pick] = expert
        assert_same(received.ids, ids)
    for row, (_, rank, token, pick) in zip(places, routes, strict=True):
        assert_same(rows[row], batches[rank].tokens[token])
        assert_same(
            weights[row] if moe.layout == "by_expert" else weights[row, pick], batches[rank].weights[token, pick]
        )
        if received.scales is not None and scales is not None:
            assert_same(received.scales[row], scales[rank][token])


@pytest.mark.parametrize(("layout", "dtype"), [("by_expert", torch.bfloat16), ("by_rank", torch.float16)])
def test_rows_arrive_in_their_places_and_results_come_home(ranks: Ranks, layout: str, dtype: torch.dtype) -> None:
    @torch.no_grad()
    def check(comm: Communicator) -> range:
        moe = new_moe(comm, layout, dtype=dtype)
        batches = [uneven_batch(rank, dtype) for rank in range(comm.size)]
        own, expected = batches[comm.rank].on(comm), expected_sums(*batches[comm.rank])
        received = moe.dispatch(*own)
        assert len(received.rows) == moe.max_rows == moe.rows_for(MAX_TOKENS)
        assert_delivered(moe, received, batches)

        # Other calls may come between a dispatch and its combine.
        other_kinds = Batch(own.tokens.t().contiguous().t(), own.ids.int(), own.weights.bfloat16())
        assert_same(layer(moe, other_kinds), expected)
        assert_same(moe.combine(expert_results(moe, received), received), expected)
        assert_same(split_layer(moe, own), expected)

        step = batch(10 + comm.rank, 1, dtype)
        assert len(moe.dispatch(*step.on(comm), max_tokens=1).rows) == moe.rows_for(1) < moe.max_rows
        assert_same(layer(moe, step.on(comm), max_tokens=1), expected_sums(*step))
        assert layer(moe, batch(0, 0, dtype).on(comm), max_tokens=0).shape == (0, HIDDEN)
        return moe.local_experts

    assert [expert for experts in ranks.run(check) for expert in experts] == list(range(EXPERTS))


def test_the_weights_may_be_left_out_or_left_to_the_experts(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        moe, own = new_moe(comm, "by_expert"), uneven_batch(comm.rank).on(comm)
        expected = expected_sums(own.tokens, own.ids, torch.ones_like(own.weights))
        without, with_weights = moe.dispatch(own.tokens, own.ids), moe.dispatch(*own)
        assert without.weights is None
        assert_same(moe.combine(expert_results(moe, without), without), expected)
        assert_same(moe.combine(expert_results(moe, with_weights), with_weights, are_weighted=True), expected)

    ranks.run(check)


def quantised(tokens: Tensor) -> tuple[Tensor, Tensor]:
    groups = tokens.float().split(128, dim=1)
    scales = [group.abs().amax(1, keepdim=True) / 448 for group in groups]
    values = torch.cat([group * (1 / scale) for group, scale in zip(groups, scales, strict=True)], 1)
    return values.to(torch.float8_e4m3fn), torch.cat(scales, 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_are_quantised_on_the_way_or_before(ranks: Ranks, layout: str) -> None:
    def check(comm: Communicator) -> None:
        moe, routes = new_moe(comm, layout, hidden=136), [uneven_batch(rank) for rank in range(comm.size)]
        wide = [it._replace(tokens=normal(rank, (len(it.ids), 136), torch.bfloat16)) for rank, it in enumerate(routes)]
        narrow = [it._replace(tokens=quantised(it.tokens)[0]) for it in wide]
        scales = [quantised(it.tokens)[1] for it in wide]
        assert_delivered(moe, moe.dispatch(*wide[comm.rank].on(comm), quantise=True), narrow, scales)
        own, own_scales = narrow[comm.rank].on(comm), scales[comm.rank].to(comm.device)
        assert_delivered(moe, moe.send_tokens(*own, scales=own_scales).receive(), narrow, scales)
        if layout == "by_rank":
            out = moe.buffers(quantised=True)
            assert_delivered(moe, moe.dispatch(*wide[comm.rank].on(comm), quantise=True, out=out), narrow, scales)

        # Four bits for each element, and a format's own number of scales.
        halves = [it._replace(tokens=it.tokens.view(torch.uint8)[:, :68]) for it in narrow]
        scales = [normal(rank, (len(it.ids), 3)) for rank, it in enumerate(routes)]
        received = moe.dispatch(*halves[comm.rank].on(comm), scales=scales[comm.rank].to(comm.device))
        assert_delivered(moe, received, halves, scales)

    ranks.run(check)


def test_rows_by_rank_go_straight_to_windows_and_back(ranks: Ranks) -> None:
    @torch.no_grad()
    def check(comm: Communicator) -> None:
        moe = new_moe(comm, "by_rank")
        out = moe.buffers()
        for bound, batches in (
            (MAX_TOKENS, [uneven_batch(rank) for rank in range(comm.size)]),
            (2, [batch(10 + rank, 2) for rank in range(comm.size)]),
        ):
            own = batches[comm.rank]
            received = moe.dispatch(*own.on(comm), max_tokens=bound, out=out)
            assert (received.rows.data_ptr(), len(received.rows)) == (out.rows.data_ptr(), bound * comm.size)
            assert_delivered(moe, received, batches)
            assert_same(moe.combine(received.rows.copy_(expert_results(moe, received)), received), expected_sums(*own))
            assert_same(split_layer(moe, own.on(comm), max_tokens=bound, out=out), expected_sums(*own))

    ranks.run(check)


def counts_of(rank: int, size: int) -> list[int]:
    return [(rank + 2 * peer) % 4 * (rank != 1) for peer in range(size)]


def test_parts_of_any_length_and_their_gradient(ranks: Ranks) -> None:
    def check(comm: Communicator) -> None:
        exchange = comm.all_to_all_v(max_bytes=3 * 24)
        inputs = [normal(rank, (3 * comm.size + 1, 2, 3)) for rank in range(comm.size)]
        counts = [counts_of(rank, comm.size) for rank in range(comm.size)]
        parts = [it[: sum(own)].split(own)[comm.rank] for it, own in zip(inputs, counts, strict=True)]
        total, sent = sum(map(len, parts)), sum(counts[comm.rank])

        # Rank 0 wants no gradient, and its peers still get theirs.
        input = inputs[comm.rank].to(comm.device).requires_grad_(comm.rank != 0)
        send_counts = torch.tensor(counts[comm.rank], device=comm.device)
        rows, row_counts = exchange(input, send_counts)
        assert row_counts.tolist() == [len(part) for part in parts]
        assert_same(rows, torch.cat([*parts, torch.zeros(3 * comm.size - total, 2, 3)]))
        rows.backward(rows.detach())
        expected = torch.cat([inputs[comm.rank][:sent], torch.zeros(len(input) - sent, 2, 3)])
        assert_same(input.grad, expected if comm.rank != 0 else None)

        flags, _ = exchange(input[:, 0, 0] > 0, send_counts.int(), max_rows=total)
        assert_same(flags, torch.cat(parts)[:, 0, 0] > 0)
        with pytest.raises(ValueError, match=r"`send_counts` has shape \(1,\)"):
            exchange(input, send_counts[:1])
        with pytest.raises(ValueError, match="a row has 76 bytes"):
            exchange(input.new_zeros(1, 19), send_counts)

    ranks.run(check)


# Each is given a `Moe` by rank, a batch of three tokens, and what their dispatch gave.
REFUSED: list[tuple[type[Exception], str, Callable[[Any, Batch, Any], object]]] = [
    (TypeError, "`tokens` is of type list", lambda moe, it, _: moe.dispatch([], it.ids)),
    (TypeError, "`tokens` is of torch.float32", lambda moe, it, _: moe.dispatch(it.tokens.float(), it.ids)),
    (TypeError, "`ids` is of torch.int16", lambda moe, it, _: moe.dispatch(it.tokens, it.ids.short())),
    (TypeError, "`weights` is of torch.int64", lambda moe, it, _: moe.send_tokens(it.tokens, it.ids, it.ids)),
    (ValueError, r"`tokens` has shape \(3, 19\)", lambda moe, it, _: moe.dispatch(it.tokens[:, 1:], it.ids)),
    (ValueError, r"`tokens` has shape \(2, 20\)", lambda moe, it, _: moe.dispatch(it.tokens[1:], it.ids)),
    (ValueError, r"`ids` has shape \(9,\)", lambda moe, it, _: moe.dispatch(it.tokens, it.ids.flatten())),
    (ValueError, r"`weights` has shape \(2, 3\)", lambda moe, it, _: moe.dispatch(*it[:2], it.weights[1:])),
    (ValueError, r"`scales` has shape \(3,\)", lambda moe, it, _: moe.dispatch(*it, scales=it.weights[0])),
    (ValueError, "are quantised already", lambda moe, it, _: moe.dispatch(*it, scales=it.weights, quantise=True)),
    (ValueError, "a row of 20 bf16 and 3 scales", lambda moe, it, _: moe.dispatch(*it, scales=it.weights)),
    (ValueError, r"rank \d has 3 tokens, so token 2 is", lambda moe, it, _: moe.dispatch(*it, max_tokens=2)),
    (ValueError, "`max_tokens` is 6", lambda moe, it, _: moe.dispatch(*it, max_tokens=6)),
    (TypeError, "`out` is of type Tensor", lambda moe, it, _: moe.dispatch(*it, out=it.tokens)),
    (ValueError, "`out.rows` has shape", lambda moe, it, _: moe.dispatch(*it[:2], out=symfuse.MoeBuffers(*it))),
    (TypeError, "`received` is of type Tensor", lambda moe, it, got: moe.combine(got.rows, it.ids)),
    (TypeError, "`results` is of torch.float16", lambda moe, _, got: moe.combine(got.rows.half(), got)),
    (ValueError, "`results` has shape", lambda moe, _, got: moe.send_results(got.rows[1:], got)),
    (AttributeError, "rows by rank have no `offsets`", lambda _, __, got: got.offsets),
]


def test_a_wrong_argument_is_named_and_the_next_call_is_right(ranks: Ranks) -> None:
    @torch.no_grad()
    def check(comm: Communicator) -> None:
        moe, other, own = new_moe(comm, "by_rank"), new_moe(comm, "by_expert"), batch(comm.rank, 3).on(comm)
        received = moe.dispatch(*own)
        for kind, message, call in REFUSED:
            with pytest.raises(kind, match=message):
                call(moe, own, received)
        with pytest.raises(ValueError, match=r"`received` is from <Moe .*by_rank"):
            other.combine(received.rows, received)
        with pytest.raises(ValueError, match="use no buffers"):
            other.buffers()
        with pytest.raises(TypeError, match=r"`out.rows` is of torch.float8_e4m3fn"):
            moe.send_tokens(*own, out=moe.buffers(quantised=True))
        assert_same(layer(moe, own), expected_sums(*own))

        pending = moe.send_tokens(*own)
        with pytest.raises(ValueError, match="still in the inbox; call `receive` first"):
            moe.dispatch(*own)
        assert_same(pending.receive().ids, received.ids)
        with pytest.raises(ValueError, match="received already"):
            pending.receive()
        assert_same(layer(moe, own), expected_sums(*own))

    ranks.run(check)


@pytest.mark.parametrize(
    ("kind", "message", "options"),
    [
        (ValueError, "`layout` is 'flat'", {"layout": "flat"}),
        (TypeError, "`dtype` is torch.float8_e4m3fn", {"dtype": torch.float8_e4m3fn}),
        (ValueError, "`top_k` is 17; it must be from 1 to 16", {"top_k": 17}),
        (ValueError, "`max_blocks` is 0", {"max_blocks": 0}),
    ],
)
def test_wrong_options_are_named(kind: type[Exception], message: str, options: dict[str, Any]) -> None:
    with pytest.raises(kind, match=message):
        symfuse.simulate(1, lambda comm: new_moe(comm, **{"layout": "by_rank", **options}))


@pytest.mark.parametrize(
    ("wrong", "message"), [("id", "token 2 picks expert 11, and there are 11"), ("dtype", "rank 1.* refused")]
)
def test_one_ranks_wrong_call_fails_all(ranks: Ranks, wrong: str, message: str) -> None:
    def call(comm: Communicator) -> None:
        moe, own = new_moe(comm, "by_expert"), batch(comm.rank, 3).on(comm)
        if comm.rank == 1 and wrong == "id":
            own.ids[2].fill_(EXPERTS)
        elif comm.rank == 1:
            with pytest.raises(TypeError):
                moe.dispatch(small_integers(0, (3, HIDDEN)).to(comm.device), own.ids)
        moe.dispatch(*own)
        comm.synchronize()

    with pytest.raises(symfuse.Error, match=message):
        ranks.run(call)


def test_a_bad_id_leaves_the_rows_as_they_were(ranks: Ranks) -> None:
    @torch.no_grad()
    def call(comm: Communicator) -> None:
        moe, own = new_moe(comm, "by_rank"), batch(comm.rank, 3).on(comm)
        out = moe.buffers()
        if comm.rank == 0:
            own.ids[2].fill_(EXPERTS)
        try:
            moe.dispatch(*own, out=out)
            comm.synchronize()
        finally:
            assert not out.rows.any() and (comm.rank != 0 or (out.ids == -1).all())

    with pytest.raises(symfuse.Error, match="token 2 picks expert 11"):
        ranks.run(call)
