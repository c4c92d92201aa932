"""A tensor of the experts that nothing has read may change their result, so it is refused unless we know better."""

import re
from collections.abc import Collection

import torch

from ep_comm.checkpoints.linear import Linear, anywhere

UNREAD = "is a part of an expert that is not supported"
# These describe the rounding of activations or of the KV cache, or repeat a shape. No weight depends on them.
_CHANGES_NO_WEIGHT = re.compile(
    r"(input|output|activation)_(global_)?(scale(_2)?|zero_point)|(q|k|v|kv)_(scale|bias)|weight_shape|.*amax"
)


def refuse_unread(linear: Linear, needless: Collection[str]) -> None:
    """Call it once `linear` has been read. `needless` are the suffixes that its convention has no use for."""
    for ending in linear.endings:
        name, suffix = linear.stem + ending, ending[1:]
        if name in linear.asked_for or suffix in needless or _CHANGES_NO_WEIGHT.fullmatch(suffix):
            continue
        tensor = linear.store.tensor(name)
        # Some quantizers store the zero points of symmetric weights.
        if not suffix.endswith("zero_point") or anywhere(tensor.read_flat().view(torch.uint8)):
            raise tensor.error(UNREAD)
