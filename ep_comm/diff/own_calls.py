"""The stages of a call of one of ep_comm's own communicators."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.comm.observers import Watched
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import global_scale_tensor
from ep_comm.diff import batches, layouts
from ep_comm.diff.take import Keeper, Picked, Take, find_live
from ep_comm.protocol.step import Step
from ep_kernels.numerics.encoding import Encoding

Expectation = Callable[[int], dict[str, Any]]
"""By layer: what is known about the experts that read the batch."""


class OwnCall:
    def __init__(self, keeper: Keeper, comm: Watched, step: Step, batch: Batch, expectation: Expectation) -> None:
        self.comm, self._keeper, config, plan = comm, keeper, comm.config, step.plan
        facts = {"transport": comm.transport_name, "own_quantizer": not plan.is_quantized, "layout": batch.layout}
        facts |= {"num_experts": config.num_experts, "format": plan.format, "combine_format": config.combine_format}
        facts |= {"by_pick": True} if config.batch_invariant else {}
        encoding = plan.encoding if plan.is_quantized else None
        keeper.keep(
            functools.partial(_write_input, facts, step.placement, expectation, config, encoding),
            x=step.x,
            scales=step.x_scales if plan.is_quantized else None,
            global_scale=global_scale_tensor(step.global_scale, plan.format, comm.device),
            topk_ids=step.topk_ids,
            topk_weights=step.topk_weights,
        )
        arrived, live = batch.activations, batches.live_rows(batch)
        most = comm.size * plan.max_tokens * (1 if batch.layout == "rows" else step.topk_ids.shape[1])
        self._rows, count = find_live(live, most, keeper.is_captured)
        starts = batches.slot_starts(batch)
        keeper.keep(
            functools.partial(_write_received, len(live)),
            count=count,
            rows=self._rows,
            values=self._live(batch, arrived.values),
            **{name: self._live(batch, getattr(batch, name)) for name in ("topk_ids", "topk_weights", "source")},
            # Dead rows stay in the scales: how that buffer is laid out is one of the questions.
            scales=None if arrived.scales is None else layouts.memory_of(arrived.scales),
            global_scale=arrived.global_scale,
            starts=starts,
            counts=None if starts is None else batch.counts,
        )

    def computed(self, step: Step, batch: Batch, partial: torch.Tensor) -> None:
        is_unweighted = step.plan.layout != "rows" and (step.result_weights is not None or bool(step.picks_at_home))
        weights = self._live(batch, batch.topk_weights) if is_unweighted else None
        self._keeper.keep(_write_experts, partial=self._live(batch, partial), topk_weights=weights)

    def returned(self, step: Step, output: torch.Tensor) -> None:
        ids, weights = step.picks_at_home or (None, None)
        self._keeper.keep(_write_output, y=output, topk_ids=ids, topk_weights=weights)

    def _live(self, batch: Batch, tensor: torch.Tensor) -> Picked:
        return Picked(batches.by_row(batch, tensor), self._rows)


def _write_input(
    facts: dict[str, Any],
    placement: Placement,
    expectation: Expectation,
    config: Config,
    encoding: Encoding | None,
    take: Take,
    x: torch.Tensor,
    scales: torch.Tensor | None,
    global_scale: torch.Tensor | None,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
) -> None:
    # A replay follows the placement as it is now.
    take.info |= facts | {"experts": placement.local_experts, "placement": placement.table}
    take.info |= expectation(take.address.layer)
    if encoding is not None:
        take.info["input_format"] = facts["format"]
        x = layouts.decode(x, scales, global_scale, encoding)[:, : config.hidden_size].to(config.dtype)
    take.save("input", x=x, topk_ids=topk_ids.int(), topk_weights=topk_weights, global_scale=global_scale)


def _write_received(row_count: int, take: Take, count: torch.Tensor, **tensors: Any) -> None:
    take.info["row_count"] = row_count
    take.choose_found(tensors["rows"], count)
    by_row = {name: take.live(tensors[name]) for name in ("rows", "values", "topk_ids", "topk_weights", "source")}
    # A graph has room for the slots that the rank had at its capture.
    slots = len(take.info["experts"])
    by_slot = {name: tensors[name][:slots] for name in ("starts", "counts") if tensors[name] is not None}
    if take.info["layout"] == "masked" and len(tensors["counts"]) != slots:
        take.leave_out("a rank has fewer experts than when its masked batch was captured in a CUDA graph")
    take.save("received", **(tensors | by_row | by_slot))


def _write_experts(take: Take, partial: torch.Tensor, topk_weights: torch.Tensor | None) -> None:
    take.save(
        "experts", partial=take.live(partial), topk_weights=None if topk_weights is None else take.live(topk_weights)
    )


def _write_output(
    take: Take, y: torch.Tensor, topk_ids: torch.Tensor | None, topk_weights: torch.Tensor | None
) -> None:
    ids = None if topk_ids is None else topk_ids.clamp(-1, torch.iinfo(torch.int32).max).int()
    take.save("output", y=y, topk_ids=ids, topk_weights=topk_weights)
