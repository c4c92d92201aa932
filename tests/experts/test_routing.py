"""The kernels around the GEMMs of a batch in "rows"."""

import pytest
import torch

from benchmarks.random_experts import random_weights
from ep_comm import Experts
from ep_comm.data.route import Route
from ep_kernels.experts.arguments import Groups, Picks
from ep_kernels.experts.routing import group_kernel
from ep_kernels.runtime.launch import load
from tests.experts.checks import assert_matches
from tests.experts.generators import random_batch


@pytest.mark.parametrize("rows", [5, 256, 300])
def test_every_pick_is_listed_once_however_many_tiles_they_fill(device, rows):
    """256 rows fill the 32 tiles that a word can mark."""
    ids = torch.randint(-1, 4, (rows, 4), generator=torch.Generator().manual_seed(rows), dtype=torch.int32).to(device)
    ids[:, 0] = 1
    counts, order = ids.new_zeros(3), ids.new_zeros(ids.numel())
    groups = Groups(counts.data_ptr(), 3, 0, order.data_ptr(), 4, 0, 0, ids.numel() - 1)
    load(group_kernel, ids.device, AT_ONCE=32)(3, Picks(ids.data_ptr(), 0, rows, 4, 3), groups, 0, 0)
    lists = [sorted(picks.tolist()) for picks in order[: counts.sum()].split(counts.tolist())]
    assert lists == [(ids.flatten() == slot).nonzero().flatten().tolist() for slot in range(3)]


def test_rows_with_more_picks_than_expected_get_the_same_sums(device):
    weights = random_weights(experts=4, device=device)
    batch, sums = random_batch(weights, rows=9, top_k=11), []
    for picks_per_slot in (25, 0.25):
        experts, batch.route = Experts(weights, "triton", batch_invariant=True), Route(picks_per_slot)
        sums.append(assert_matches(weights, batch, experts).nan_to_num().clone())
    assert (batch.local_ids >= 0).sum(1).max() > 4 and torch.equal(*sums)
