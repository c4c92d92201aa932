"""Batch layouts: from the rows that any transport brought to the batch that the caller asked for."""

import dataclasses
import functools
from typing import Any

import torch

from ep_comm.data.batch import Batch, OnDemand, most_sorted_rows
from ep_comm.data.config import Config
from ep_comm.data.quantized import Quantized
from ep_comm.data.route import Sizes
from ep_comm.protocol.step import Step, StepPlan, Target, unpack_extras
from ep_comm.transports.base import MOST_CACHED_SHAPES, Arrival, Transport
from ep_kernels.comm.arrange import Arranging, arrange_kernel
from ep_kernels.comm.tiles import MOST_SHORT_ROWS
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.launch import Bound, address, architecture, load
from ep_kernels.runtime.torch_private import empty


def as_it_arrived(step: Step, arrival: Arrival) -> Batch:
    """The batch in "rows"."""
    assert arrival.expert_output is not None
    route, local_ids = step.route, arrival.local_ids
    if arrival.lists is not None:
        route.lists = arrival.lists
        route.expect_pick_results(local_ids)
    return Batch(
        arrival.activations,
        arrival.topk_ids,
        arrival.topk_weights,
        local_ids,
        arrival.source,
        arrival.expert_output,
        {} if step.extras is None else unpack_extras(arrival.extras, step.extras.layout),
        slot_experts=step.placement.slot_experts,
        route=route,
    )


def own_the_memory(batch: Batch) -> None:
    """A batch in "rows" may be a transport's own buffers, which the next step overwrites."""
    if batch.layout != "rows" or batch.host_counts is not None:
        return
    rows, output = batch.activations, batch.expert_output
    copies = {name: tensor.clone() for name, tensor in vars(rows).items() if isinstance(tensor, torch.Tensor)}
    batch.activations, batch.expert_output = dataclasses.replace(rows, **copies), torch.empty_like(output)  # type: ignore[arg-type]
    for name in ("topk_ids", "topk_weights", "local_ids", "source"):
        setattr(batch, name, getattr(batch, name).clone())


def _fields(rows: Arrival | Quantized, picks: Arrival | Batch, extras: torch.Tensor | None) -> tuple[int, ...]:
    """Those of `Fields`."""
    return (
        rows.values.data_ptr(),
        address(rows.scales),
        address(rows.global_scale),
        picks.topk_ids.data_ptr(),
        picks.topk_weights.data_ptr(),
        picks.local_ids.data_ptr(),
        picks.source.data_ptr(),
        address(extras),
    )


def _count_picks(local_ids: torch.Tensor, slots: int, once_a_row: bool) -> torch.Tensor:
    """int32 [slots + 1], on the device: each slot's picks, then the live rows."""
    ids = local_ids.long()
    if once_a_row:
        ids = ids.sort(dim=1).values
        ids[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], -1)
    # Dead picks are spread over the slots and add nothing, since additions to one counter take turns.
    spread = torch.arange(ids.numel(), device=ids.device).view(ids.shape) % (slots + 1)
    counts = local_ids.new_zeros(slots + 1).index_add_(
        0, ids.where(ids >= 0, spread).view(-1), (ids >= 0).int().view(-1)
    )
    counts[slots:] = (ids >= 0).any(dim=1).sum()
    return counts


def _read_sizes(plan: StepPlan, arrival: Arrival, transport: Transport) -> Sizes:
    counts = _count_picks(arrival.local_ids, plan.slots, once_a_row=plan.layout == "sorted")
    transport.synchronize()
    *host_counts, live_rows = counts.tolist()
    return Sizes(counts[:-1], host_counts, live_rows)


class Arranger:
    def __init__(self, config: Config, ranks: int, device: torch.device, sm_count: int) -> None:
        self._config, self._ranks, self._device, self._sm_count = config, ranks, device, sm_count
        self._lengths = (False, True) if ranks * config.max_tokens_per_rank > MOST_SHORT_ROWS else (False,)
        self._kernels: dict[tuple[Encoding, bool], list[tuple[Bound, Arranging]]] = {}
        self._launch = functools.lru_cache(maxsize=MOST_CACHED_SHAPES)(self._plan_launch)

    def kernels(self, encoding: Encoding, whole_rows: bool = False) -> list[tuple[Bound, Arranging]]:
        """For short batches, and for long ones if there can be any."""
        if (key := (encoding, whole_rows)) not in self._kernels:
            config, sm = self._config, architecture(self._device)
            sizes = (config.padded_size, config.extra_bytes, config.top_k, whole_rows, sm)
            jobs = [Arranging.plan(encoding, *sizes, is_long) for is_long in self._lengths]
            options: dict[str, Any] = {"device": self._device, "overlap": True, "maxnreg": 128}
            self._kernels[key] = [(load(arrange_kernel, num_warps=j.warps, JOB=j, **options), j) for j in jobs]
        return self._kernels[key]

    def _plan_launch(self, plan: StepPlan, arrived: int) -> tuple[Bound, int, tuple[int, int]]:
        """The kernel, its programs, and the fields of `Shares`."""
        kernel, job = self.kernels(plan.batch_encoding, plan.layout == "rows")[arrived > MOST_SHORT_ROWS]
        resident = kernel.programs_per_multiprocessor * self._sm_count
        resident = min(resident, self._config.exchange_multiprocessors or resident)
        return kernel, *job.shares(arrived, resident, plan.zero_dead_rows, plan.has_gaps)

    def aim(self, step: Step, transport: Transport, early: Batch | None) -> None:
        """Give the step a `target`, if the transport arranges it."""
        if not transport.arranges(step.plan):
            return
        arrived = self._ranks * step.plan.max_tokens
        self._launch(step.plan, arrived)  # so that a longer step won't compile
        step.target = self._target(step, early or self._unfilled(step, arrived, None), arrived)

    def _unfilled(self, step: Step, arrived: int, host_counts: list[int] | None) -> Batch:
        if step.plan.layout == "masked":
            return self.masked_batch(step)
        return self._empty_batch(step, (self._sorted_rows(step, arrived, host_counts),), host_counts)

    def arrange(self, step: Step, arrival: Arrival, transport: Transport, early: Batch | None) -> Batch:
        """`early` is the step's `masked_batch`, if one was made ahead."""
        plan, host_counts, target, step.target = step.plan, None, step.target, None
        if target is not None:
            return _filled(step, arrival, target)
        if plan.exact:
            # Along a route that is known, there is nothing to wait for.
            sizes = step.route.sizes = (step.along and step.along.sizes) or _read_sizes(plan, arrival, transport)
            if plan.layout == "rows":
                return self._live_rows(step, arrival, sizes)
            host_counts = list(sizes.host_counts)
        elif plan.layout == "rows":
            return self._live_rows_first(step, arrival)
        return self._fill(step, arrival, early or self._unfilled(step, arrival.source.shape[0], host_counts))

    def _output(self, *shape: int) -> torch.Tensor:
        return empty((*shape, self._config.output_size), self._config.dtype, self._device)

    def _integers(self, *shape: int) -> torch.Tensor:
        return empty(shape, torch.int32, self._device)

    def _live_rows(self, step: Step, arrival: Arrival, sizes: Sizes) -> Batch:
        count, values = sizes.live_rows, arrival.values if step.plan.sends_rows else arrival.values[:, :0]
        tensors: list[Any] = [values, arrival.scales, arrival.topk_ids, arrival.topk_weights, arrival.local_ids]
        tensors += [arrival.source, None if step.extras is None else arrival.extras]
        if not arrival.is_exact:
            total = len(arrival.source)
            order = arrival.order
            if order is None:
                order = torch.arange(total, device=self._device).roll(-arrival.first_row)
            rows = order[torch.nonzero_static(arrival.source[order, 0] >= 0, size=count)[:, 0]].long()
            positions = arrival.source.new_full((total, 1), -1)
            positions[rows, 0] = torch.arange(count, dtype=torch.int32, device=self._device)
            step.route.positions = positions
            tensors = [None if tensor is None else _select(tensor, rows) for tensor in tensors]
        values, scales, ids, weights, slots, source, extras = tensors
        scales = None if scales is None else step.plan.batch_encoding.scale_layout.arrange(scales)
        global_scale = None if arrival.global_scale is None else arrival.global_scale.clone()
        return Batch(
            Quantized(step.plan.format, values, scales, global_scale),
            ids,
            weights,
            slots,
            source,
            OnDemand(self._output, count),
            {} if step.extras is None else unpack_extras(extras, step.extras.layout),
            counts=sizes.counts,
            host_counts=list(sizes.host_counts),
            slot_experts=step.placement.slot_experts,
            route=step.route,
        )

    def _live_rows_first(self, step: Step, arrival: Arrival) -> Batch:
        """Sorted as if all picks were of one slot, which moves only the live rows and needs no count on the host."""
        batch = self._empty_batch(step, (step.plan.fixed_rows,), None)
        batch.offsets = self._integers(2)
        self._fill(step, arrival, batch)
        batch.counts = batch.offsets = step.route.local_ids = step.route.weights = None
        return batch

    def _sorted_rows(self, step: Step, arrived: int, host_counts: list[int] | None) -> int:
        slots, alignment = step.plan.slots, step.plan.alignment
        if host_counts is not None:
            return sum(round_up(count, alignment) for count in host_counts)
        return step.plan.fixed_rows or most_sorted_rows(arrived, self._config.top_k, slots, alignment)

    def masked_batch(self, step: Step) -> Batch:
        """Not filled yet. Its shape is known before anything arrives."""
        slot_rows = round_up(self._ranks * step.plan.max_tokens, step.plan.alignment)
        return self._empty_batch(step, (step.plan.slots, slot_rows), None)

    def _empty_batch(self, step: Step, shape: tuple[int, ...], host_counts: list[int] | None) -> Batch:
        plan, device = step.plan, self._device
        width = self._config.padded_size * plan.sends_rows
        encoding, by_row = plan.batch_encoding, (*shape, self._config.top_k if plan.layout == "rows" else 1)
        values = empty((*shape, width // encoding.packing), encoding.value_dtype, device)
        scales = encoding.empty_scales(shape[-1], width, device, shape[:-1])
        global_scale = empty((1,), torch.float32, device) if encoding.has_global_scale else None
        return Batch(
            Quantized(plan.format, values, scales, global_scale),
            self._integers(*by_row),
            empty(by_row, torch.float32, device),
            self._integers(*by_row),
            self._integers(*shape, 2),
            OnDemand(self._output, *shape),
            layout=plan.layout,
            alignment=plan.alignment,
            counts=self._integers(1 if plan.layout == "rows" else plan.slots),
            offsets=self._integers(plan.slots + 1) if plan.layout == "sorted" else None,
            host_counts=host_counts,
            slot_experts=step.placement.slot_experts,
            route=step.route,
        )

    def _target(self, step: Step, batch: Batch, arrived: int) -> Target:
        plan, route, shape, extras = step.plan, step.route, batch.source.shape[:-1], None
        route.positions = positions = self._integers(arrived, self._config.top_k)
        if self._config.batch_invariant:
            route.positions = route.pick_positions = self._integers(arrived, self._config.top_k)
        elif plan.layout == "sorted":
            route.pick_positions = self._integers(arrived, self._config.top_k)
        if step.extras is not None:
            extras = step.extras.rows.new_empty((shape.numel(), round_up(self._config.extra_bytes, 16)))
        tables = positions.data_ptr(), address(route.pick_positions), address(batch.counts), address(batch.offsets)
        sizes = 1 if plan.layout == "rows" else plan.slots, plan.alignment, shape[-1], int(plan.zero_dead_rows)
        return Target(batch, extras, positions, (_fields(batch.activations, batch, extras), (*tables, *sizes)))

    def _fill(self, step: Step, arrival: Arrival, batch: Batch) -> Batch:
        plan, arrived = step.plan, arrival.source.shape[0]
        (kernel, programs, shares), target = self._launch(plan, arrived), self._target(step, batch, arrived)
        extras = None if step.extras is None else arrival.extras.contiguous()
        values, *others = _fields(arrival, arrival, extras)
        order = address(arrival.order), arrival.first_row, arrived
        kernel(programs, (values * plan.sends_rows, *others), order, *target.arguments, shares)
        return _filled(step, arrival, target)


def _filled(step: Step, arrival: Arrival, target: Target) -> Batch:
    batch, route = target.batch, step.route
    route.local_ids, route.weights = arrival.local_ids, arrival.topk_weights
    if step.extras is not None and target.extras is not None:
        for name, rows in unpack_extras(target.extras, step.extras.layout).items():
            batch.extras[name] = rows.view(*batch.source.shape[:-1], *rows.shape[1:])  # type: ignore[index]
    return batch


def _select(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """In the widest words that the rows hold: torch copies an element a thread, and can't index every type."""
    if not tensor.numel():
        return tensor.new_empty((len(rows), tensor.shape[1]))
    stored = tensor.contiguous().view(torch.uint8)
    word = next(t for t in (torch.int64, torch.int32, torch.uint8) if stored.shape[1] % t.itemsize == 0)
    return stored.view(word).index_select(0, rows).view(tensor.dtype)
