"""What the loader asks of a checkpoint convention, and the steps that conventions share."""

from collections.abc import Sequence

import torch

from ep_comm.checkpoints.linear import Linear
from ep_comm.data.weights import Projection, WeightElement

INTEGER_ELEMENTS: dict[int, WeightElement] = {4: "int4", 8: "int8"}


class Convention:
    """How one projection of a layer's experts is stored. Built from the quantizer's settings and one expert's."""

    granule = 1
    """A window of `Linear` must start at a multiple of this, which is the size of a scale's block."""
    format = "none"
    """The activation format that goes with these weights."""

    def read(self, linear: Linear) -> Projection:
        """The window of `linear`, with no dimension for experts and no bias. Its block may have any size."""
        raise NotImplementedError

    def input_global_scale(self, linear: Linear) -> float:
        """The global scale of `format` that this expert was calibrated for, if the format has one."""
        return 1 / linear.scalar("input_scale")


def multiplier(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def unpack_outputs(words: torch.Tensor, linear: Linear, bits: int, order: Sequence[int] | None = None) -> torch.Tensor:
    """int32 words packed along their first dimension, as uint8. Output i of a word is in field `order[i]`."""
    fields = order or range(32 // bits)
    unpacked = words.new_empty(len(words), len(fields), words.shape[1], dtype=torch.uint8)
    for position, field in enumerate(fields):
        unpacked[:, position] = (words >> (field * bits)).bitwise_and_(2**bits - 1)
    return unpacked.flatten(0, 1)[: len(linear.outputs)]


def words_as_bytes(words: torch.Tensor, linear: Linear, bits: int) -> torch.Tensor:
    """int32 words packed along the inputs, lowest field first, are already the record's bytes."""
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)[:, : len(linear.inputs) * bits // 8]
