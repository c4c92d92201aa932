"""The scratch memory and the launches of one call."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ep_kernels.experts.arguments import Groups, Operands, Picks, PieceMemory, ResultMemory, RowMemory, WeightMemory
from ep_kernels.experts.output_norm import OutputNorm
from ep_kernels.experts.plans import Grid, Plan
from ep_kernels.numerics.sizes import ceil_div, round_up
from ep_kernels.runtime.launch import Bound, load, multiprocessors
from ep_kernels.runtime.target import hold_back_kernel
from ep_kernels.runtime.torch_private import empty

_MOST_ADDRESSES = 8
_Launch = Callable[[torch.Tensor], object]
_Planned = TypeVar("_Planned")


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
    multiprocessors: int = 0
    """That the rank has. Only GEMMs that share a launch go by it."""
    spared: int = 0
    """The multiprocessors that the GEMMs leave free for another stream, up to half of them."""

    @property
    def positions(self) -> int:
        return self.rows * (self.picks.top_k if self.picks else 1)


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
        "unquantized": positions * up.result_width * itemsize if plan.keeps_unquantized else 0,
        "hidden": positions * down.source.encoding.value_bytes(down.source.width),
        "hidden_scales": 4 * round_up(positions, 4) * down.source.scale_columns,
        "pieces": 2 * 4 * plan.piece_elements,
        "tickets": 4 * plan.ticket_count,
    }


class Scratch(Generic[_Planned]):
    """A call's memory, and what `plan_at` makes of the addresses of its parts."""

    def __init__(
        self, plan: Plan, call: Call, device: torch.device, plan_at: Callable[[dict[str, int]], _Planned]
    ) -> None:
        self._device, self._dtype, self._plan_at = device, plan.up.weights.dtype, plan_at
        sizes = _scratch_sizes(plan, call.picks, call.rows, call.positions)
        *offsets, end = itertools.accumulate((round_up(size, 256) for size in sizes.values()), initial=0)
        self._offsets, self._elements = dict(zip(sizes, offsets, strict=True)), end // self._dtype.itemsize
        # The allocator mostly hands out the same block again.
        self._by_address: dict[int, _Planned] = {}

    def allocate(self) -> tuple[torch.Tensor, _Planned]:
        """The memory is in the experts' dtype."""
        memory = empty((self._elements,), self._dtype, self._device)
        if (planned := self._by_address.get(start := memory.data_ptr())) is None:
            if len(self._by_address) >= _MOST_ADDRESSES:
                self._by_address.clear()
            addresses = {name: start + offset for name, offset in self._offsets.items()}
            planned = self._by_address[start] = self._plan_at(addresses)
        return memory, planned


def gemm_operands(plan: Plan, weights: Sequence[WeightMemory], call: Call, at: dict[str, int]) -> Iterator[Operands]:
    """`at` has the addresses of the scratch memory's parts."""
    pieces, hidden = (
        PieceMemory(at["pieces"], call.tickets),
        RowMemory(at["hidden"], at["hidden_scales"], 0, call.positions),
    )
    for gemm, own in zip(plan.gemms, weights, strict=True):
        if gemm.role == "gate":
            source, result = call.source, RowMemory(at["gate"])
        elif gemm.role == "up":
            source, result = call.source, RowMemory(at["unquantized"]) if plan.keeps_unquantized else hidden
        else:
            source, result = hidden, RowMemory(at["shared"] if call.picks else call.output)
        yield Operands(source, own, call.groups, ResultMemory(result, at["gate"]), pieces)


def _gemms(
    plan: Plan, weights: Sequence[WeightMemory], call: Call, device: torch.device, at: dict[str, int]
) -> Iterator[_Launch]:
    *firsts, down = each = list(gemm_operands(plan, weights, call, at))
    if plan.fused:
        fused = plan.fused.operands(firsts[0], down, call.multiprocessors)
        yield _fixed(plan.fused.kernel, fused.sharing.programs, *fused)
        return
    for loaded, operands in zip(plan.loaded, each, strict=True):
        if operands is down and plan.requantize:
            yield _fixed(plan.requantize.kernel, plan.requantize.programs, at["unquantized"], call.groups, down.source)
        spared = min(call.spared * loaded.programs // multiprocessors(device), loaded.programs // 2)
        yield _fixed(loaded.kernel, loaded.programs - spared, *loaded.arguments(operands, call.positions))
        if spared:
            # The next kernel's programs would start early, and wait on the multiprocessors that are to stay free.
            yield _fixed(load(hold_back_kernel, device, num_warps=1, overlap=True), 1)


def _in_order(
    plan: Plan, around: Around, weights: Sequence[WeightMemory], call: Call, device: torch.device, at: dict[str, int]
) -> list[_Launch]:
    launches: list[_Launch] = []
    (group, norm, add, is_weighing), picks = around, call.picks
    if group:
        call = call._replace(groups=call.groups._replace(counts=at["counts"], order=at["order"]), tickets=at["tickets"])
        launches.append(_fixed(group, call.groups.slots, picks, call.groups, call.tickets, plan.ticket_count))
    elif plan.ticket_count and not call.tickets:
        call, skipped = call._replace(tickets=at["tickets"]), at["tickets"] - at["shared"]
        launches.append(lambda scratch: scratch[skipped // scratch.itemsize :].zero_())
    if decoding := plan.decode:
        decoded, programs = RowMemory(at["shared"], at["decoded_scales"]), decoding.programs
        if picks:
            programs = ceil_div(call.rows, decoding.rows) * ceil_div(plan.up.source.width, decoding.columns)
        launches.append(_fixed(decoding.kernel, programs, call.source, picks or call.groups, decoded))
        call = call._replace(source=decoded)
    launches += _gemms(plan, weights, call, device, at)
    results = at["shared"] if picks else call.output
    if norm:
        launches.append(_fixed(norm, results, call.groups))
    if add and picks:
        partials = results, picks.ids, picks.router_weights if is_weighing else 0
        launches.append(_fixed(add.kernel, add.programs, partials, picks, call.output))
    return launches


class Launches:
    """Planned once, and run by calling it. It holds no memory, so the `call`'s must be there whenever it runs."""

    def __init__(
        self, plan: Plan, around: Around, weights: Sequence[WeightMemory], call: Call, device: torch.device
    ) -> None:
        self._scratch = Scratch(plan, call, device, functools.partial(_in_order, plan, around, weights, call, device))

    def __call__(self) -> torch.Tensor:
        """Returns the scratch memory, in the experts' dtype."""
        memory, launches = self._scratch.allocate()
        for launch in launches:
            launch(memory)
        return memory
