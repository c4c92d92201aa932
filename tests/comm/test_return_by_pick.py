"""`Config(batch_invariant=True)`: each pick's result goes home, and is added there."""

import pytest
import torch

import ep_comm
from ep_comm.testing import virtual_ranks
from tests.transports.common import assert_exact, every_transport, poison, poisoned_allocations, small

HIDDEN, EXPERTS, TOP_K = 136, 6, 3
CONFIG = small(hidden_size=HIDDEN, num_experts=EXPERTS, top_k=TOP_K, batch_invariant=True, island_bytes=2**30)


def tokens(count, seed=0):
    """With padding of weight NaN, and experts that a token names twice. Powers of two keep the products exact."""
    on = {"generator": torch.Generator().manual_seed(seed)}
    x, ids = torch.randn(count, HIDDEN, **on).bfloat16(), torch.randint(-1, EXPERTS, (count, TOP_K), **on)
    return x, ids, (2.0 ** torch.randint(-2, 2, (count, TOP_K), **on)).masked_fill(ids < 0, torch.nan)


def results(rows, ids):
    """Of very different sizes, so that another order of additions shows."""
    return (rows.float() * (-7.0) ** ids).bfloat16()


def expected(x, ids, weights, combine_format="none"):
    total = torch.zeros(x.shape)
    for token, picks in enumerate(ids.tolist()):
        for expert in dict.fromkeys(pick for pick in picks if pick >= 0):
            result = ep_comm.quantize(results(x[token][None], torch.tensor(expert)), combine_format).dequantize()
            total[token] += result[0] * weights[token, ids[token] == expert].sum()
    return total.bfloat16()


def round_trip(comm, given, halves=False, **options):
    given = [tensor.to(comm.device) for tensor in given]
    batch = comm.prepare_async(*given, **options).wait() if halves else comm.prepare(*given, **options)
    partial = results(batch.activations.values, batch.topk_ids)
    y = (
        comm.finalize_async(partial, batch, weighted=False).wait()
        if halves
        else comm.finalize(partial, batch, weighted=False)
    )
    comm.check()
    return y


def islands_for(transport, count=2):
    return count if transport == "two_level" else 1


@pytest.mark.diagonal
@every_transport
@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "masked", "alignment": 4, "max_tokens": 7}, {"layout": "sorted", "alignment": 4, "exact": True}],
)
@pytest.mark.parametrize("halves", [False, True])
def test_picks_are_added_in_the_routers_order(device, transport, options, halves):
    def check(comm):
        for seed, counts in enumerate([(7, 0, 3), (0, 0, 0), (1, 2, 5)]):
            given = tokens(counts[comm.rank], 10 * seed + comm.rank)
            assert_exact(round_trip(comm, given, halves, **options), expected(*given))

    with virtual_ranks(CONFIG, 3, transport, device=device, islands=islands_for(transport)) as ranks:
        ranks.run(poison)
        with poisoned_allocations():
            ranks.run(check)


@every_transport
def test_a_quantized_result_is_rounded_once(device, transport):
    def check(comm):
        given = tokens(5, comm.rank)
        assert_exact(round_trip(comm, given, max_tokens=5), expected(*given, "fp8_block"))

    config = small(**vars(CONFIG) | {"combine_format": "fp8_block"})
    with virtual_ranks(config, 2, transport, device=device, islands=islands_for(transport)) as ranks:
        ranks.run(check)


def test_rows_cross_an_island_in_rounds():
    def check(comm):
        given = tokens([20, 3, 0, 17][comm.rank], comm.rank)
        assert_exact(round_trip(comm, given), expected(*given))

    config = small(**vars(CONFIG) | {"island_bytes": 1, "max_tokens_per_rank": 20})
    with virtual_ranks(config, 4, "two_level", device="cpu", islands=2) as ranks:
        ranks.run(check)


@pytest.mark.parametrize("transport", ["one_sided", "all_to_all"])
def test_copies_and_missing_experts(device, transport):
    def check(comm):
        (x, ids, weights), placed = tokens(8, comm.rank), comm.place([[4, 0, 1], [1, 2, 4]])
        served = ids.masked_fill((ids == 3) | (ids == 5), -1)
        assert_exact(round_trip(comm, (x, ids, weights), placement=placed), expected(x, served, weights))

    with virtual_ranks(CONFIG, 2, transport, device=device) as ranks:
        ranks.run(check)


@pytest.mark.parametrize("transport", ["one_sided", "two_sided", "all_to_all"])
def test_the_bytes_of_each_pick_are_counted(transport):
    def count(comm):
        round_trip(comm, (tokens(2)[0], torch.tensor([[0, 1, 5], [2, -1, 1]]), torch.ones(2, TOP_K)))
        return comm.stats().bytes_returned

    with virtual_ranks(CONFIG, 2, transport, device="cpu") as ranks:
        assert ranks.run(count) == [[4 * (2 * HIDDEN + 32), 2 * HIDDEN + 32]] * 2


@every_transport
def test_a_rank_that_refuses_its_results_is_named(transport):
    def step(comm):
        batch = comm.prepare(*tokens(4, comm.rank))
        with pytest.raises(ep_comm.Error, match="partial must be"):
            comm.finalize(batch.expert_output[:, comm.rank :], batch)
            comm.check()

    with virtual_ranks(CONFIG, 2, transport, device="cpu", islands=islands_for(transport)) as ranks:
        ranks.run(step)


def test_too_many_picks_are_refused():
    with pytest.raises(ep_comm.ArgumentError, match="batch_invariant allows 524288"):
        ep_comm.Config(128, 8, 8, 65537, batch_invariant=True)


def test_the_picks_to_add_can_be_named_at_home(device):
    """As DeepEP's low-latency combine does: in another order, with one dropped, and with one that was never sent."""
    x, ids = torch.ones(3, HIDDEN).bfloat16().to(device), torch.tensor([[0, 1, 4], [2, 2, 5], [0, 1, 2]]).to(device)
    named, weights = ids.new_tensor([[4, -1, 0], [2, 2, 5], [0, 1, 3]]), x.new_tensor([[1, 8, 2]] * 3).float()

    def step(comm):
        batch = comm.prepare(x, ids, torch.full_like(weights, torch.nan), layout="masked", alignment=1)
        partial = torch.where(batch.topk_ids == 1, torch.nan, batch.topk_ids + 1).expand(-1, -1, HIDDEN)
        return str(comm.link.finalize(partial, batch, picks=(named, weights))[:, 0].tolist())

    with virtual_ranks(CONFIG, 2, "one_sided", device=device) as ranks:
        assert ranks.run(step) == ["[7.0, 39.0, nan]"] * 2
