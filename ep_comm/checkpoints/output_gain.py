"""The gain of the norm that some families apply to each expert's output."""

import torch

from ep_comm.checkpoints.linear import FLOATS, anywhere
from ep_comm.checkpoints.names import StoredLayer
from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.families import Gain


def read_output_gain(stored: StoredLayer, gain: Gain) -> torch.Tensor:
    """fp32 [experts, hidden], for all the layer's experts. It is stored once, or for each."""
    down = stored.linear("down", 0)
    tensor = next(filter(None, map(stored.beside, gain.names)), None)
    if tensor is None:
        raise CheckpointError(
            f"{down.store.path}: has no tensor {' or '.join(gain.names)} beside {down.stem}, "
            "for the norm on each expert's output"
        )
    shape = stored.num_experts, down.shape[0]
    if tensor.shape not in (shape, shape[1:]) or tensor.dtype not in FLOATS:
        raise tensor.error(f"is {tensor.dtype} {list(tensor.shape)}, but should be {list(shape[1:])} or {list(shape)}")
    values = tensor.read_flat().float().view(tensor.shape)
    if anywhere(~values.isfinite()):
        raise tensor.error("holds a gain that is NaN or Inf")
    return (values + gain.offset).expand(shape)
