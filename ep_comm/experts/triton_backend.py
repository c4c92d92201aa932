"""The fused Triton experts. They never read the routing on the host, and run on the CPU under the interpreter."""

import logging
from collections.abc import Callable

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.formats import OLDEST_ARCHITECTURE
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.backend import Backend, picks_per_slot
from ep_comm.experts.triton_loops import Loops
from ep_kernels.experts.arguments import Groups, Picks, RowMemory
from ep_kernels.experts.families import describe
from ep_kernels.experts.launches import Call
from ep_kernels.experts.pipeline import Pipeline
from ep_kernels.numerics.quantize import aligned
from ep_kernels.runtime.launch import INTERPRETER, address, architecture

_log = logging.getLogger("ep_comm.experts")

MOST_ROWS = 16384
"""Longer batches run in pieces, which bounds the scratch memory. A multiple of the 128 rows that a swizzle mixes."""


def _row_address(tensor: torch.Tensor, row: int) -> int:
    return tensor.data_ptr() + row * tensor.shape[1] * tensor.element_size()


def _spared(batch: Batch) -> int:
    return 0 if batch.route is None else batch.route.spared_multiprocessors


class Implementation(Backend):
    can_be_batch_invariant = reads_groups = True

    @staticmethod
    def unavailable(device: torch.device) -> str | None:
        if device.type not in ("cpu", "cuda"):
            return "it needs an NVIDIA GPU or the CPU"
        sm = architecture(device)
        if sm != INTERPRETER and sm < OLDEST_ARCHITECTURE:
            return f"it needs a GPU of sm_{OLDEST_ARCHITECTURE} or later, not sm_{sm}"
        return None

    @staticmethod
    def unsupported(weights: ExpertWeights) -> str | None:
        for projection in filter(None, (weights.gate, weights.up, weights.down)):
            if projection.group_index is None and any(size & (size - 1) for size in projection.block):
                return f"scale blocks must be powers of two, not {projection.block}"
        return None

    def __init__(self, weights: ExpertWeights, loop: str = "auto") -> None:
        self._dtype, self._loops = weights.dtype, Loops(weights, loop)
        self._packed, self.formats = self._loops.packed, self._loops.formats
        self._pipelines: dict[tuple[str, str, int, torch.dtype, int], Pipeline] = {}

    def tensors(self) -> dict[str, torch.Tensor]:
        return {f"{index} {name}": t for index, part in enumerate(self._packed) for name, t in part.tensors.items()}

    @property
    def storage(self) -> str:
        return ", ".join(repr(part.layout) for part in self._packed)

    def intermediate_format(self, format: str) -> str:
        return self._loops.intermediate_format(format)

    def main_loops(self, format: str) -> str | None:
        return self._loops.describe(format, self.batch_invariant)

    def pipeline(self, layout: str, format: str, width: int, output_dtype: torch.dtype, output_size: int) -> Pipeline:
        key = layout, format, width, output_dtype, output_size
        if key not in self._pipelines:
            self._pipelines[key] = Pipeline(self._loops.problem(*key), self.batch_invariant)
            _log.info("%s batches in format %r run on %s", layout, format, describe(self._pipelines[key].families))
        return self._pipelines[key]

    def warm_up(self, format: str, width: int, output: tuple[torch.dtype, int], layout: str) -> None:
        self.pipeline(layout, format, width, *output).warm_up()

    def _source(self, batch: Batch) -> tuple[Pipeline, RowMemory, object]:
        """The last keeps any copy that the rows needed alive."""
        x, output = batch.activations, batch.expert_output
        pipeline = self.pipeline(batch.layout, x.format, x.width, output.dtype, output.shape[-1])
        values, scales = aligned(x.values), x.scales
        if scales is not None and scales.data_ptr() % 16:
            scales = scales.new_empty_strided(scales.shape, scales.stride()).copy_(scales)
        source = RowMemory(values.data_ptr(), address(scales), address(x.global_scale), values.shape[-2])
        if batch.layout == "masked" and scales is not None:
            source = source._replace(slot_scale_bytes=scales.stride(0) * scales.element_size())
        return pipeline, source, (values, scales)

    def takes_lists(self, output_size: int) -> bool:
        return self._packed[-1].layout.channels == self._packed[0].layout.inputs == output_size

    def rows_pipeline(self, format: str, width: int, output_size: int) -> Pipeline:
        return self.pipeline("rows", format, width, self._dtype, output_size)

    def plan_rows(self, batch: Batch, also_sum: bool) -> tuple[Callable[[], torch.Tensor], bool]:
        assert batch.route is not None
        pipeline, source, _ = self._source(batch)
        call = rows_call(pipeline, batch, source, 0, len(batch.local_ids), batch.expert_output if also_sum else None)
        launches = pipeline.launches(call, batch.route.picks_per_slot, batch.route.lists)
        return launches, not pipeline.leaves_router_weights

    def run(self, batch: Batch) -> None:
        (pipeline, source, _copies), output = self._source(batch), aligned(batch.expert_output)
        if batch.layout == "rows":
            _run_rows(pipeline, batch, source, output)
        else:
            _run_groups(pipeline, batch, source, output)
        if output is not batch.expert_output:
            batch.expert_output.copy_(output)


def rows_call(
    pipeline: Pipeline, batch: Batch, source: RowMemory, first: int, rows: int, output: torch.Tensor | None
) -> Call:
    if first:
        encoding, width = batch.activations.encoding, batch.activations.width
        skipped = encoding.scale_layout.start_of(first, encoding.scale_columns(width))
        source = source._replace(
            elements=source.elements + first * encoding.value_bytes(width),
            scales=source.scales + skipped * encoding.scale_dtype.itemsize,
        )
    top_k, router_weights = batch.local_ids.shape[1], _row_address(batch.topk_weights, first)
    picks = Picks(_row_address(batch.local_ids, first), router_weights, rows, top_k, pipeline.slots)
    groups = Groups(0, pipeline.slots, router_weights, 0, top_k, 0, 0, rows * top_k - 1)
    return Call(
        source, rows, groups, 0 if output is None else _row_address(output, first), picks, spared=_spared(batch)
    )


def _run_rows(pipeline: Pipeline, batch: Batch, source: RowMemory, output: torch.Tensor) -> None:
    all_rows, expected = batch.local_ids.shape[0], picks_per_slot(batch, pipeline.slots)
    for first in range(0, all_rows, MOST_ROWS):
        rows = min(all_rows - first, MOST_ROWS)
        pipeline.launches(rows_call(pipeline, batch, source, first, rows, output), expected * rows / all_rows)()


def _run_groups(pipeline: Pipeline, batch: Batch, source: RowMemory, output: torch.Tensor) -> None:
    counts, router_weights = address(batch.counts), batch.topk_weights.data_ptr()
    groups = Groups(counts, pipeline.slots, router_weights, 0, 1, address(batch.offsets), output.shape[-2])
    call = Call(source, batch.local_ids.numel(), groups, output.data_ptr(), spared=_spared(batch))
    pipeline.launches(call, picks_per_slot(batch, pipeline.slots))()
    if output.shape[-1] > (hidden_size := pipeline.gemms[-1].stored_channels):
        output[..., hidden_size:] = 0
