"""Finds the tokens of rows that name no source, among tokens that have the same picks."""

import collections

import torch

from ep_comm.diff.assignment import BLOCK, NOBODY, Sides, assign, blocks, clear_partners

_CLEAR, _PERFECT, _SHARING = 0.8, 1 - 1e-5, 0.002


def match_rows(values: Sides, weights: Sides) -> torch.Tensor:
    """The token of each row, or `NOBODY`. Two tokens may differ in just one bit, which only equality tells."""
    equal = _match_equal(*(torch.cat((v, w), dim=1) for v, w in zip(values, weights, strict=True)))
    if equal is not None:
        return equal
    return match_alike((torch.nn.functional.normalize(values[0]), torch.nn.functional.normalize(values[1])), weights)


def _match_equal(rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor | None:
    """If each row has a token of its own with the same bits."""
    free: dict[bytes, collections.deque[int]] = collections.defaultdict(collections.deque)
    for number, token in enumerate(tokens.numpy()):
        free[token.tobytes()].append(number)
    found = []
    for row in rows.numpy():
        if not (equals := free.get(row.tobytes())):
            return None
        found.append(equals.popleft())
    return torch.tensor(found)


def match_alike(values: Sides, weights: Sides) -> torch.Tensor:
    """The token of each row, or `NOBODY`, by router weights and by `values` of norm 1. Ties go by order.

    A row that clearly is a token's may be its second copy. Any other takes a token that is left.
    """

    def score(rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        gaps = torch.cdist(weights[0][rows], weights[1][tokens], p=1).nan_to_num(1).clamp(max=1)
        likeness = (values[0][rows] @ values[1][tokens].T).double()
        return torch.where(likeness > _CLEAR, likeness, 0.0) - 4 * gaps

    rows, tokens = (torch.arange(len(side)) for side in values)
    if len(rows) * len(tokens) <= BLOCK**2:
        return assign(score(rows, tokens), _CLEAR, _SHARING)
    # Weights may have travelled in bf16, and another quantizer keeps little more than the signs.
    bits = _bits(weights[0]), _bits(weights[1])
    fine = [torch.cat(((v * 1024).round().short(), w), dim=1) for v, w in zip(values, bits, strict=True)]
    signs = values[0].sign().char(), values[1].sign().char()
    matched = clear_partners(score, (fine[0], fine[1]), signs, _CLEAR, _PERFECT, _SHARING)

    def left() -> Sides:
        return rows[matched == NOBODY], tokens[~torch.isin(tokens, matched)]

    for some_rows, some_tokens in blocks(bits, left(), 0):
        choice = assign(score(some_rows, some_tokens), torch.inf, _SHARING)
        matched[some_rows] = some_tokens[choice].masked_fill(choice == NOBODY, NOBODY)
    last_rows, last_tokens = left()
    matched[last_rows[: len(last_tokens)]] = last_tokens[: len(last_rows)]
    return matched


def _bits(weights: torch.Tensor) -> torch.Tensor:
    return weights.bfloat16().view(torch.int16)
