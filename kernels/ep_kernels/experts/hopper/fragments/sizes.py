"""The constants of one kernel."""

import dataclasses
from typing import Any

from triton.experimental.gluon import language as gl

from ep_kernels.experts.weight_layout import WeightLayout

DEPTH = 128


@dataclasses.dataclass(frozen=True)
class Sizes:
    weights: WeightLayout
    is_folded: bool
    least_saving: int

    @property
    def rows(self) -> int:
        """Of a tile. Folding costs more instructions, so its weights must be used more often."""
        return 192 if self.is_folded else 128

    @property
    def warps(self) -> int:
        """Of a group. Each has a stripe, and folded sums need twice the registers."""
        return 4 if self.is_folded else 8

    @property
    def outputs(self) -> int:
        return 2 * 16 * self.warps

    @property
    def blocks(self) -> int:
        return -(-self.weights.outputs // self.outputs)

    @property
    def turns(self) -> int:
        return -(-self.weights.inputs // DEPTH)

    @property
    def groups(self) -> int:
        """Of inputs with one scale, in a turn."""
        return max(1, DEPTH // self.weights.group)

    @property
    def words_per_group(self) -> int:
        """Of a stripe's scales."""
        return 8 if self.weights.scale == "half" else 4

    @property
    def scale_words(self) -> int:
        """Of a stripe in a turn."""
        return self.groups * self.words_per_group

    def scale_layout(self) -> Any:
        """Gives each thread the words of its stripe and row, out of those of a group of warps."""
        words = self.scale_words
        registers = [[1 << bit] for bit in range(3, words.bit_length() - 1)]
        warps = [[words << bit] for bit in range(self.warps.bit_length() - 1)]
        return gl.DistributedLinearLayout(registers, [[0], [0], [1], [2], [4]], warps, [], [words * self.warps])

    def sums_layout(self, height: int) -> Any:
        return gl.NVMMADistributedLayout([3, 0], [self.warps, 1], [16, height, 32 if self.is_folded else 16])
