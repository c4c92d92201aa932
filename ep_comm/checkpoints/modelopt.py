"""NVIDIA ModelOpt: NVFP4 and fp8, whose global scales multiply."""

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.fp8 import read_fp8
from ep_comm.checkpoints.linear import Linear
from ep_comm.checkpoints.nvfp4 import read_nvfp4
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection

_FORMAT_OF_ALGORITHM = {
    "nvfp4": "nvfp4_swizzled",
    "w4a16_nvfp4": "none",
    "fp8": "fp8_tensor",
    "fp8_per_channel_per_token": "fp8_token",
}


class ModelOpt(Convention):
    def __init__(self, settings: Settings, sample: Linear) -> None:
        if "quantization" in settings:
            settings = settings.section("quantization")
        algorithm = settings.word("quant_algo", among=_FORMAT_OF_ALGORITHM)
        self._is_nvfp4 = algorithm.endswith("nvfp4")
        self.format = _FORMAT_OF_ALGORITHM[algorithm]
        # Weight-only exports are called NVFP4 too. They have no input scale for any expert.
        if algorithm == "nvfp4" and not _has_input_scales(settings, sample):
            self.format = "none"

    def read(self, linear: Linear) -> Projection:
        if self._is_nvfp4:
            return read_nvfp4(linear, "weight", linear.scalar("weight_scale_2"))
        return read_fp8(linear, "weight_scale", None)


def _has_input_scales(settings: Settings, sample: Linear) -> bool:
    groups = settings.section("config_groups")
    if any("input_activations" in groups.section(name) for name in groups.values):
        return True
    block = sample.stem.rpartition("experts.")[0] + "experts." if "experts." in sample.stem else sample.stem
    return any(name.startswith(block) and name.endswith("input_scale") for name in sample.store.names)
