"""What the loader asks of a checkpoint convention."""

import torch

from ep_comm.checkpoints.linear import Linear
from ep_comm.data.weights import Projection


class Convention:
    """How a projection is stored. Built from the quantizer's settings for its module, and from one such module.

    Two that are equal read alike, so their experts share tensors in the record.
    """

    bits = 4
    """Of a weight, if it is packed with others."""
    symmetric = False
    """The settings say that the stored zero points are all in the middle. Only a survey of headers relies on it."""
    granule = 1
    """A window of `Linear` must start at a multiple of this, which is the size of a scale's block."""
    format = "none"
    """The activation format that goes with these weights."""
    input_scale = "input_scale"
    """The tensor that holds what this expert was calibrated for, if `format` has a global scale."""
    input_scale_divides = True
    """Whether the global scale is that tensor's reciprocal."""
    needless: tuple[str, ...] = ()
    """Tensors that may be stored, and that these settings have no use for. Any other that isn't read is refused."""

    def read(self, linear: Linear) -> Projection:
        """The window of `linear`, with no dimension for experts and no bias. Its block may have any size."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.granule, self.format))


def multiplier(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")
