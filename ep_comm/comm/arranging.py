"""Batch layouts: from the rows that any transport brought to the batch that the caller asked for."""

from typing import Any

import torch

from ep_comm.data.batch import Batch, OnDemand, SourcePicks, with_fields
from ep_comm.data.config import Config
from ep_comm.data.quantized import Quantized
from ep_comm.protocol.step import Gather, Step, unpack_extras
from ep_comm.transports.base import Arrival, Transport
from ep_kernels.comm.arrange import Arranging, Fields, Groups, Order, Shares, arrange_kernel
from ep_kernels.comm.tiles import MOST_SHORT_ROWS
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div, round_up
from ep_kernels.runtime.launch import Bound, address, architecture, load


def _fields(rows: Arrival | Quantized, picks: Arrival | Batch, extras: torch.Tensor | None) -> Fields:
    small = (picks.topk_ids, picks.topk_weights, picks.local_ids, picks.source, extras)
    return Fields(*map(address, (rows.values, rows.scales, rows.global_scale, *small)))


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


class Arranger:
    def __init__(self, config: Config, ranks: int, device: torch.device, sm_count: int) -> None:
        self._config, self._ranks, self._device, self._sm_count = config, ranks, device, sm_count
        self._picks_per_token = ranks * config.top_k / config.num_experts
        self._lengths = (False, True) if ranks * config.max_tokens_per_rank > MOST_SHORT_ROWS else (False,)
        self._kernels: dict[Encoding, list[tuple[Bound, Arranging]]] = {}

    def kernels(self, encoding: Encoding) -> list[tuple[Bound, Arranging]]:
        """For short batches, and for long ones if there can be any."""
        if encoding not in self._kernels:
            config, sm = self._config, architecture(self._device)
            sizes = (config.padded_size, config.extra_bytes, config.top_k, sm)
            jobs = [Arranging.plan(encoding, *sizes, is_long) for is_long in self._lengths]
            options: dict[str, Any] = {"device": self._device, "overlap": True, "maxnreg": 128}
            self._kernels[encoding] = [(load(arrange_kernel, num_warps=j.warps, JOB=j, **options), j) for j in jobs]
        return self._kernels[encoding]

    def batch_for(self, step: Step, arrival: Arrival, transport: Transport, early: Batch | None) -> Batch:
        """`early` is the step's `masked_batch`, if one was made ahead."""
        counts, host_counts, live_rows = None, None, 0
        if step.exact:
            counts = _count_picks(arrival.local_ids, len(step.slot_experts), once_a_row=step.layout == "sorted")
            transport.synchronize()
            *host_counts, live_rows = counts.tolist()
        if step.layout == "rows":
            if counts is not None:
                return self._live_rows(step, arrival, live_rows, counts[:-1], host_counts)
            extras = {} if step.extras is None else unpack_extras(arrival.extras, step.extras_layout)
            return with_fields(arrival.batch, extras=extras, **self._labels(step))
        if step.layout == "masked":
            batch = early or self.masked_batch(step)
        else:
            batch = self._empty_batch(step, (self._sorted_rows(step, len(arrival.source), host_counts),), host_counts)
        self._fill(step, arrival, batch)
        return batch

    def _labels(self, step: Step) -> dict[str, Any]:
        expected_picks = step.max_tokens * self._picks_per_token
        return {"slot_experts": step.slot_experts, "_expected_picks": expected_picks, "_table": step.table}

    def _output(self, *shape: int) -> torch.Tensor:
        return torch.empty((*shape, self._config.output_size), dtype=self._config.dtype, device=self._device)

    def _live_rows(
        self, step: Step, arrival: Arrival, count: int, counts: torch.Tensor, host_counts: list[int] | None
    ) -> Batch:
        tensors: list[Any] = [arrival.values, arrival.scales, arrival.topk_ids, arrival.topk_weights, arrival.local_ids]
        tensors += [arrival.source, None if step.extras is None else arrival.extras]
        if not arrival.is_exact:
            total = len(arrival.source)
            order = arrival.order
            if order is None:
                order = torch.arange(total, device=self._device).roll(-arrival.first_row)
            rows = order[torch.nonzero_static(arrival.source[order, 0] >= 0, size=count)[:, 0]].long()
            positions = arrival.source.new_full((total, 1), -1)
            positions[rows, 0] = torch.arange(count, dtype=torch.int32, device=self._device)
            step.gather = Gather(positions)
            tensors = [None if tensor is None else _select(tensor, rows) for tensor in tensors]
        values, scales, ids, weights, slots, source, extras = tensors
        scales = None if scales is None else step.batch_encoding.scale_layout.arrange(scales)
        global_scale = None if arrival.global_scale is None else arrival.global_scale.clone()
        return Batch(
            Quantized(step.format, values, scales, global_scale),
            ids,
            weights,
            slots,
            source,
            OnDemand(self._output, count),  # type: ignore[arg-type]
            {} if extras is None else unpack_extras(extras, step.extras_layout),
            counts=counts,
            host_counts=host_counts,
            **self._labels(step),
        )

    def _sorted_rows(self, step: Step, arrived: int, host_counts: list[int] | None) -> int:
        slots, alignment = len(step.slot_experts), step.alignment
        if host_counts is not None:
            return sum(round_up(count, alignment) for count in host_counts)
        picks = arrived * min(self._config.top_k, slots)
        return (picks + min(picks, slots) * (alignment - 1)) // alignment * alignment

    def masked_batch(self, step: Step) -> Batch:
        """Not filled yet. Its shape is known before anything arrives."""
        slot_rows = round_up(self._ranks * step.max_tokens, step.alignment)
        return self._empty_batch(step, (len(step.slot_experts), slot_rows), None)

    def _empty_batch(self, step: Step, shape: tuple[int, ...], host_counts: list[int] | None) -> Batch:
        encoding, width, slots = step.batch_encoding, self._config.padded_size, len(step.slot_experts)

        def empty(dtype: torch.dtype, *sizes: int) -> torch.Tensor:
            return torch.empty(sizes, dtype=dtype, device=self._device)

        values = empty(encoding.value_dtype, *shape, width // encoding.packing)
        scales = encoding.empty_scales(shape[-1], width, self._device, shape[:-1])
        return Batch(
            Quantized(step.format, values, scales, empty(torch.float32, 1) if encoding.has_global_scale else None),
            *(empty(torch.int32, *shape, 1), empty(torch.float32, *shape, 1), empty(torch.int32, *shape, 1)),
            empty(torch.int32, *shape, 2),
            OnDemand(self._output, *shape),  # type: ignore[arg-type]
            layout=step.layout,
            alignment=step.alignment,
            counts=empty(torch.int32, slots),
            offsets=empty(torch.int32, slots + 1) if step.layout == "sorted" else None,
            host_counts=host_counts,
            _picks=SourcePicks(),
            **self._labels(step),
        )

    def _fill(self, step: Step, arrival: Arrival, batch: Batch) -> None:
        arrived, shape = len(arrival.source), batch.source.shape[:-1]
        kernel, job = self.kernels(step.batch_encoding)[arrived > MOST_SHORT_ROWS]
        positions = torch.empty((arrived, self._config.top_k), dtype=torch.int32, device=self._device)
        extras_in = extras = None
        if step.extras is not None:
            extras_in, extras = arrival.extras.contiguous(), step.extras.new_empty((shape.numel(), 4 * job.extra_words))
        resident = kernel.programs_per_multiprocessor * self._sm_count
        share = round_up(max(1, ceil_div(arrived, resident)), job.copy_rows)
        runs = max(1, ceil_div(arrived, share))
        parts = max(1, min(job.copy_tiles, resident // runs))
        tables = address(positions), address(batch.counts), address(batch.offsets)
        kernel(
            # Every program takes a part in clearing dead rows, of which there may be many more than live ones.
            resident if step.zero_dead_rows else runs * parts,
            _fields(arrival, arrival, extras_in),
            Order(address(arrival.order), arrival.first_row, arrived),
            _fields(batch.activations, batch, extras),
            Groups(*tables, len(step.slot_experts), step.alignment, shape[-1], int(step.zero_dead_rows)),
            Shares(share, parts),
        )
        step.gather, picks = Gather(positions), batch._picks
        assert picks is not None
        picks.local_ids, picks.weights, picks.positions = arrival.local_ids, arrival.topk_weights, positions
        if extras is not None:
            for name, rows in unpack_extras(extras, step.extras_layout).items():
                batch.extras[name] = rows.view(*shape, *rows.shape[1:])  # type: ignore[index]


def _select(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """In the widest words that the rows hold: torch copies an element a thread, and can't index every type."""
    if not tensor.numel():
        return tensor[:0].clone()
    stored = tensor.contiguous().view(torch.uint8)
    word = next(t for t in (torch.int64, torch.int32, torch.uint8) if stored.shape[1] % t.itemsize == 0)
    return stored.view(word).index_select(0, rows).view(tensor.dtype)
