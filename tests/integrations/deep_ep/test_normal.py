import os

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import (
    EXPERTS,
    HIDDEN,
    LOCAL,
    RANKS,
    all_tokens,
    assert_near,
    dispatch,
    in_form,
    layer_output,
    new_buffer,
    real,
    tokens_of,
    weighted_experts,
)


def round_trip(buffer, form, counts, worst=0):
    rank = dist.get_rank()
    x, ids, weights = tokens_of(rank, counts[rank])
    everyones_x, everyones_ids, everyones_weights = all_tokens(counts)
    mine = everyones_ids // LOCAL == rank
    arriving = mine.any(1)
    payload = in_form(x, form)
    options = {"expert_alignment": 4, "num_worst_tokens": worst}
    rows, local_ids, got_weights, picks, handle, event = dispatch(buffer, payload, ids, weights, **options)
    assert event.event is None

    count = int(arriving.sum())
    assert len(real(rows)) == len(local_ids) == (worst or count) and local_ids.dtype == torch.int64
    for got, sent in zip(rows, payload, strict=True) if form != "bf16" else [(rows, x)]:
        assert got.is_contiguous() and got.dtype == sent.dtype
    assert torch.equal(real(rows)[:count], real(in_form(everyones_x[arriving], form)))
    assert torch.equal(local_ids[:count], torch.where(mine, everyones_ids % LOCAL, -1)[arriving])
    assert torch.equal(got_weights[:count], (everyones_weights * mine)[arriving])
    assert (local_ids[count:] == -1).all()
    if worst:
        assert picks == []
    else:
        assert picks == [-(-int((everyones_ids == rank * LOCAL + slot).sum()) // 4) * 4 for slot in range(LOCAL)]
        assert handle[0][:, rank].tolist() == [int(arriving[: counts[0]].sum()), count]

    partial = weighted_experts(rows, local_ids, got_weights)
    for tensor in rows if form != "bf16" else (rows,):
        tensor.set_()
    y, no_weights, event = buffer.combine(partial, handle, previous_event=buffer.capture(), async_finish=True)
    event.current_stream_wait()
    assert no_weights is None
    assert_near(y, layer_output(real(payload), ids, weights))


def round_trips(transport, cases):
    os.environ["EP_COMM_DEEP_EP_TRANSPORT"] = transport
    buffer = new_buffer()
    with torch.inference_mode():
        for case in cases:
            round_trip(buffer, *case)
    buffer.destroy()


def test_every_form_arrives_in_rank_order_and_returns(device):
    cases = [(form, counts) for form in ("bf16", "fp8", "packed") for counts in ([9, 4], [0, 5], [0, 0])]
    # On the CPU, 70 tokens outgrow the first communicator.
    cases += [("bf16", [3, 70]), ("bf16", [2, 1]), ("bf16", [6, 4], 13), ("fp8", [0, 4], 8)]
    run_ranks(round_trips, RANKS, "auto", cases, device=device)


def test_rings():
    run_ranks(round_trips, RANKS, "two_sided", [("fp8", [4, 3]), ("bf16", [3, 2], 7)], device="cpu")


def reused_handles():
    # DeepEP's own programs set both.
    torch.set_default_dtype(torch.bfloat16)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "meta")
    buffer, rank = new_buffer(), dist.get_rank()
    x, ids, weights = tokens_of(rank, 5 + rank)
    per_rank, per_host, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    assert per_host is None and per_expert.tolist() == [int((ids == expert).sum()) for expert in range(EXPERTS)]
    assert in_rank.tolist() == [[any(e // LOCAL == r for e in row) for r in range(RANKS)] for row in ids.tolist()]
    assert per_rank.tolist() == in_rank.sum(0).tolist() and per_rank.dtype == per_expert.dtype == torch.int32

    rows, _, got_weights, picks, handle, _ = dispatch(buffer, x, ids, weights)
    bare = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert)
    assert torch.equal(bare[0], rows) and bare[1:4] == (None, None, picks)
    kept = rows.clone()
    for _ in range(2):
        assert torch.equal(buffer.dispatch(2 * x, handle)[0], 2 * kept)
    assert torch.equal(rows, kept)

    copies = in_rank.sum(1, keepdim=True)
    for route in (handle, bare[4], handle):
        y, summed, _ = buffer.combine(rows, route, got_weights, bias=(x, x))
        assert torch.equal(y, x * (copies + 2)) and torch.equal(summed, weights * (ids >= 0))
    assert torch.equal(buffer.combine(rows[:, : HIDDEN // 2], handle)[0], x[:, : HIDDEN // 2] * copies)


def any_bytes():
    buffer, rank, counts = new_buffer(), dist.get_rank(), [5, 0]
    x, ids, weights = tokens_of(rank, counts[rank])
    arriving = (all_tokens(counts)[1] // LOCAL == rank).any(1)
    noise = torch.randint(256, (5, 1024), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(x.device)
    fp8 = torch.float8_e4m3fn
    for parts in (
        [(fp8, HIDDEN)],
        [(torch.int8, HIDDEN)],
        [(torch.uint8, HIDDEN // 2), (torch.int32, HIDDEN // 64)],
        [(fp8, HIDDEN), (torch.float32, 1)],
        [(fp8, HIDDEN), (torch.int32, HIDDEN // 128)],
        [(torch.bfloat16, HIDDEN), (torch.float32, 3)],
    ):
        stored = [noise[:, -count * dtype.itemsize :].contiguous() for dtype, count in parts]
        sent = tuple(part.view(dtype)[: len(x)] for part, (dtype, _) in zip(stored, parts, strict=True))
        rows, *_, handle, _ = dispatch(buffer, sent if len(sent) == 2 else sent[0], ids, weights)
        for got, given, wanted in zip(rows if len(sent) == 2 else [rows], sent, stored, strict=True):
            assert got.dtype == given.dtype and got.is_contiguous()
            assert torch.equal(got.view(torch.uint8), wanted[arriving])
        y = buffer.combine(x.new_ones((len(got), HIDDEN)), handle)[0]
        assert y[:, 0].tolist() == [len({e // LOCAL for e in row if e >= 0}) for row in ids.tolist()]


def test_rows_and_scales_of_any_type_keep_their_bytes(device):
    run_ranks(any_bytes, RANKS, device=device)


def test_handles_are_routes_that_can_be_used_again(device):
    run_ranks(reused_handles, RANKS, device=device)


def bad_id():
    buffer, rank = new_buffer(), dist.get_rank()
    x, ids, weights = tokens_of(rank, 3)
    ids[0, 0] += 50 * rank
    with pytest.raises(ep_comm.FaultError, match="expert id") as caught:
        dispatch(buffer, x, ids, weights)
    assert caught.value.rank == 1


def test_a_bad_id_raises_on_all_ranks():
    run_ranks(bad_id, RANKS, device="cpu")


def in_a_graph():
    buffer, rank = new_buffer(), dist.get_rank()
    inputs = tokens_of(rank, 6)

    def step():
        rows, local_ids, weights, _, handle, _ = dispatch(buffer, *inputs, num_worst_tokens=12)
        return buffer.combine(weighted_experts(rows, local_ids, weights), handle)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    for old, new in zip(inputs, tokens_of(rank, 6, seed=1), strict=True):
        old.copy_(new)
    graph.replay()
    assert_near(y, layer_output(*inputs))


@pytest.mark.gpu
def test_num_worst_tokens_replays_in_a_graph():
    run_ranks(in_a_graph, RANKS)
