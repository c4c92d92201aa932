"""How `small_layer_kernel` is loaded and launched."""

from collections.abc import Sequence

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.layout import SPARE_ZEROS, LaneMap
from ep_kernels.comm.partials import PartialKind
from ep_kernels.comm.small_tiles import Sizes, dispatch_job, return_job
from ep_kernels.comm.tiles import most_grouped_tokens
from ep_kernels.experts import progress
from ep_kernels.experts.pipeline import Pipeline
from ep_kernels.layer.launches import TOKEN_COUNT, Fields, WholeLaunch, WholeLaunches
from ep_kernels.layer.small import Items, SmallJob, small_layer_kernel
from ep_kernels.numerics.sizes import power_of_two_above, round_up
from ep_kernels.runtime.launch import Bound

_WARPS = 4
"""Of the GEMMs."""
DISPATCH, RETURN = Sizes(_WARPS, None, 512, 4096), Sizes(_WARPS, None, 2048, 512)


class SmallLaunches(WholeLaunches):
    def __init__(
        self, pipeline: Pipeline, layout: LaneMap, lanes: Sequence[Lane], capacity: int, multiprocessors: int
    ) -> None:
        rows, sm, encoding = layout.rows, pipeline.problem.sm, pipeline.problem.arrived.encoding
        self._dispatch = dispatch_job(encoding, False, layout, sm, DISPATCH)
        self._return = return_job(PartialKind(rows.plain.value_type, rows.top_k, is_listed=True), rows, sm, RETURN)
        # With several lanes, the programs of one could fill the GPU while they wait for a peer that runs the other.
        fits = layout.is_only_lane and encoding.value_bytes(rows.padded) % 16 == 0 and self._dispatch.warps == _WARPS
        most_tokens = min(capacity, layout.small_tokens, most_grouped_tokens(rows)) if fits else 0
        super().__init__(pipeline, layout, lanes, most_tokens, multiprocessors)

    def _own_counters(self, max_tokens: int) -> int:
        return round_up(self._plan(max_tokens).ticket_count, 32)

    def _kernel(self, max_tokens: int) -> Bound | None:
        pipeline, layout, fused = self._pipeline, self._layout, self._plan(max_tokens).fused
        counters = progress.counter_count(power_of_two_above(layout.rows.ranks * layout.small_tokens))
        if fused is None or pipeline.norm or self._own_counters(max_tokens) + counters > SPARE_ZEROS:
            return None
        up, down = fused.halves
        assert up.tiling.warps == _WARPS
        job = SmallJob(self._dispatch, up, down, self._return, pipeline.leaves_router_weights)
        return fused.load_kernel(small_layer_kernel, LANE=layout, JOB=job)

    def _items(self, token_count: int, max_tokens: int, programs: int) -> Items:
        rows, dispatch, back = self._layout.rows, self._dispatch, self._return
        unpacked = 1 + dispatch.unpacking.count(dispatch.encoding, rows.ranks * max_tokens) + self._pipeline.slots
        return Items(
            senders=dispatch.senders(rows, token_count, max_tokens),
            unpackers=min(unpacked, programs),
            takers=min(dispatch.taken_items(rows, max_tokens), programs),
            pushers=min(back.pushed_items(rows, max_tokens), programs),
            adders=min(back.added_items(rows, token_count), programs),
            row_tiles=dispatch.taken_tiles(rows),
            own_counters=self._own_counters(max_tokens),
        )

    def _launch(self, kernel: Bound, lane: Lane, max_tokens: int) -> WholeLaunch:
        scratch, by_token_count = self._scratch(lane, max_tokens), dict[int, Items]()

        def launch(lane: Lane, inputs: Fields, header: Fields, options: Fields, out: int) -> None:
            (_memory, operands), count = scratch.allocate(), header[TOKEN_COUNT]
            programs = operands.sharing.programs
            if (items := by_token_count.get(count)) is None:
                items = by_token_count[count] = self._items(count, max_tokens, programs)
            kernel(programs, lane, inputs, header, options, out, items, *operands)

        return launch
