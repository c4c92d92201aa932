"""The lists of picks by slot that `one_sided` makes for a decode step, and the sums of their results."""

import dataclasses
import itertools

import pytest
import torch

import ep_comm
from ep_comm.comm.planning import Options, Request
from ep_comm.data.config import plan_rows
from ep_comm.data.formats import encoding_of
from ep_comm.testing import virtual_ranks
from ep_comm.transports.peer import one_sided
from ep_kernels.comm.tiles import dispatch_job, most_grouped_tokens
from tests.transports.common import poison

HIDDEN, SLOTS = 128, 3


def listed(comm, batch):
    """Each slot's picks, as indices into the flattened ids."""
    memory = comm.link.transport.lanes[0].private
    counts, order = (memory[address - memory.data_ptr() :].cpu().view(torch.int32) for address in batch.route.lists[:2])
    return [picks.tolist() for picks in order[: counts[:SLOTS].sum()].split(counts[:SLOTS].tolist())]


def job_with_picks_apart(*arguments):
    """As a GPU deals out a short step."""
    job, tile = dispatch_job(*arguments)
    return dataclasses.replace(job, picks_apart=True), tile


@pytest.mark.diagonal
@pytest.mark.parametrize("format", ["fp8_block", "none"])
@pytest.mark.parametrize("most_picks", [2, 16])
@pytest.mark.parametrize(("counts", "top_k"), [((1024,), 16), ((100, 0, 37), 6)])
def test_every_pick_is_listed_and_added_once(monkeypatch, device, format, counts, top_k, most_picks):
    """1,024 rows of 16 picks fill all 32 tiles. With two picks a token, the return takes its short cut."""
    monkeypatch.setattr(one_sided, "dispatch_job", job_with_picks_apart)
    config = ep_comm.Config(HIDDEN, SLOTS * len(counts), top_k, max(counts))

    def step(comm, count):
        on = {"generator": torch.Generator().manual_seed(comm.rank)}
        ids = torch.randint(-1, config.num_experts, (count, top_k), **on)
        ids[torch.rand(count, top_k, **on).argsort(dim=1) >= most_picks] = -1
        shares = torch.randint(1, 3, (count, top_k), **on).float()
        x = torch.ones(count, HIDDEN, dtype=config.dtype, device=device)
        options = Options(format, lists_picks=True)
        batch = comm.link.prepare(Request(x, ids.to(device), shares.to(device), options, max(counts)))
        slots = batch.local_ids.flatten()
        lists = listed(comm, batch)
        assert list(map(sorted, lists)) == [(slots == slot).nonzero().flatten().tolist() for slot in range(SLOTS)]

        # Whole numbers this small add up exactly.
        results = torch.where(slots < 0, torch.nan, batch.topk_ids.flatten() + 1).to(config.dtype)
        y = comm.link.finalize(results[:, None].repeat(1, HIDDEN), batch, weighted=False)
        assert torch.equal(y.cpu().float(), ((ids + 1) * shares).sum(1, keepdim=True).expand(-1, HIDDEN))

    with virtual_ranks(config, len(counts), "one_sided", device=device) as ranks:
        ranks.run(poison)
        ranks.run(lambda comm: step(comm, max(counts)))
        # The rows of that step are still there, and no longer count.
        if len(counts) > 1:
            ranks.run(lambda comm: step(comm, counts[comm.rank]))


@pytest.mark.parametrize("format", ["fp8_block", "none"])
def test_a_step_fits_in_32_tiles_that_are_small_enough_to_compile(format):
    for ranks, top_k in itertools.product((1, 3, 8, 9, 33, 65, 129, 512), (1, 8, 9, 64)):
        rows = plan_rows(ep_comm.Config(HIDDEN, 512, top_k, 2), ranks)
        tokens = dispatch_job(encoding_of(format), False, rows, 90, False)[0].unpacking.group_tokens
        assert most_grouped_tokens(rows) <= 32 * tokens and tokens * rows.padded_ranks * rows.padded_picks <= 4096
        assert most_grouped_tokens(rows) == 1024 // ranks or (ranks > 64 and top_k > 8)
