"""Turns host copies of another library's tensors into the stages of a recording."""

from typing import Any

import torch

from ep_comm.data.formats import encoding_of
from ep_comm.diff import layouts
from ep_comm.diff.foreign import formats
from ep_comm.diff.late_weights import weights_of_sent_picks
from ep_comm.diff.take import Take

Maybe = torch.Tensor | None


def hold_input(
    facts: dict[str, Any],
    format: str,
    on_input: bool,
    take: Take,
    *,
    x: torch.Tensor,
    scales: Maybe,
    ids: Maybe,
    weights: Maybe,
    padding: Maybe,
    expert_map: Maybe,
) -> None:
    """It is saved once the layout is known, on which the file's version depends."""
    take.info |= facts
    if expert_map is not None:
        slots = expert_map[: facts["num_experts"]].tolist()
        take.info["experts"] = sorted((e for e, slot in enumerate(slots) if slot >= 0), key=slots.__getitem__)
    if scales is not None:
        take.info["input_format"] = format
        scales = formats.row_major(format, x.shape[1], scales)
        x = layouts.decode(formats.typed(x, format), scales, None, encoding_of(format)).bfloat16()
    if ids is None:
        ids, weights = _one_pick(len(x))
    if on_input and weights is not None:
        x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
    # Some libraries pad with an id past the last.
    ids = ids.long().masked_fill((ids.long() < 0) | (ids.long() >= facts["num_experts"]), -1).int()
    padding = padding.bool() if padding is not None and padding.any() else None
    take.held |= {"input": {"x": x, "topk_ids": ids, "topk_weights": weights, "padding": padding}, "on_input": on_input}


def _one_pick(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Where a kernel routes by itself, its whole layer counts as one expert, of which each rank has a shard."""
    return torch.zeros(rows, 1, dtype=torch.int32), torch.ones(rows, 1)


def _save_input(take: Take, weights: Maybe = None) -> None:
    if tensors := take.held.get("input"):
        if (weights := tensors["topk_weights"] if weights is None else weights) is not None:
            take.save("input", **take.held.pop("input") | {"topk_weights": weights.float()})


def ends_only(take: Take) -> None:
    take.info |= {"ends_only": True, "format": "none", "expects": "none"}
    _save_input(take)


def rows(
    facts: dict[str, Any],
    has_local_ids: bool,
    take: Take,
    *,
    values: torch.Tensor,
    ids: Maybe,
    weights: Maybe,
    live_count: Maybe,
    **scales: Maybe,
) -> None:
    """A row for each token. With no `ids`, the tokens have stayed where they were."""
    take.info |= facts | {"row_count": len(values)}
    sent, experts = take.held["input"], torch.tensor(take.info["experts"], dtype=torch.int64)
    if take.info.get("hides_picks"):
        ids, weights = _one_pick(len(values))
    ids = (sent["topk_ids"] if ids is None else ids).long()
    weights = (sent["topk_weights"] if weights is None else weights).float()
    if has_local_ids:
        is_slot = (ids >= 0) & (ids < len(experts))
        ids = torch.cat((experts, torch.tensor([-1])))[ids.masked_fill(~is_slot, -1)]
    served = torch.isin(ids, experts)
    if live_count is not None:
        served[int(live_count) :] = False
    weights = torch.ones_like(weights) if take.held["on_input"] else weights
    live = served.any(dim=1).nonzero()[:, 0]
    take.choose(live)
    picks = ids.masked_fill(~served, -1).int()[live], weights.masked_fill(~served, 0)[live]
    take.held["picks"] = picks
    _save_received(take, (len(values),), live, take.live(values), picks[0], picks[1], **scales)


def groups(
    facts: dict[str, Any],
    batch_shape: tuple[int, ...],
    take: Take,
    *,
    values: torch.Tensor,
    weights: Maybe,
    rows: torch.Tensor,
    count: torch.Tensor,
    starts: torch.Tensor,
    counts: torch.Tensor,
    **scales: Maybe,
) -> None:
    """A row for each pick, slot after slot. Only the live rows were copied."""
    take.info |= facts | {"row_count": torch.Size(batch_shape).numel(), "needs_matching": True}
    experts = torch.tensor(take.info["experts"], dtype=torch.int32)
    if len(experts) != len(starts):
        return take.leave_out(f"a batch has {len(starts)} slots, but its rank has {len(experts)} experts")
    take.choose_found(rows, count)
    rows = take.live(rows)
    ids = experts[torch.searchsorted(starts.long(), rows, right=True) - 1, None]
    if weights is not None:
        weights = take.live(weights).float().reshape(-1, 1)
        weights = torch.ones_like(weights) if take.held["on_input"] else weights
    take.held["picks"] = ids, weights
    slots = {"starts": starts.int(), "counts": counts.int()}
    _save_received(take, batch_shape, rows, take.live(values), ids, weights, **scales, **slots)


def _save_received(
    take: Take,
    batch_shape: tuple[int, ...],
    rows: torch.Tensor,
    values: torch.Tensor,
    ids: torch.Tensor,
    weights: Maybe,
    scales: Maybe,
    global_scale: Maybe,
    **slots: Maybe,
) -> None:
    format = take.info["format"]
    if format == "fp8_block" and scales is not None and scales.shape[:-1] == batch_shape:
        # Rows are matched to their tokens by their codes, which depend on how the scales were rounded.
        format += "_ue8m0" * formats.has_powers_of_two(scales.flatten(0, -2)[rows])
    take.info |= {"format": format, "expects": format}
    scales, global_scale = formats.stored(format, batch_shape, scales, global_scale)
    _save_input(take)
    by_row = {"rows": rows, "values": formats.typed(values, format), "topk_ids": ids, "topk_weights": weights}
    take.save("received", **by_row, scales=scales, global_scale=global_scale, **slots)


def experts(is_weighted: bool, take: Take, *, results: Maybe, own_ids: Maybe, own_weights: Maybe) -> None:
    """`results` have a row for each row of the batch, or [rows, top_k, hidden] for the way back to weigh and add."""
    if own_ids is not None and own_weights is not None and "input" in take.held:
        own_weights = weights_of_sent_picks(take.held["input"]["topk_ids"], own_ids, own_weights.float())
    _save_input(take, own_weights)
    if results is None:
        return
    results, (ids, weights) = take.live(results), take.held["picks"]
    if results.dim() == 3:
        weighted = results.float() * (1 if is_weighted else weights[:, :, None])
        take.save("experts", partial=torch.where(ids[:, :, None] >= 0, weighted, 0).sum(dim=1))
    else:
        take.info["unweighted"] = not is_weighted and weights is None
        take.save("experts", partial=results, topk_weights=None if is_weighted else weights)


def unsummed(take: Take, *, results: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> None:
    """The server leaves the sum of a token's picks to a later kernel. So the output is what that sum should be."""
    total = torch.zeros(len(places), results.shape[1])
    for place, weight in zip(places.long().T, weights.float().T, strict=True):
        total[place >= 0] += results[place[place >= 0]].float() * weight[place >= 0, None]
    take.info["unchecked_sums"] = "the server fuses them into a later kernel"
    if not take.info.get("ends_only"):
        take.save("experts", partial=take.live(total))
    take.save("output", y=total.to(results.dtype))


def output(unchecked_sums: str | None, take: Take, *, y: torch.Tensor) -> None:
    take.info |= {"unchecked_sums": unchecked_sums}
    take.save("output", y=y)
