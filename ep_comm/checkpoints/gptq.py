"""GPTQ: int4 or int8 packed along the inputs, whose groups may be in any order."""

import torch

from ep_comm.checkpoints.convention import INTEGER_ELEMENTS, Convention, unpack_outputs, words_as_bytes
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection


class Gptq(Convention):
    def __init__(self, settings: Settings, sample: Linear) -> None:
        self._bits = settings.integer("bits")
        if self._bits not in INTEGER_ELEMENTS:
            raise settings.error("bits", f"is {self._bits}, but GPTQ is supported with 4 and 8")
        version = settings.word("checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq")
        if settings.flag("is_marlin_format", False):
            raise settings.error("is_marlin_format", "is set, and weights repacked for Marlin are not supported")
        self._stores_zero_less_one = version == "gptq"
        self._group = sample.group(settings.integer("group_size", least=-1))
        self._act_order = settings.flag("desc_act", sample.has("g_idx")) and self._group > 0
        self.granule = self._group or 1

    def read(self, linear: Linear) -> Projection:
        per_word, block = 32 // self._bits, (1, self._group)
        values = words_as_bytes(
            linear.matrix("qweight", [torch.int32], (1, per_word), transposed=True), linear, self._bits
        )
        group_index = self._group_index(linear)
        groups = linear if group_index is None else linear.with_all_inputs()
        scales = groups.scales("scales", FLOATS, block, transposed=True)
        words = groups.matrix("qzeros", [torch.int32], (per_word, self._group), transposed=True)
        zeros = unpack_outputs(words, linear, self._bits)
        if self._stores_zero_less_one:
            if (zeros == 255).any():
                raise linear.tensor("qzeros").error("holds a zero point of 256, which is out of range for 8 bits")
            zeros += 1
        return Projection(INTEGER_ELEMENTS[self._bits], values, scales, block, zeros, group_index=group_index)

    def _group_index(self, linear: Linear) -> torch.Tensor | None:
        if self._act_order:
            return linear.group_index("g_idx", self._group)
        if self._group and linear.has("g_idx"):
            in_order = torch.arange(linear.shape[1], device="cpu") // self._group
            if (linear.with_all_inputs().group_index("g_idx", self._group) != in_order).any():
                raise linear.tensor("g_idx").error("reorders the groups, but the settings say that desc_act is false")
        return None
