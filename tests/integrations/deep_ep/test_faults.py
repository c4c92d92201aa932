"""What a buffer does with wrong arguments, and with a fault that no call of it has raised."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.protocol.faults import Fault, Kind
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import (
    CAPACITY,
    EXPERTS,
    LOCAL,
    RANKS,
    all_tokens,
    assert_near,
    dispatch,
    layer_output,
    new_buffer,
    tokens_of,
    weighted_experts,
)

COUNTS = [5, 3]


def check_round_trip(buffer, layout=None):
    rank, everyones_ids = dist.get_rank(), all_tokens(COUNTS)[1]
    x, ids, weights = tokens_of(rank, COUNTS[rank])
    per_rank, _, per_expert, in_rank, _ = layout or buffer.get_dispatch_layout(ids, EXPERTS)
    rows, local_ids, got, picks, handle, _ = buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights)
    assert picks == [int((everyones_ids == rank * LOCAL + slot).sum()) for slot in range(LOCAL)]
    arriving = (everyones_ids // LOCAL == rank).any(1)
    assert handle[0][:, rank].tolist() == [int(arriving[: COUNTS[0]].sum()), int(arriving.sum())]
    assert_near(buffer.combine(weighted_experts(rows, local_ids, got), handle)[0], layer_output(x, ids, weights))


def layouts_of_other_ids():
    buffer, rank = new_buffer(), dist.get_rank()
    x, ids, _ = tokens_of(rank, COUNTS[rank])
    # They go to the same ranks, so only the experts' counts are off.
    check_round_trip(buffer, buffer.get_dispatch_layout(torch.where(ids < 0, ids, ids ^ 1), EXPERTS))
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    # These errors cancel at each receiver.
    handle = buffer.dispatch(x, None, per_rank + (1, -1)[rank], None, in_rank, per_expert)[4]
    with pytest.raises(ep_comm.ArgumentError, match="num_tokens_per_rank announced"):
        handle[0]
    with pytest.raises(ep_comm.ArgumentError, match="num_tokens_per_rank announced"):
        buffer.dispatch(x, None, per_rank + 1, None, in_rank, per_expert)
    check_round_trip(buffer)


def test_counts_are_those_of_what_is_sent():
    run_ranks(layouts_of_other_ids, RANKS, device="cpu")


def refused_dispatches():
    buffer = new_buffer()
    x, ids, weights = tokens_of(dist.get_rank(), 4)
    for message, call in {
        "max_tokens_per_rank": lambda: dispatch(buffer, x, ids, weights, num_worst_tokens=RANKS * 10**6),
        "hidden_size": lambda: dispatch(buffer, x.repeat(1, 65), ids, weights, num_worst_tokens=RANKS * 2**19),
        "num_worst_tokens must be": lambda: dispatch(buffer, x, ids, weights, num_worst_tokens=16.0),
        "topk_weights must be": lambda: dispatch(buffer, x, ids, weights[:, :1]),
        "is 1000000": lambda: buffer.low_latency_dispatch(x, ids, 10**6, EXPERTS),
    }.items():
        with pytest.raises(ep_comm.ArgumentError, match=message):
            call()
        check_round_trip(buffer)
    # A long batch of narrow rows doesn't size the buffers of wider ones.
    dispatch(buffer, x[:, :16], ids, weights, num_worst_tokens=RANKS * 100)
    dispatch(buffer, x[:, :32], ids, weights)
    capacities = {comm.config.hidden_size: comm.config.max_tokens_per_rank for comm in buffer.channels.communicators()}
    assert (capacities[16], capacities[32], capacities[x.shape[1]]) == (128, 64, 64)


def test_a_refused_dispatch_leaves_the_buffer_as_it_was():
    run_ranks(refused_dispatches, RANKS, device="cpu")


def fault_that_no_call_raised():
    x, ids, weights = tokens_of(0, 4)
    calls = (
        lambda: buffer.check(wait=False),
        lambda: buffer.get_dispatch_layout(ids, EXPERTS),
        lambda: buffer.dispatch(x, route),
        lambda: buffer.combine(arrived, route),
        lambda: buffer.low_latency_dispatch(x, ids, 2 * CAPACITY, EXPERTS),
        lambda: buffer.low_latency_combine(rows, ids, weights, handle),
        lambda: buffer.check(),
    )
    buffer = new_buffer()
    # A graph's shape, which no later call has.
    buffer.low_latency_dispatch(x[:, :128], ids, CAPACITY, EXPERTS, use_fp8=False)
    replayed = buffer.channels.communicators()[0]
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, use_fp8=False)
    arrived, *_, route, _ = dispatch(buffer, x, ids, weights)
    buffer.check()
    with mock.patch.object(replayed.link.transport, "fault", return_value=Fault(Kind.BAD_ID, 0, 0, theirs=50)):
        for call in calls:
            with pytest.raises(ep_comm.FaultError, match="expert id 50"):
                call()
    buffer.destroy()
    with pytest.raises(ep_comm.ArgumentError, match="destroyed"):
        buffer.check()


def test_a_fault_can_be_asked_for_and_any_next_call_raises_it():
    run_ranks(fault_that_no_call_raised, 1, device="cpu")


def fault_in_a_replay():
    buffer, rank = new_buffer(), dist.get_rank()
    x, ids, weights = tokens_of(rank, 4)

    def step():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CAPACITY, EXPERTS, use_fp8=False)
        return buffer.low_latency_combine(rows, ids, weights, handle)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    graph.replay()
    buffer.check()
    dist.barrier(dist.new_group(backend="gloo"))
    ids[0, 0] += 50 * rank
    graph.replay()
    for call in (buffer.check, lambda: buffer.get_dispatch_layout(ids, EXPERTS)):
        with pytest.raises(ep_comm.FaultError, match="expert id"):
            call()
    assert y[0].isnan().all()


@pytest.mark.gpu
def test_check_raises_the_fault_of_a_replay():
    run_ranks(fault_in_a_replay, RANKS)
