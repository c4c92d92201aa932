"""The scratch memory and the launches of one call."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ep_kernels.experts.arguments import Groups, Operands, Picks, PieceMemory, ResultMemory, RowMemory, WeightMemory
from ep_kernels.experts.output_norm import OutputNorm
from ep_kernels.experts.plans import Grid, Plan
from ep_kernels.numerics.sizes import ceil_div, round_up
from ep_kernels.runtime.launch import Bound
from ep_kernels.runtime.torch_private import empty

_MOST_ADDRESSES = 8
_Launch = Callable[[torch.Tensor], object]


class Call(NamedTuple):
    """The memory that a call reads and writes."""

    source: RowMemory
    rows: int
    groups: Groups
    output: int
    picks: Picks | None = None
    """In "rows". The scratch memory then starts with each pick's result."""
    tickets: int = 0
    """Zeros that the GEMMs may borrow, if there are any."""


class Around(NamedTuple):
    """The kernels that a call needs beside those of its plan.

    There is no `group` if the dispatch has listed the picks, and no `sum` if the return adds them.
    """

    group: Bound | None
    norm: OutputNorm | None
    sum: Grid | None
    sum_applies_router_weights: bool


def _fixed(kernel: Callable[..., None], *arguments: Any) -> _Launch:
    return lambda _: kernel(*arguments)


def _scratch_sizes(plan: Plan, picks: Picks | None, rows: int, positions: int) -> dict[str, int]:
    up, down, itemsize = plan.up, plan.down, plan.up.weights.dtype.itemsize
    decoded_rows = rows if plan.decode else 0
    decoded_bytes = decoded_rows * up.source.encoding.value_bytes(up.source.width)
    return {
        # The decoded rows are dead before the results are written.
        "shared": max(decoded_bytes, positions * down.result_width * itemsize if picks else 0),
        "decoded_scales": 4 * decoded_rows * up.source.scale_columns,
        "counts": 4 * picks.slots if picks else 0,
        "order": 4 * positions if picks else 0,
        "gate": 4 * positions * up.result_width if up.reads_gate else 0,
        "unquantized": positions * up.result_width * itemsize if plan.requantize else 0,
        "hidden": positions * down.source.encoding.value_bytes(down.source.width),
        "hidden_scales": 4 * round_up(positions, 4) * down.source.scale_columns,
        "pieces": 2 * 4 * plan.piece_elements,
        "tickets": 4 * plan.ticket_count,
    }


class Launches:
    """Planned once, and run by calling it. It holds no memory, so the `call`'s must be there whenever it runs."""

    def __init__(
        self, plan: Plan, around: Around, weights: Sequence[WeightMemory], call: Call, device: torch.device
    ) -> None:
        self._plan, self._around, self._weights, self._call, self._device = plan, around, weights, call, device
        self._positions, self._dtype = call.rows * (call.picks.top_k if call.picks else 1), plan.up.weights.dtype
        sizes = _scratch_sizes(plan, call.picks, call.rows, self._positions)
        *offsets, end = itertools.accumulate((round_up(size, 256) for size in sizes.values()), initial=0)
        self._offsets, self._elements = dict(zip(sizes, offsets, strict=True)), end // self._dtype.itemsize
        # The allocator mostly hands out the same block again.
        self._by_address: dict[int, list[_Launch]] = {}

    def __call__(self) -> torch.Tensor:
        """Returns the scratch memory, in the experts' dtype."""
        scratch = empty((self._elements,), self._dtype, self._device)
        if (launches := self._by_address.get(start := scratch.data_ptr())) is None:
            if len(self._by_address) >= _MOST_ADDRESSES:
                self._by_address.clear()
            launches = self._by_address[start] = list(self._in_order(start))
        for launch in launches:
            launch(scratch)
        return scratch

    def _in_order(self, start: int) -> Iterator[_Launch]:
        plan, (group, norm, add, is_weighing) = self._plan, self._around
        source, rows, groups, output, picks, tickets = self._call
        at = {name: start + offset for name, offset in self._offsets.items()}
        if group:
            groups, tickets = groups._replace(counts=at["counts"], order=at["order"]), at["tickets"]
            yield _fixed(group, groups.slots, picks, groups, tickets, plan.ticket_count)
        elif plan.ticket_count and not tickets:
            tickets, first = at["tickets"], self._offsets["tickets"] // self._dtype.itemsize
            yield lambda scratch: scratch[first:].zero_()
        if decoding := plan.decode:
            decoded, programs = RowMemory(at["shared"], at["decoded_scales"]), decoding.programs
            if picks:
                programs = ceil_div(rows, decoding.rows) * ceil_div(plan.up.source.width, decoding.columns)
            yield _fixed(decoding.kernel, programs, source, picks or groups, decoded)
            source = decoded
        results = at["shared"] if picks else output
        yield from self._gemms(at, source, groups, tickets, results)
        if norm:
            yield _fixed(norm, results, groups)
        if add and picks:
            partials = results, picks.ids, picks.router_weights if is_weighing else 0
            yield _fixed(add.kernel, add.programs, partials, picks, output)

    def _gemms(
        self, at: dict[str, int], source: RowMemory, groups: Groups, tickets: int, results: int
    ) -> Iterator[_Launch]:
        plan, pieces = self._plan, PieceMemory(at["pieces"], tickets)
        hidden = RowMemory(at["hidden"], at["hidden_scales"], 0, self._positions)
        for loaded, weights in zip(plan.loaded, self._weights, strict=True):
            if loaded.gemm.role == "gate":
                result = RowMemory(at["gate"])
            elif loaded.gemm.role == "up":
                result = RowMemory(at["unquantized"]) if plan.requantize else hidden
            else:
                source, result = hidden, RowMemory(results)
                if plan.requantize:
                    yield _fixed(plan.requantize.kernel, plan.requantize.programs, at["unquantized"], groups, hidden)
            operands = Operands(source, weights, groups, ResultMemory(result, at["gate"]), pieces)
            yield functools.partial(loaded, operands, positions=self._positions)
