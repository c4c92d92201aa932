"""two_level between several islands, on virtual ranks. With one island, it takes every transport's tests."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ep_comm
from ep_comm.data.islands import Islands
from ep_comm.testing import virtual_ranks
from ep_comm.testing._lockstep import keep_islands_in_step
from tests.comm.test_layouts import KINDS, checked_step
from tests.launches import launched_kernels
from tests.transports.common import (
    assert_batch,
    assert_exact,
    assert_output,
    inputs,
    poison,
    poisoned_allocations,
    round_trip,
    scale_for,
    small,
    toy_experts,
)

CONFIG = small(num_experts=8, top_k=3, max_tokens_per_rank=10, extra_bytes=8)
SHAPES = {
    "2 and 2": [[0, 1], [2, 3]],
    "interleaved": [[0, 2], [1, 3]],
    "unequal": [[0, 1, 3], [2]],
    "alone": [[0], [1], [2]],
}
PATHS = {
    "whole": ({}, {"max_tokens": 10}),
    "fixed rounds": ({"island_bytes": 1}, {"max_tokens": 10}),
    "sized": ({}, {}),
    "sized rounds": ({"island_bytes": 1}, {}),
}
COUNTS = [10, 0, 7, 9]


def islands_of(shape, device, **changes):
    config, islands = ep_comm.Config(**vars(CONFIG) | changes), SHAPES[shape]
    return virtual_ranks(config, sum(map(len, islands)), "two_level", device=device, islands=islands)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_gateways_share_the_work_evenly(keys):
    islands = Islands(keys)
    for index, members in enumerate(islands.members):
        gateways = [islands.gateway(rank, index) for rank in range(len(keys))]
        clients = [gateways.count(member) for member in members]
        assert sum(clients) == len(keys) and max(clients) == islands.most_clients(index) <= min(clients) + 1
        assert [gateways[member] for member in members] == list(members)


def test_between_equal_islands_the_gateway_has_the_senders_position():
    assert [Islands.of(3, 12).gateway(6, island) for island in range(3)] == [2, 6, 10]


def inspected_step(comm, format, options):
    poison(comm)
    counts = COUNTS[: comm.size]
    x, ids, weights = inputs(comm, counts[comm.rank])
    labels = torch.arange(len(x), device=comm.device) + 100 * comm.rank + 1
    batch = comm.prepare(x, ids, weights, format, scale_for(format), extras={"labels": labels}, **options)
    assert_batch(comm, batch, counts, format)
    rank, token = batch.source.long().unbind(1)
    assert_exact(batch.extras["labels"], torch.where(rank >= 0, 100 * rank + token + 1, 0))
    assert len(rank) == comm.size * 10 if options else (rank >= 0).all()
    batch.expert_output.copy_(toy_experts(batch)[:, : comm.config.output_size])
    y = comm.finalize(batch.expert_output, batch)
    comm.check()
    assert_output(comm, y, x, ids, weights, format)


@pytest.mark.parametrize("format", ep_comm.FORMATS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.diagonal
@pytest.mark.sample(5)
def test_rows_arrive_whole_and_sums_return(device, shape, path, format):
    changes, options = PATHS[path]
    with islands_of(shape, device, **changes) as ranks, poisoned_allocations():
        assert ranks[0].islands == SHAPES[shape]
        ranks.run(inspected_step, format, options)


@pytest.mark.parametrize(
    ("shape", "path", "kind"),
    [
        ("interleaved", "whole", "masked"),
        ("unequal", "sized rounds", "exact sorted"),
        *(
            pytest.param(shape, path, kind, marks=pytest.mark.slow)
            for shape in ("2 and 2", "unequal")
            for path in PATHS
            for kind in KINDS
        ),
    ],
)
def test_batch_layouts(device, shape, path, kind):
    changes, options = PATHS[path]
    with islands_of(shape, device, **changes) as ranks, poisoned_allocations():
        ranks.run(checked_step, COUNTS, "fp8_block_column_major", KINDS[kind] | options, 0, None, True, False)


@pytest.mark.parametrize("path", ["sized rounds", pytest.param("whole", marks=pytest.mark.slow)])
def test_odd_widths_and_quantized_sums(device, path):
    changes, options = PATHS[path]
    sizes = {"hidden_size": 99, "padded_size": 102, "output_size": 77, "combine_format": "fp8_block"}
    with islands_of("2 and 2", device, **changes, **sizes) as ranks:
        ranks.run(inspected_step, "none", options)


@pytest.mark.parametrize("path", ["whole", "sized rounds"])
def test_in_lockstep_as_on_a_gpu_an_island_launches_each_half_apart(path):
    changes, options = PATHS[path]
    with islands_of("2 and 2", "cpu", **changes) as ranks, launched_kernels() as names:
        keep_islands_in_step([comm.link.transport for comm in ranks])
        ranks.run(inspected_step, "none", options)
    assert names.count("dispatch_kernel") == 2 * names.count("ready_kernel") == 2 * names.count("combine_kernel") > 0


def two_in_flight(comm):
    """With real numbers, so that the order of the additions shows."""
    _, ids, weights = inputs(comm, 4)
    x = torch.randn((4, 128), generator=torch.Generator().manual_seed(comm.rank)).to(comm.device, comm.config.dtype)
    pending = [comm.prepare_async(x, ids, weights, max_tokens=4), comm.prepare_async(x, ids, weights, exact=True)]
    batches = [each.wait() for each in pending]
    returning = [comm.finalize_async(toy_experts(batch), batch) for batch in reversed(batches)]
    sized, fixed = (each.wait() for each in returning)
    comm.check()
    assert_exact(sized, fixed)
    torch.testing.assert_close(fixed, x * ((ids + 1) * weights).sum(1, keepdim=True))


def test_fixed_and_sized_steps_in_flight_together_give_the_same_bits(device):
    with islands_of("interleaved", device, max_in_flight=2, dtype=torch.float32) as ranks:
        ranks.run(two_in_flight)


def mixed_kinds_and_copies(comm):
    """Expert 0 has a copy in each island. Only rank 1 gives max_tokens, which fixes the step for all."""
    placed = comm.place([[0, 1], [2, 3], [4, 5], [6, 7, 0]])
    x, _, weights = inputs(comm, 6)
    ids = torch.tensor([[0, -1, -1]] * 6, device=comm.device)
    y = round_trip(comm, x, ids, weights, placement=placed, max_tokens=10 if comm.rank == 1 else None)
    assert_exact(y, (x * weights[:, :1]).to(y.dtype))
    assert_exact(round_trip(comm, x[:0], ids[:0], weights[:0]), x[:0])
    return int(placed.load[0]), comm.stats().rows_sent


def test_a_pick_takes_the_copy_in_its_island(device):
    with islands_of("2 and 2", device) as ranks:
        loads, rows_sent = zip(*ranks.run(mixed_kinds_and_copies), strict=True)
    assert loads == (12, 0, 0, 12) and rows_sent == ([6, 0, 0, 0],) * 2 + ([0, 0, 0, 6],) * 2


def bytes_abroad(comm):
    """Each token picks both ranks of the other island, and one of its own."""
    x, _, weights = inputs(comm, 5)
    ids = torch.tensor([[0, 2, 4] if comm.rank > 1 else [0, 4, 6]] * 5, device=comm.device)
    round_trip(comm, x, ids, weights, exact=True)
    stats, (abroad,) = comm.stats(), (island for island in comm.islands if comm.rank not in island)
    return [sum(counted[rank] for rank in abroad) for counted in (stats.bytes_sent, stats.bytes_returned)]


@pytest.mark.parametrize(("transport", "rows"), [("two_level", 5), ("all_to_all", 10)])
def test_a_token_crosses_to_an_island_once(transport, rows):
    with virtual_ranks(CONFIG, 4, transport, device="cpu", islands=2) as ranks:
        assert ranks.run(bytes_abroad) == [[rows * (8 + 3 * 8 + 256), rows * 256]] * 4


@pytest.mark.parametrize(
    ("islands", "capturable", "chosen"), [(2, False, "two_level"), (3, False, "all_to_all"), (3, True, "two_level")]
)
def test_what_auto_picks(islands, capturable, chosen):
    from ep_comm.comm.connecting import _auto_order

    order, reason = _auto_order(torch.device("cuda"), Islands([0, 1, islands - 1], "why"), capturable)
    assert order == [chosen, "naive" if capturable else "all_to_all"][: 1 + (chosen == "two_level")]
    assert reason == ("why, so there are 2 islands of 1 to 2 ranks with peer memory inside" if islands == 2 else "why")


def test_the_memory_told_is_the_memory_taken():
    with islands_of("2 and 2", "cpu", island_bytes=2**15, max_in_flight=2) as ranks:
        taken, told = ranks[0].link.transport._relay.transport, ranks[0].config.memory("two_level", 4, islands=2)
        assert sum(lane.shared.nbytes for lane in taken.lanes) == told.peer
        assert sum(lane.private.nbytes for lane in taken.lanes) == told.local
