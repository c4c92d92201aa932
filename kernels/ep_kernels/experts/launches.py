"""The scratch memory and the launches of one call's GEMMs."""

import itertools
from collections.abc import Sequence

import torch

from ep_kernels.experts.arguments import Groups, Operands, Picks, PieceMemory, ResultMemory, RowMemory, WeightMemory
from ep_kernels.experts.plans import Plan
from ep_kernels.numerics.sizes import ceil_div, round_up


class Launches:
    """With `picks`, the batch is in "rows", and there is room for their groups and for each pick's result."""

    def __init__(self, plan: Plan, picks: Picks | None, rows: int, device: torch.device) -> None:
        self._plan, self._picks, self._rows = plan, picks, rows
        up, down = plan.up, plan.down
        positions, itemsize = rows * (picks.top_k if picks else 1), up.weights.dtype.itemsize
        decoded_rows = rows if plan.decode else 0
        decoded_bytes = decoded_rows * up.source.encoding.value_bytes(up.source.width)
        sizes = {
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
        offsets = list(itertools.accumulate((round_up(size, 256) for size in sizes.values()), initial=0))
        self.scratch = torch.empty(offsets.pop(), dtype=torch.uint8, device=device)
        self._start, self._sizes, self._positions = self.scratch.data_ptr(), sizes, positions
        self.addresses = {name: self._start + offset for name, offset in zip(sizes, offsets, strict=True)}

    def part(self, name: str) -> torch.Tensor:
        offset = self.addresses[name] - self._start
        return self.scratch[offset : offset + self._sizes[name]]

    def decode(self, source: RowMemory, groups: Groups) -> RowMemory:
        """Returns the rows that the GEMMs read."""
        if (decoding := self._plan.decode) is None:
            return source
        programs, width = decoding.programs, self._plan.up.source.width
        decoded = RowMemory(self.addresses["shared"], self.addresses["decoded_scales"])
        if self._picks:
            programs = ceil_div(self._rows, decoding.rows) * ceil_div(width, decoding.columns)
        decoding.kernel(programs, source, self._picks or groups, decoded)
        return decoded

    def multiply(
        self, source: RowMemory, weights: Sequence[WeightMemory], groups: Groups, tickets: int, output: int
    ) -> None:
        plan, at = self._plan, self.addresses
        hidden = RowMemory(at["hidden"], at["hidden_scales"], 0, self._positions)
        for loaded, own in zip(plan.loaded, weights, strict=True):
            if loaded.gemm.role == "gate":
                result = RowMemory(at["gate"])
            elif loaded.gemm.role == "up":
                result = RowMemory(at["unquantized"]) if plan.requantize else hidden
            else:
                source, result = hidden, RowMemory(output)
                if plan.requantize:
                    plan.requantize.kernel(plan.requantize.programs, at["unquantized"], groups, hidden)
            operands = Operands(
                source, own, groups, ResultMemory(result, at["gate"]), PieceMemory(at["pieces"], tickets)
            )
            loaded(operands, self.scratch, self._positions)
