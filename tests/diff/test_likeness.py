"""Rows that name no source find their tokens, with work in proportion to their number."""

import pytest
import torch
from torch.nn.functional import normalize

from ep_comm.diff.likeness import match_alike


def shuffled(count, noise=0.0, distinct=None, equal_weights=True):
    generator = torch.Generator().manual_seed(0)
    kinds = torch.arange(count) % (distinct or count)
    x, order = torch.randn(count, 64, generator=generator)[kinds], torch.randperm(count, generator=generator)
    weights = torch.ones(count, 2) if equal_weights else torch.rand(count, 2, generator=generator)
    arrived = x + noise * torch.randn(count, 64, generator=generator)[kinds]
    return (normalize(arrived[order]), normalize(x)), (weights[order], weights), order


@pytest.mark.parametrize(("noise", "equal_weights"), [(0, True), (0.2, True), (100, False)])
def test_every_row_finds_its_token(noise, equal_weights):
    values, weights, order = shuffled(1000, noise, equal_weights=equal_weights)
    assert torch.equal(match_alike(values, weights), order)


@pytest.mark.parametrize(("noise", "distinct"), [(0, 1), (0, 7), (0.1, 3)])
def test_equal_tokens_get_a_row_each(noise, distinct):
    values, weights, order = shuffled(600, noise, distinct)
    matched = match_alike(values, weights)
    assert len(matched.unique()) == 600 and torch.equal(matched % distinct, order % distinct)


def test_a_repeated_row_does_not_pass_for_a_lost_one():
    values, weights, order = shuffled(1000)
    values[0][5], order[5] = values[0][900], order[900]
    assert torch.equal(match_alike(values, weights), order)


def test_the_pairs_that_are_scored_grow_linearly(monkeypatch):
    cdist, pairs = torch.cdist, []
    monkeypatch.setattr(torch, "cdist", lambda a, b, p: pairs.append(len(a) * len(b)) or cdist(a, b, p=p))
    values, weights, order = shuffled(8000)
    assert torch.equal(match_alike(values, weights), order)
    assert sum(pairs) <= 256 * 8000 and max(pairs) <= 256**2
