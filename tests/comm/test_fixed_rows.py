"""`Options.fixed_rows`: a batch of one size on every transport, with no count on the host."""

import pytest
import torch

import ep_comm
from ep_comm.comm.planning import Options, Request
from ep_comm.testing import virtual_ranks
from tests.transports.common import assert_exact, every_transport, poison, poisoned_allocations, small

HIDDEN, EXPERTS, TOP_K, ROWS = 16, 4, 3, 13
CONFIG = small(hidden_size=HIDDEN, num_experts=EXPERTS, top_k=TOP_K, island_bytes=2**30)


def tokens(rank, count):
    on = {"generator": torch.Generator().manual_seed(rank)}
    x = torch.randint(-8, 8, (count, HIDDEN), **on).bfloat16()
    return x, torch.randint(-3, EXPERTS, (count, TOP_K), **on).clamp(min=-1), torch.rand(count, TOP_K, **on)


@every_transport
def test_live_rows_come_first_and_return_from_there(device, transport):
    def check(comm, counts):
        x, ids, weights = (tensor.to(comm.device) for tensor in tokens(comm.rank, counts[comm.rank]))
        all_x, all_ids, all_weights = map(torch.cat, zip(*map(tokens, range(2), counts), strict=True))
        mine = all_ids // 2 == comm.rank
        live = mine.any(1)
        batch = comm.link.prepare(Request(x, ids, weights, Options(fixed_rows=ROWS), max_tokens=6))
        count, route = int(live.sum()), comm.link.keep(batch, ids_stay=True)
        for field, everyones, filler in (
            (batch.topk_ids, all_ids.where(mine, -1), -1),
            (batch.local_ids, (all_ids % 2).where(mine, -1), -1),
            (batch.topk_weights, all_weights * mine, 0),
            (batch.source, torch.tensor([[rank, token] for rank in range(2) for token in range(counts[rank])]), -1),
        ):
            assert field.tolist() == everyones[live].tolist() + [[filler] * field.shape[1]] * (ROWS - count)
        assert_exact(batch.activations.values[:count], all_x[live])
        copies = sum((ids // 2 == rank).any(1, keepdim=True) for rank in range(2))
        assert torch.equal(comm.link.finalize(batch.activations.values, batch), x * copies)
        again = comm.link.prepare_along(route, 2 * x, returns=False).activations.values
        assert len(again) == ROWS and route.picks is ids
        assert_exact(again[:count], 2 * all_x[live])

    with virtual_ranks(CONFIG, 2, transport, device=device, islands=1 + (transport == "two_level")) as ranks:
        ranks.run(poison)
        with poisoned_allocations():
            ranks.run(lambda comm: check(comm, (6, 4)))


def test_too_few_rows_are_refused():
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        for options in (
            Options(fixed_rows=5),
            Options(layout="sorted", fixed_rows=17),
            Options(exact=True, fixed_rows=9),
        ):
            with pytest.raises(ep_comm.ArgumentError, match="fixed_rows must be at least"):
                comm.link.prepare(Request(*tokens(0, 2), options, max_tokens=6))
        batch = comm.link.prepare(Request(*tokens(0, 2), Options(layout="sorted", fixed_rows=18), max_tokens=6))
        assert len(batch.source) == 18 and (batch.local_ids[batch.offsets[-1] :] == -1).all()
