"""AWQ's GEMM layout: int4, packed along the outputs in an interleaved order."""

import torch

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.integers import pack_pairs, unpack
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection

NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(Convention):
    def __init__(self, settings: Settings, sample: Linear) -> None:
        settings.word("version", "format", among=("gemm",), default="gemm")
        settings.refuse("rotation", "rotated weights")
        if (bits := settings.integer("bits", "w_bit", default=4)) != 4:
            raise settings.error("bits", f"is {bits}, but AWQ is supported with 4")
        self._group = sample.group(settings.integer("group_size", "q_group_size", least=-1))
        self._has_zeros = settings.flag("zero_point", True) or sample.has("qzeros")
        self.granule = self._group or 1

    def read(self, linear: Linear) -> Projection:
        def nibbles(words: torch.Tensor) -> torch.Tensor:
            return unpack(words, len(linear.outputs), 4, NIBBLE_OF_OUTPUT)

        words = linear.matrix("qweight", [torch.int32], (8, 1), transposed=True)
        values = pack_pairs(nibbles(words[:, 0::2]), nibbles(words[:, 1::2]))
        block = (1, self._group)
        scales, zeros = linear.scales("scales", FLOATS, block, transposed=True), None
        if self._has_zeros:
            zeros = nibbles(linear.matrix("qzeros", [torch.int32], (8, self._group), transposed=True))
        return Projection("int4", values, scales, block, zeros)
