"""A placement for each layer, and experts with several copies."""

import collections

import pytest
import torch

import ep_comm
from ep_comm.data.copies import choose_copies
from ep_comm.testing import virtual_ranks
from tests.comm.test_layouts import toy_results
from tests.transports.common import SMALL, assert_exact, every_transport, inputs, small

EXACT = small(dtype=torch.float32, max_in_flight=2)


def assert_toy_sum(y, x, ids, weights):
    """In fp32 the sum is exact, however the picks are shared out."""
    assert_exact(y, x * ((ids + 1) * weights).sum(1, keepdim=True))


def interleave_two_layers(comm):
    layers = [comm.place([[0, 1], [2, 3]]), comm.place([[3, 0, 2], [1, 0]])]
    given = [inputs(comm, 8, seed) for seed in range(2)]
    layouts = ("rows", "masked")
    pending = [comm.prepare_async(*a, placement=p, layout=k) for a, p, k in zip(given, layers, layouts, strict=True)]
    batches = [half.wait() for half in pending]
    with pytest.raises(ep_comm.ArgumentError, match="a batch is open"):
        layers[0].update([[1, 0], [2, 3]])
    for batch, layer, arguments in zip(batches, layers, given, strict=True):
        assert list(batch.slot_experts) == layer.local_experts == layer.table[comm.rank]
        assert_toy_sum(comm.finalize(toy_results(batch, True), batch), *arguments)
    assert not comm.expert_load.any()
    picks = [torch.bincount(ids.flatten().cpu() + 1, minlength=5)[1:] for _, ids, _ in given]
    return torch.stack([layer.load.cpu() for layer in layers]), torch.stack(picks)


@every_transport
def test_each_layer_has_its_own_table_and_load(device, transport):
    with virtual_ranks(EXACT, 2, transport, device=device) as ranks:
        (first, first_picks), (second, second_picks) = ranks.run(interleave_two_layers)
    assert_exact(first + second, first_picks + second_picks)
    assert not first[0, 2:].any() and not second[0, :2].any() and not first[1, 1] and not second[1, 2:].any()


def all_pick_the_copied_expert(comm):
    placed = comm.place([[0, 1], [2, 0], [0, 3]])
    x, ids, weights = inputs(comm, 6)
    ids[:] = torch.tensor([0, -1])
    batch = comm.prepare(x, ids, weights, placement=placed)
    served = sorted(batch.source[batch.source[:, 0] >= 0].tolist())
    assert_toy_sum(comm.finalize(toy_results(batch, True), batch), x, ids, weights)
    assert placed.load.tolist() == [6, 0, 0, 0]
    return served


def test_copies_share_the_picks_evenly_and_alike_on_every_transport(device):
    shares = []
    for transport in ep_comm.TRANSPORTS:
        with virtual_ranks(EXACT, 3, transport, device=device) as ranks:
            shares.append(ranks.run(all_pick_the_copied_expert))
    assert all(share == shares[0] for share in shares)


def loads(holders, islands, tokens=range(64)):
    chosen = {rank: choose_copies(5, holders, rank, islands, 64) for island in islands for rank in island}
    counts = collections.Counter(copies[token] for copies in chosen.values() for token in tokens)
    return chosen, [counts[holder] * len(holders) / counts.total() for holder in holders]


def test_copies_stay_even_when_few_or_alternate_tokens_pick_them():
    assert loads([1, 6], [range(8)], tokens=[0])[1] == [1, 1]
    assert loads([1, 6], [range(8)], tokens=range(0, 64, 2))[1] == [1, 1]
    assert loads([0], [[0]])[1] == [1]
    assert loads([0, 2, 4], [range(5)], tokens=range(0, 64, 3))[1] == pytest.approx([1] * 3, abs=0.2)


@pytest.mark.parametrize(("holders", "at_home"), [([0, 5, 9], 1), ([0, 1], 1 / 3), ([0, 1, 2, 4], 7 / 12)])
def test_a_pick_stays_in_its_island_as_far_as_the_load_stays_even(holders, at_home):
    chosen, shares = loads(holders, [range(4), range(4, 8), range(8, 12)])
    assert shares == pytest.approx([1] * len(holders), abs=0.03)
    stayed = sum(copy // 4 == rank // 4 for rank, copies in chosen.items() for copy in copies)
    assert stayed / (12 * 64) == pytest.approx(at_home, abs=0.01)


def refuse_tables(comm):
    with pytest.raises(ep_comm.ArgumentError, match=["rank 1 refused its placement: ", ""][comm.rank] + ".*2 twice"):
        comm.place([[0, 1], [2, 3 - comm.rank]])
    with pytest.raises(ep_comm.MismatchError, match="disagree about the placement"):
        comm.place([[0, 1], [2, 3]][:: 1 - 2 * comm.rank])
    placed = comm.place("round_robin")
    with pytest.raises(ep_comm.ArgumentError, match="expert ids are 0 to 3"):
        placed.update([[0, 1], [2, 4]])
    assert placed.table == [[0, 2], [1, 3]]
    placed.update([[0, 1], [2, 3, *[0] * comm.rank]])
    with pytest.raises(ep_comm.MismatchError, match="disagree about placement"):
        comm.prepare(*inputs(comm, 3), placement=placed)


def test_impossible_and_unequal_tables_are_refused_on_all_ranks():
    with virtual_ranks(SMALL, 2, "all_to_all", device="cpu") as ranks:
        ranks.run(refuse_tables)
    with ep_comm.connect(SMALL, device="cpu") as one, ep_comm.connect(SMALL, device="cpu") as other:
        with pytest.raises(ep_comm.ArgumentError, match="another communicator"):
            one.prepare(*inputs(one, 1), placement=other.place())
