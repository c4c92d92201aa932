"""MXFP4: e2m1 with a power-of-two scale for every 32 inputs."""

import torch

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.linear import E8M0, Linear
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection

_BLOCK = (1, 32)


class GptOssMxfp4(Convention):
    def __init__(self, settings: Settings, sample: Linear) -> None:
        self.granule = _BLOCK[1]

    def read(self, linear: Linear) -> Projection:
        values = linear.matrix("blocks", [torch.uint8], _BLOCK, cell=16)[:, : len(linear.inputs) // 2]
        return Projection("e2m1", values, linear.scales("scales", E8M0, _BLOCK), _BLOCK)


def read_mxfp4(linear: Linear, values: str, scales: str) -> Projection:
    packed = linear.matrix(values, [torch.uint8, torch.int8], (1, 2)).view(torch.uint8)
    return Projection("e2m1", packed, linear.scales(scales, E8M0, _BLOCK), _BLOCK)
