"""NVIDIA ModelOpt: NVFP4, the MX formats and fp8, whose global scales multiply."""

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.fp8 import read_fp8
from ep_comm.checkpoints.linear import Linear
from ep_comm.checkpoints.mxfp4 import read_mxfp4
from ep_comm.checkpoints.nvfp4 import read_nvfp4
from ep_comm.data.model.settings import LARGEST_BLOCK, Settings
from ep_comm.data.weights import Projection

_FORMAT_OF_ALGORITHM = {
    "nvfp4": "nvfp4_swizzled",
    "w4a16_nvfp4": "none",
    # It was calibrated for smoothed rows, and rows are smoothed only after they have travelled.
    "nvfp4_awq": "none",
    "mxfp4": "mxfp4_swizzled",
    "w4a16_mxfp4": "none",
    "mxfp8": "mxfp8_swizzled",
    "fp8": "fp8_tensor",
    "fp8_per_channel_per_token": "fp8_token",
    "fp8_pb_wo": "none",
}


class ModelOpt(Convention):
    def __init__(self, settings: Settings, sample: Linear) -> None:
        self._algorithm = algorithm = settings.word("quant_algo", among=_FORMAT_OF_ALGORITHM)
        settings.refuse("weight_scale_encoding", "compressed scales")
        self._block = None
        if algorithm == "mxfp8":
            self._block = (1, 32)
        elif algorithm == "fp8_pb_wo":
            self._block = (settings.integer("group_size", default=128, most=LARGEST_BLOCK),) * 2
            self.granule = self._block[0]
        self.format = _FORMAT_OF_ALGORITHM[algorithm]
        # Weight-only exports are called NVFP4 too. They have no input scale for any expert.
        if algorithm == "nvfp4" and not _has_input_scales(settings, sample):
            self.format = "none"

    def read(self, linear: Linear) -> Projection:
        if "nvfp4" in self._algorithm:
            return read_nvfp4(linear, "weight", linear.scalar("weight_scale_2"))
        if "mxfp4" in self._algorithm:
            return read_mxfp4(linear, "weight", "weight_scale")
        return read_fp8(linear, "weight_scale", self._block)


def _has_input_scales(settings: Settings, sample: Linear) -> bool:
    if any(ending.endswith("input_scale") for ending in sample.layer_endings):
        return True
    groups = settings.section("config_groups")
    return len(groups.values) == 1 and all("input_activations" in groups.section(name) for name in groups.values)
