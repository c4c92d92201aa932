"""How `lone_layer_kernel` is loaded and launched."""

from collections.abc import Hashable, Sequence

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.layout import SPARE_ZEROS, LaneMap
from ep_kernels.experts.pipeline import Pipeline
from ep_kernels.experts.plans import rows_per_program
from ep_kernels.layer.launches import EXPERT_LOAD, TOKEN_COUNT, Fields, WholeLaunch, WholeLaunches
from ep_kernels.layer.lone import LoneJob, lone_layer_kernel
from ep_kernels.picks.sums import Adding
from ep_kernels.runtime.launch import Bound

_HELD_PICKS = (128, 1024)
"""The picks that a kernel keeps in registers. A token's count as a power of two."""
_WIDEST_QUANTIZED = 8192
"""A row with one scale is quantized by one program."""


class LoneLaunches(WholeLaunches):
    def __init__(
        self, pipeline: Pipeline, layout: LaneMap, lanes: Sequence[Lane], capacity: int, multiprocessors: int
    ) -> None:
        most_tokens = min(capacity, _HELD_PICKS[-1] // layout.rows.padded_picks)
        super().__init__(pipeline, layout, lanes, most_tokens, multiprocessors)

    def _held_picks(self, max_tokens: int) -> int:
        return _HELD_PICKS[max_tokens * self._layout.rows.padded_picks > _HELD_PICKS[0]]

    def _size_class(self, max_tokens: int) -> Hashable:
        return self._plan(max_tokens), self._held_picks(max_tokens)

    def _kernel(self, max_tokens: int) -> Bound | None:
        pipeline, rows, plan = self._pipeline, self._layout.rows, self._plan(max_tokens)
        if plan.fused is None or pipeline.norm or plan.ticket_count > SPARE_ZEROS:
            return None
        up, down = plan.fused.halves
        encoding, columns = up.gemm.source.encoding, 256 * up.tiling.warps
        quantized = 0 if encoding.is_plain else encoding.tile_columns(rows.padded, 2 * columns)
        if quantized > _WIDEST_QUANTIZED or (encoding.is_plain and rows.padded != rows.hidden):
            return None
        picks, held = min(rows.top_k, 8), self._held_picks(max_tokens)
        adding = Adding(rows.plain.value_type, down.gemm.result_width, rows.plain, columns, picks, picks, picks)
        job = LoneJob(
            up,
            down,
            held // rows.padded_picks,
            held > _HELD_PICKS[0],
            rows_per_program(pipeline.device),
            quantized,
            adding,
            pipeline.leaves_router_weights,
        )
        return plan.fused.load_kernel(lone_layer_kernel, LANE=self._layout, JOB=job)

    def _launch(self, kernel: Bound, lane: Lane, max_tokens: int) -> WholeLaunch:
        # No peer writes to the inbox, so the quantized rows can lie there. The kernel adds the caller's tensors.
        scratch = self._scratch(lane, max_tokens)

        def launch(lane: Lane, inputs: Fields, header: Fields, options: Fields, out: int) -> None:
            _memory, operands = scratch.allocate()
            kernel(operands.sharing.programs, lane, inputs, (header[TOKEN_COUNT], options[EXPERT_LOAD], out), *operands)

        return launch
